"""Reasoning, which a message has under a key of its own or between `<think>` tags."""

import re

from hookloop_hf._tokens.calls import Message
from hookloop_hf._tokens.messages import REASONING_KEYS

OPEN, CLOSE = "<think>", "</think>"
TAGS = re.compile(f"({OPEN}|{CLOSE})")

_HIDDEN_OPEN, _HIDDEN_CLOSE = "hookloop-reasoning-opens", "hookloop-reasoning-closes"
# With the tags that the template writes for a turn in which it sees no reasoning.
_HIDDEN_START = re.compile(rf"(?:{OPEN}\s*)?(?:{CLOSE}\s*)?{_HIDDEN_OPEN}")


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
    content = content.lstrip()
    # A prompt that opens the reasoning itself leaves the answer with the closing tag alone.
    opened = content.removeprefix(OPEN) if content.startswith(OPEN) else f"\n{content}"
    return _HIDDEN_OPEN + opened.replace(CLOSE, _HIDDEN_CLOSE)


def reveal(text: str) -> str:
    if _HIDDEN_OPEN not in text:
        return text
    return _HIDDEN_START.sub(OPEN, text).replace(_HIDDEN_CLOSE, CLOSE)
