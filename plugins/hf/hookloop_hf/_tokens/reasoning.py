"""Reasoning, which a message has under a key of its own or between `<think>` tags."""

import re

from hookloop_hf._tokens.calls import Message
from hookloop_hf._tokens.messages import REASONING_KEYS

OPEN, CLOSE = "<think>", "</think>"
TAGS = re.compile(f"({OPEN}|{CLOSE})")

_HIDDEN = {OPEN: "hookloop-reasoning-opens", CLOSE: "hookloop-reasoning-closes"}
_START = "hookloop-content-starts"
# A template that sees no reasoning in a turn may write the tags of an empty one.
_EMPTY_REASONING = re.compile(rf"(?:{OPEN}\s*)?(?:{CLOSE}\s*)?{_START}")


def reasoning_of(message: Message) -> str:
    """The reasoning that the message has under a key."""
    found = (message.get(key) for key in REASONING_KEYS)
    return next((text for text in found if isinstance(text, str) and text.strip()), "")


def move_into_content(message: Message) -> None:
    reasoning = reasoning_of(message).strip()
    for key in REASONING_KEYS:
        message.pop(key, None)
    if reasoning not in message["content"].rpartition(CLOSE)[0]:  # Some files have it twice.
        message["content"] = f"{OPEN}\n{reasoning}\n{CLOSE}\n\n{message['content']}"


def move_out_of_content(message: Message, key: str) -> None:
    reasoning, _, answer = message["content"].partition(CLOSE)
    message[key] = reasoning.replace(OPEN, "", 1).strip()
    message["content"] = answer.lstrip()


def hide(content: str) -> str:
    """The content in a form in which no template finds reasoning to cut. `reveal` undoes it."""
    # A prompt that opens the reasoning itself leaves the answer with the closing tag alone.
    opening = "" if OPEN in content.partition(CLOSE)[0] else f"{OPEN}\n"
    return _START + TAGS.sub(lambda tag: _HIDDEN[tag[0]], opening + content.lstrip())


def reveal(text: str) -> str:
    if _START not in text:
        return text
    text = _EMPTY_REASONING.sub("", text)
    return text.replace(_HIDDEN[OPEN], OPEN).replace(_HIDDEN[CLOSE], CLOSE)
