"""What one line of a source may hold."""

import json
import re
from typing import Any

from hookloop_hf._tokens.messages import chat_of, messages_in
from hookloop_hf._tokens.records import Completion, LineError, Record, shown, text_in

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


def parse(line: bytes) -> Record:
    # A table that was exported as JSON has null in the columns that a row does not use.
    found = {key: value for key, value in _object(line).items() if value is not None}
    if "messages" in found:
        return chat_of([], messages_in(found, "messages"), found.get("tools"))
    if isinstance(found.get("prompt"), list) and "completion" in found:
        return chat_of(
            messages_in(found, "prompt"), messages_in(found, "completion"), found.get("tools")
        )
    if "prompt" in found and "completion" in found:
        return Completion(text_in(found, "prompt"), text_in(found, "completion"))
    if "text" in found and "completion" not in found:
        return Completion("", text_in(found, "text"))
    has = ", ".join(map(shown, list(found)[:8])) or "no values"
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
        raise LineError(f"expected an object, not {shown(found)}. Write one on each line.")
    return found


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value:
            raise LineError(f"{shown(key)} is given twice. Keep one.")
    return found
