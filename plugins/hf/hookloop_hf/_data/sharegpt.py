"""Turns the turns of a ShareGPT conversation into messages."""

import json
from typing import Any

from hookloop_hf._tokens.records import LineError, shown

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


def message_of(turn: dict[str, Any]) -> dict[str, Any]:
    """Returns a turn as a message. Its other keys stay."""
    message = dict(turn)
    speaker = message.pop("role" if "role" in message else "from", None)
    content = message.pop("value" if "value" in message else "content", None)
    name = speaker.strip().lower().replace("-", "_") if isinstance(speaker, str) else ""
    if name == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": _calls_in(content), **message}
    return {"role": _ROLES.get(name, speaker), "content": content, **message}


def _calls_in(value: Any) -> list[dict[str, Any]]:
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        found = None
    calls = found if isinstance(found, list) else [found]
    if not calls or not all(isinstance(call, dict) and "name" in call for call in calls):
        form = '{"name": ..., "arguments": ...}'
        raise LineError(f'a "function_call" must be JSON like {form}, not {shown(value)}.')
    return [{"type": "function", "function": call} for call in calls]
