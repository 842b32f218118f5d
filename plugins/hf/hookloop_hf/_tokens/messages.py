"""Checks the messages of a conversation, and finds those to learn."""

import json
from typing import Any

from hookloop_hf._tokens.calls import Message, tidy_call, tidy_calls, without_nulls
from hookloop_hf._tokens.records import Chat, LineError, shown, text_in

REPLY_ROLES = ("tool", "function", "ipython")
INSTRUCTION_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_ROLES = (*INSTRUCTION_ROLES, "user", "assistant", *REPLY_ROLES)
# The keys by which other trainers say whether to learn a message, with the value that says no.
_SWITCHES = {"weight": 0, "masked": 1} | dict.fromkeys(
    ("train", "training", "trainable", "loss", "loss_mask"), 0
)
_UNCLEAR_SWITCHES = ("label", "mask", "train_detail", "training_detail")
_ALL_SWITCHES = {*_SWITCHES, *_UNCLEAR_SWITCHES}
# The types of content part, with the keys that may hold their text.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_PARTS = ("thinking", "reasoning")


def messages_in(found: dict[str, Any], key: str) -> list[Message]:
    """The messages under `key`, each with its role in lower case and with text for its content."""
    messages = found[key]
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        form = '[{"role": ..., "content": ...}, ...]'
        raise LineError(f'"{key}" must be like {form}, not {shown(messages)}.')
    return [_checked(without_nulls(message)) for message in messages]


def chat_of(
    context: list[Message], rest: list[Message], tools: Any, variables: dict[str, Any] | None = None
) -> Chat:
    turns = [
        index
        for index, message in enumerate(rest, len(context))
        if message["role"] == "assistant" and not _is_switched_off(message)
    ]
    if not turns:
        raise LineError('there is no "assistant" message to learn. Add one, or remove the line.')
    return Chat(context + rest, turns, tools, variables or {})


def unheeded_switches(message: Message) -> list[str]:
    """The message's keys that seem to say what of it to learn, but cannot be followed."""
    if _ALL_SWITCHES.isdisjoint(message):
        return []
    found = [key for key in _UNCLEAR_SWITCHES if key in message]
    for key, no in _SWITCHES.items():
        # Some files give a weight of 1 to every message.
        heeded = (0, 1) if message["role"] == "assistant" or key == "weight" else (no,)
        if message.get(key, no) not in heeded:
            found.append(key)
    return found


def is_plain(message: Message) -> bool:
    """Whether the message has only a role and a text, as most do."""
    return len(message) == 2 and isinstance(message.get("content"), str)


def _is_switched_off(message: Message) -> bool:
    return any(message[key] == _SWITCHES[key] for key in message.keys() & _SWITCHES)


def _checked(message: Message) -> Message:
    role = message.get("role")
    # Many templates pass over a role that they do not know, without a word.
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise LineError(f'"role" must be one of {", ".join(_ROLES)}, not {shown(role)}.')
    message["role"] = role.lower()
    if is_plain(message):
        return message
    if (weight := message.get("weight", 1)) not in (0, 1):
        raise LineError(f'a message\'s "weight" must be 0 or 1, not {shown(weight)}.')
    _tidy_calls(message)
    if any(map(message.get, ("tool_calls", "function_call", *REASONING_KEYS))):
        message.setdefault("content", "")
    _join_content(message)
    text_in(message, "content")
    return message


def _tidy_calls(message: Message) -> None:
    # Templates ask whether the key is there, so an empty list would fail or give an empty call.
    if calls := tidy_calls(message.pop("tool_calls", None)):
        message["tool_calls"] = calls
    if call := message.get("function_call"):
        message["function_call"] = tidy_call(call)


def _join_content(message: Message) -> None:
    content = message.get("content")
    if message["role"] in REPLY_ROLES and _is_data(content):
        message["content"] = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list) and all(map(_is_part, content)):
        _join_parts(message, [without_nulls(part) for part in content])
    if not message.get("content") and isinstance(message.get("refusal"), str):
        message["content"] = message.pop("refusal")


def _is_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("type"), str)


def _is_data(content: object) -> bool:
    """Whether a reply's content is the tool's result itself, and neither text nor parts."""
    if isinstance(content, list) and content:
        kinds = (*_TEXT_PARTS, "image", "image_url", "input_image")
        return not all(_is_part(part) and part["type"] in kinds for part in content)
    return not isinstance(content, str | None)


def _join_parts(message: Message, parts: list[dict[str, Any]]) -> None:
    text = reasoning = ""
    for part in parts:
        kind = part["type"]
        if _is_switched_off(part):
            raise LineError(
                "a part of a message cannot be left out of the loss. Learn the whole message, or "
                'give it "weight": 0.'
            )
        if kind in _TEXT_PARTS:
            text += text_in(part, _TEXT_PARTS[kind])
        elif kind in _REASONING_PARTS:
            reasoning += text_in(part, kind if kind in part else "text")
        else:
            raise LineError(
                f'"content" has a part of type {shown(kind)}, but only text can be trained on. '
                "Write it as text, or remove it."
            )
    message["content"] = text
    if reasoning:
        message["reasoning_content"] = reasoning
