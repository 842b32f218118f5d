"""Finds the assistant's turns in a written conversation, and the marks that close them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import attrs

from hookloop_hf._tokens import calls
from hookloop_hf._tokens.calls import Message
from hookloop_hf._tokens.dialect import (
    ANSWER,
    ANSWERING,
    ASKING,
    QUESTION,
    THOUGHT,
    VALUE,
    Dialect,
    in_parts,
    say,
)
from hookloop_hf._tokens.records import Chat, LineError
from hookloop_hf._tokens.rendering import render

_STAND_IN = "hookloop0stand0in"


@attrs.frozen
class Turn:
    """The characters that the model has to write in a turn, its closing included."""

    start: int
    end: int
    has_calls: bool


class TurnFinder:
    """Owns how a template closes a turn. A mark is an added token, such as `<|im_end|>`."""

    def __init__(self, tokenizer: Any, dialect: Dialect) -> None:
        self._tokenizer = tokenizer
        self._dialect = dialect
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._marks = tuple(added)
        self._mark = re.compile(rf"\s*({'|'.join(map(re.escape, added)) or '(?!)'})")

    def find(self, chat: Chat, turn: int, text: str) -> Turn:
        has_calls = bool(calls.calls_in(chat.messages[turn]))
        with suppress(LineError):  # A template may refuse the start of a conversation alone.
            asked = self._render(chat, chat.messages[:turn], ask=True)
            answered = self._closed(self._render(chat, chat.messages[: turn + 1]))
            if text.startswith(answered) and answered.startswith(asked):
                return Turn(len(asked), len(answered), has_calls)

        # This template writes a turn differently once others follow it, as those do that drop
        # earlier reasoning. So see which part of the whole changes with the turn.
        before, after = self._around_answer(chat, turn)
        rest = self._after_calls(chat, turn) if has_calls else None
        if rest is None:
            rest = self._after_closing(after)
        end = len(text) - common_prefix_length(text[::-1], rest[::-1])
        return Turn(common_prefix_length(text, before), end, has_calls)

    @cached_property
    def closing_marks(self) -> list[str]:
        """The marks that end a turn, and that the model never writes within one."""
        found = [self._last_mark(self._tail)]
        if (earlier := self._earlier_mark) and not self._between_turns.startswith(self._tail):
            reasoned = self._dialect.probe(ASKING, ANSWERING | {"reasoning_content": THOUGHT})
            if earlier not in reasoned.partition(THOUGHT)[2].partition(ANSWER)[0]:
                found.insert(0, earlier)
        count = 2 if self._dialect.takes_several_calls else 1
        written = self._closed(self._dialect.probe(ASKING, self._dialect.calling(count)))
        after_call = written.partition(VALUE)[2]
        if (mark := self._last_mark(after_call)) and after_call.count(mark) == 1:
            found.append(mark)
        return [mark for mark in dict.fromkeys(found) if mark]

    @cached_property
    def rewritten_mark(self) -> tuple[str, str] | None:
        """The mark that closes earlier turns and the one that closes the last, if they differ."""
        earlier, last = self._earlier_mark, self._last_mark(self._tail)
        return (earlier, last) if earlier and last and earlier not in self._tail else None

    def next_mark(self, *, after_calls: bool) -> str | None:
        """The mark that opens the next message, where a template closes a turn by nothing else."""
        if self._tail.strip():
            return None
        if not after_calls:
            return self._first_mark(self._between_turns)
        exchange = ASKING, self._dialect.calling(), self._dialect.reply()
        called = self._dialect.probe(*exchange[:2])
        return self._first_mark(self._dialect.probe(*exchange).removeprefix(called))

    @cached_property
    def _between_turns(self) -> str:
        text = self._dialect.probe(ASKING, ANSWERING, ASKING, ANSWERING)
        return text.partition(ANSWER)[2].partition(QUESTION)[0]

    @cached_property
    def _earlier_mark(self) -> str | None:
        return self._first_mark(self._between_turns) if self._tail.strip() else None

    @cached_property
    def _tail(self) -> str:
        """What closes the last answer of a conversation."""
        return self._closed(self._dialect.probe(ASKING, ANSWERING).partition(ANSWER)[2])

    @cached_property
    def _unasked_prompt(self) -> str:
        """The prompt for a further answer, if the template adds it to every conversation."""
        text = self._dialect.probe(ASKING, ANSWERING)
        tail = text.partition(ANSWER)[2]
        prompt = tail[closing.end() :] if (closing := self._mark.match(tail)) else ""
        asked = self._dialect.probe(ASKING, ask=True)
        is_always_added = text == self._dialect.probe(ASKING, ANSWERING, ask=True)
        opens_answer = asked.endswith(prompt) and text.startswith(asked)
        return prompt if is_always_added and opens_answer else ""

    def _closed(self, text: str) -> str:
        """The text up to the end of its last turn."""
        text = text.removesuffix(self._unasked_prompt)
        return text.rstrip() if text.rstrip().endswith(self._marks) else text

    def _around_answer(self, chat: Chat, turn: int) -> tuple[str, str]:
        """The text before and after a plain answer that stands in for the turn."""
        answer = say("assistant", _STAND_IN)
        start = [*chat.messages[:turn], in_parts(answer) if self._dialect.wants_parts else answer]
        later = chat.messages[turn + 1 :]
        try:
            text = self._render(chat, start + later)
        except LineError:  # A tool's reply needs its call, so go on from the next question.
            roles = [message["role"] for message in later]
            text = self._render(chat, start + later[[*roles, "user"].index("user") :])
        before, found, after = text.partition(_STAND_IN)
        if not found:
            raise LineError(f"the chat template leaves out message {turn + 1}.")
        return before, after

    def _after_calls(self, chat: Chat, turn: int) -> str | None:
        """The text after a turn with calls. Replies are often written only while it has them."""
        *earlier, last = calls.calls_in(chat.messages[turn])
        arguments: object = {"key": _STAND_IN}
        if isinstance(calls.function_of(last).get("arguments"), str):
            arguments = calls.as_text(arguments)
        message = chat.messages[turn] | {
            "tool_calls": [*earlier, calls.with_arguments(last, arguments)]
        }
        start = [*chat.messages[:turn], message]
        try:
            alone = self._closed(self._render(chat, start))
            whole = self._render(chat, start + chat.messages[turn + 1 :])
        except LineError:
            return None
        if _STAND_IN not in whole:
            return None
        tail, after = alone.partition(_STAND_IN)[2], whole.partition(_STAND_IN)[2]
        if after.startswith(tail):
            return after.removeprefix(tail)
        shared = common_prefix_length(
            after, tail.removesuffix(self._last_mark(tail) or "").rstrip()
        )
        if self._earlier_mark and after[:shared].endswith(self._earlier_mark):
            return after[shared:]
        return self._after_closing(after[shared:])

    def _after_closing(self, after: str) -> str:
        tail = self._tail
        if tail.strip() and after.startswith(tail):
            return after.removeprefix(tail)
        # Where the template closes nothing, a mark is the next message's, and a line's end will do.
        closing = self._mark.match(after) if tail.strip() or not self._between_turns else None
        return after[closing.end() :] if closing else after.lstrip("\n")

    def _first_mark(self, text: str) -> str | None:
        return found[1] if (found := self._mark.match(text)) else None

    def _last_mark(self, text: str) -> str | None:
        return next(filter(text.endswith, self._marks), None)

    def _render(self, chat: Chat, messages: list[Message], *, ask: bool = False) -> str:
        return render(self._tokenizer, messages, chat.tools, chat.variables, ask=ask)


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items at the start of the two sequences are equal."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
