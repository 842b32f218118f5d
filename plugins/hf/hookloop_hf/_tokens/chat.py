"""Writes a conversation by the tokenizer's template, and finds the assistant's turns in it."""

import re
from collections.abc import Sequence
from typing import Any

from hookloop_hf._tokens.records import Chat, LineError

_STAND_IN = "\ue000turn\ue000"


class ChatTemplate:
    """Renders conversations with a tokenizer's chat template, and locates turns in the text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._markers = tuple(added)
        # What closes a turn: a token such as <|im_end|>, or in a plain template the line's end.
        self._closing = re.compile(rf"\s*(?:{'|'.join(map(re.escape, added)) or '(?!)'})|\n*")

    def check(self, chat: Chat) -> None:
        text = self.write(chat)
        if any(chat.messages[turn].get("tool_calls") for turn in chat.turns):
            # A template that ignores tool calls would teach the model an empty answer in their
            # place.
            bare = [{k: v for k, v in m.items() if k != "tool_calls"} for m in chat.messages]
            try:
                is_ignored = self._render(chat, bare) == text
            except LineError:  # as where a tool's answer must follow a call
                is_ignored = False
            if is_ignored:
                raise LineError(
                    'the chat template leaves out "tool_calls". Name one that writes them in '
                    "task.chat_template, or remove the line."
                )

    def write(self, chat: Chat) -> str:
        return self._render(chat, chat.messages)

    def find(self, chat: Chat, turn: int, text: str) -> tuple[int, int]:
        """The characters of `text` that the model has to write in a turn, its closing included."""
        if turn:
            asked = self._render(chat, chat.messages[:turn], add_generation_prompt=True)
            answered = self._render(chat, chat.messages[: turn + 1])
            if text.startswith(answered) and answered.startswith(asked):
                closed = answered.rstrip()
                return len(asked), len(closed if closed.endswith(self._markers) else answered)

        # This template writes a turn differently once others follow it, as those do that drop
        # earlier reasoning. So see which part of the whole changes with the turn.
        messages = list(chat.messages)
        messages[turn] = {"role": "assistant", "content": _STAND_IN}
        before, found, after = self._render(chat, messages).partition(_STAND_IN)
        if not found:
            raise LineError(f"the chat template leaves out message {turn + 1}.")
        after = self._closing.sub("", after, count=1)
        return common_prefix_length(text, before), len(text) - common_prefix_length(
            text[::-1], after[::-1]
        )

    def _render(self, chat: Chat, messages: list[dict[str, Any]], **options: bool) -> str:
        if self._tokenizer.chat_template is None:
            raise LineError(
                "these are messages, but the tokenizer has no chat template. Name a Jinja file in "
                "task.chat_template, or choose a model that has one."
            )
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=chat.tools, tokenize=False, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise LineError(f"the chat template fails: {error}") from None
        return text


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items at the start of the two sequences are equal."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
