"""Finds what a chat template leaves out of a conversation.

A template trims and escapes what it is given, so a sample's own text cannot simply be looked for in
the result. The template gets a tracing instead: the same conversation, with a plain word in place
of each thing that it says. Samples of one shape have the same tracing.
"""

import json
import re
from typing import Any

import attrs

from hookloop_hf._tokens import calls
from hookloop_hf._tokens.calls import Call, Message
from hookloop_hf._tokens.dialect import is_garbled, tool_named
from hookloop_hf._tokens.messages import REASONING_KEYS, REPLY_ROLES, is_plain, unheeded_switches
from hookloop_hf._tokens.reasoning import CLOSE, OPEN, TAGS
from hookloop_hf._tokens.records import Chat, LineError, shown
from hookloop_hf._tokens.rendering import TEMPLATE_FIX

# Keys that say something to the model, unlike an id or a time.
_MEANINGFUL = {"name", "refusal", "thought", "tool_plan", "reasoning_details", "thinking_blocks"}
_MEANINGFUL |= {"tools", "functions", "function_calls", "tool_responses", *REASONING_KEYS}
_MEANINGFUL |= {"image", "images", "audio", "audios", "video", "videos", "context", "documents"}
_MEANINGFUL |= {"tool_calls", "function_call"}  # if they are in no form that is known here


def _left_out(what: str, fix: str) -> str:
    return f"the chat template leaves out {what}. {fix}, or {TEMPLATE_FIX}."


_REASONING = _left_out(
    "the reasoning of a turn to be learnt, so the turn is learnt without it",
    'Make each such turn the last message of a sample, with "weight": 0 on the turns before it',
)
_ANSWER = _left_out(
    "text of an assistant's message",
    "Put any reasoning in one <think> block at the message's start",
)
_BESIDE_CALL = _left_out("the text beside a tool call", "Remove that text")
_AFTER_REPLY = (
    "the chat template writes the text beside a tool call after the tool's reply, where it is not "
    "learnt. Move that text to the assistant's next message."
)
_CALLS = _left_out('"tool_calls"', "Write the calls as text in the content")
_FURTHER_CALLS = _left_out(
    "all but one of a message's tool calls", "Give each call a message of its own"
)
_ARGUMENTS = _left_out("the arguments of a tool call", "Write them as a JSON object")
_GARBLED = (
    "the chat template writes a tool call's arguments as quoted text or in Python's notation. "
    f"Write them as a JSON object, or {TEMPLATE_FIX}."
)
_TOOLS = _left_out('"tools"', "Describe them in the first message")
_UNHEEDED = (
    "a message's \"{}\" is not followed: the assistant's messages are learnt, each whole, and no "
    'others. Remove the key, and give "weight": 0 to a message that is not to be learnt.'
)


@attrs.frozen
class _Calling:
    """The words that stand for one message's calls, and for what comes around them."""

    is_learnt: bool
    text: list[str]
    names: list[str]
    values: list[str | None]
    """One for each call's arguments, or None for a call that has none to lose."""
    index: int


