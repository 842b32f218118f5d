"""What one line of a source may hold."""

import json
import re
from typing import Any, TypeAlias

import attrs

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


class LineError(Exception):
    """What is wrong with a line. Whoever knows its file and number adds them."""


@attrs.frozen
class Completion:
    """Plain text is the completion of an empty prompt."""

    prompt: str
    completion: str


@attrs.frozen
class Chat:
    """A conversation, with the tools that it may call."""

    messages: list[dict[str, Any]]
    turns: list[int]
    """The indices of the messages to learn."""
    tools: Any = None


Record: TypeAlias = Completion | Chat


def parse(line: bytes) -> Record:
    # A table that was exported as JSON has null in the columns that a row does not use.
    found = {key: value for key, value in _object(line).items() if value is not None}
    if "messages" in found:
        return _chat([], _messages(found, "messages"), found.get("tools"))
    if isinstance(found.get("prompt"), list) and "completion" in found:
        return _chat(_messages(found, "prompt"), _messages(found, "completion"), found.get("tools"))
    if "prompt" in found and "completion" in found:
        return Completion(_text(found, "prompt"), _text(found, "completion"))
    if "text" in found and "completion" not in found:
        return Completion("", _text(found, "text"))
    has = ", ".join(map(_shown, list(found)[:8])) or "no values"
    raise LineError(
        f'a line needs "text", "prompt" and "completion", or "messages", but has {has}.'
    )


def _object(line: bytes) -> dict[str, Any]:
    try:
        found = json.loads(line.decode(), object_pairs_hook=_without_repeats)
        if _SURROGATE.search(line):  # half of a pair is valid JSON, but no tokenizer takes it
            json.dumps(found, ensure_ascii=False).encode()
    except UnicodeDecodeError as error:
        raise LineError(f"byte {error.start + 1} is not UTF-8. Save the file as UTF-8.") from None
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise LineError(f"{half} is half of a character, as of a cut emoji. Remove it.") from None
    except json.JSONDecodeError as error:
        what = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        ends = ", and end it with LF or CRLF" if b"\r" in line else ""
        fix = f"Write one whole object on each line{ends}."
        raise LineError(f"this is no JSON ({what}). {fix}") from None
    except (ValueError, RecursionError) as error:
        raise LineError(f"this JSON cannot be read ({error}).") from None
    if not isinstance(found, dict):
        raise LineError(f"expected an object, not {_shown(found)}. Write one on each line.")
    return found


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value:
            raise LineError(f"{_shown(key)} is given twice. Keep one.")
    return found


def _text(found: dict[str, Any], key: str) -> str:
    if not isinstance(value := found.get(key), str):
        raise LineError(f'"{key}" must be text in quotes, not {_shown(value)}.')
    return value


def _messages(found: dict[str, Any], key: str) -> list[dict[str, Any]]:
    messages = found[key]
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        form = '[{"role": ..., "content": ...}, ...]'
        raise LineError(f'"{key}" must be like {form}, not {_shown(messages)}.')
    # Templates ask whether a key is there, and some print a null as "None".
    messages = [{k: v for k, v in message.items() if v is not None} for message in messages]
    for message in messages:
        # Many templates pass over a role that they do not know, without a word.
        if (role := message.get("role")) not in _ROLES:
            raise LineError(f'"role" must be one of {", ".join(_ROLES)}, not {_shown(role)}.')
        if (weight := message.get("weight", 1)) not in (0, 1):
            raise LineError(f'a message\'s "weight" must be 0 or 1, not {_shown(weight)}.')
        if message.get("tool_calls"):
            message.setdefault("content", "")
        _text(message, "content")
    return messages


def _chat(context: list[dict[str, Any]], rest: list[dict[str, Any]], tools: Any) -> Chat:
    turns = [
        index
        for index, message in enumerate(rest, len(context))
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not turns:
        raise LineError('there is no "assistant" message to learn. Add one, or remove the line.')
    return Chat(context + rest, turns, tools)


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:40]}..."