class Tracing:
    """Owns a conversation's stand-in, and what it means if one of its words is not written."""

    def __init__(self, chat: Chat) -> None:
        self._count = 0
        self._ids: dict[str, str] = {}
        self._if_missing: dict[str, str] = {}
        self._callings: list[_Calling] = []
        self._values: list[str] = []
        self._texts: list[list[str]] = []
        self._certain: list[str] = []
        messages = [self._message(m, index in chat.turns) for index, m in enumerate(chat.messages)]
        self.chat = Chat(messages, chat.turns, self._tools(chat.tools), chat.variables)

    def losses(self, text: str) -> list[str]:
        """A sentence for each kind of thing that `text`, the written stand-in, has lost."""
        found = [sentence for word, sentence in self._if_missing.items() if word not in text]
        for calling in self._callings:
            found += self._losses_of_calls(calling, text)
        if any(is_garbled(text, value) for value in self._values):
            found.append(_GARBLED)
        return list(dict.fromkeys(self._certain + found))

    def _losses_of_calls(self, calling: _Calling, text: str) -> list[str]:
        written = [name in text for name in calling.names]
        if not any(written):
            if calling.is_learnt and not calling.text:
                raise LineError(_CALLS)  # The model would learn to answer with nothing.
            return [_CALLS]
        found = [] if all(written) else [_FURTHER_CALLS]
        for is_written, value in zip(written, calling.values, strict=True):
            if is_written and value and value not in text:
                found.append(_ARGUMENTS)
        for next_message in self._texts[calling.index + 1 : calling.index + 2]:
            after = text.partition(next_message[0])[2] if next_message else ""
            if calling.is_learnt and any(word in after for word in calling.text):
                found.append(_AFTER_REPLY)
        return found

    def _word(self, if_missing: str | None = None) -> str:
        self._count += 1
        word = f"trace{self._count}word"
        if if_missing:
            self._if_missing[word] = if_missing
        return word

    def _message(self, message: Message, is_learnt: bool) -> Message:
        role, traced = message["role"], dict(message)
        self._certain += map(_UNHEEDED.format, unheeded_switches(message))
        made = calls.calls_in(message)
        older = [message["function_call"]] if calls.is_call(message.get("function_call")) else []
        traced["content"] = self._content(message, is_learnt, has_calls=bool(made or older))
        if made or older:
            calling = _Calling(is_learnt, self._texts[-1], [], [], len(self._texts) - 1)
            self._callings.append(calling)
            if made:
                traced["tool_calls"] = [self._call(call, calling) for call in made]
            if older:
                traced["function_call"] = self._call(older[0], calling)
        if "tool_call_id" in message:
            traced["tool_call_id"] = self._id(message["tool_call_id"])

        reasoning = None
        for key, value in message.items():
            if key not in _MEANINGFUL or not value or traced[key] is not value:
                continue
            if key in REASONING_KEYS and isinstance(value, str) and role == "assistant":
                if value.strip():  # One text is often given under two of the keys.
                    reasoning = reasoning or self._word(_REASONING if is_learnt else None)
                    traced[key] = reasoning
            elif key == "name" and role in REPLY_ROLES:
                traced[key] = "tool"  # The call has said it already.
            else:
                lost = _left_out(f'a message\'s "{key}"', "Write what matters of it in the content")
                traced[key] = self._anything(value, lost)
        return traced

    def _content(self, message: Message, is_learnt: bool, *, has_calls: bool) -> str:
        role = message["role"]
        lost = _BESIDE_CALL if has_calls else _ANSWER
        if role != "assistant":
            fix = "Move what they say into the user's message"
            lost = _left_out(f'messages of the role "{role}", wholly or in part', fix)
        pieces = TAGS.split(message["content"])  # The tags stay, since templates look for them.
        thought = range(0)
        if role == "assistant" and CLOSE in pieces:
            end = pieces.index(CLOSE)
            thought = range(pieces.index(OPEN) if OPEN in pieces[:end] else 0, end)
        for index in range(0, len(pieces), 2):
            if not pieces[index].strip():
                pieces[index] = ""
            elif index in thought:
                pieces[index] = self._word(_REASONING if is_learnt else None)
            else:
                pieces[index] = self._word(lost)
        self._texts.append(list(filter(None, pieces[::2])))
        return "".join(pieces)

    def _call(self, call: Call, calling: _Calling) -> Call:
        function = {**calls.function_of(call), "name": self._word()}
        given, value = function.get("arguments"), self._word()
        decoded = calls.as_object(given)
        if isinstance(decoded, dict):
            arguments = {"key": value}
            function["arguments"] = json.dumps(arguments) if isinstance(given, str) else arguments
        elif isinstance(given, str):
            function["arguments"] = f'{{"key": "{value}"'  # no more a JSON object than the real one
        elif given is not None:
            function["arguments"] = [value]
        calling.names.append(function["name"])
        calling.values.append(value if decoded else None)
        self._values.append(value)
        traced = calls.with_function(call, function)
        return traced | {"id": self._id(call["id"])} if "id" in call else traced

    def _id(self, given: object) -> str:
        """Equal ids stay equal, and each keeps its length, which some templates check."""
        text = str(given)
        return self._ids.setdefault(text, str(len(self._ids)).zfill(len(text)))

    def _anything(self, value: Any, lost: str) -> Any:
        """A value of unknown form, with one word for all of its text but its types."""
        word = self._word()

        def traced(part: Any) -> Any:
            if isinstance(part, dict):
                return {k: v if k == "type" else traced(v) for k, v in part.items()}
            if isinstance(part, list):
                return list(map(traced, part))
            if isinstance(part, str) and part:
                self._if_missing[word] = lost
                return word
            return part

        return traced(value)

    def _tools(self, tools: Any) -> Any:
        if not tools or not isinstance(tools, list) or not all(map(calls.is_call, tools)):
            return tools
        tool = tool_named(self._word(_TOOLS))
        return [tool if calls.is_nested(tools[0]) else tool["function"]]


def shape_of(chat: Chat) -> str:
    """A text that is equal for two conversations only if their tracings are."""
    messages = chat.messages
    if chat.tools or not all(is_plain(m) and not TAGS.search(m["content"]) for m in messages):
        return repr(Tracing(chat).chat)
    # Most chats are plain, and making their tracings would be a large part of the launch.
    return repr(
        ([(m["role"], not m["content"].strip()) for m in messages], chat.turns, chat.variables)
    )


def unread_variable(name: str) -> str:
    return _left_out(shown(name), "Write what matters of it in a message, or remove it")


def words_cut(chat: Chat, text: str) -> list[str]:
    """A tracing cannot show a template that cuts at marks of its own, but the real text can."""
    for turn in chat.turns:
        for piece in TAGS.split(chat.messages[turn]["content"])[::2]:
            if piece.strip() not in text and any(w not in text for w in re.findall(r"\w+", piece)):
                return [_ANSWER]
    return []
