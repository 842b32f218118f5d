"""Checks the messages of a conversation, and finds those to learn."""

from typing import Any

from hookloop_hf._tokens.records import Chat, LineError, shown, text_in

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


def messages_in(found: dict[str, Any], key: str) -> list[dict[str, Any]]:
    messages = found[key]
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        form = '[{"role": ..., "content": ...}, ...]'
        raise LineError(f'"{key}" must be like {form}, not {shown(messages)}.')
    # Templates ask whether a key is there, and some print a null as "None".
    messages = [{k: v for k, v in message.items() if v is not None} for message in messages]
    for message in messages:
        # Many templates pass over a role that they do not know, without a word.
        if (role := message.get("role")) not in _ROLES:
            raise LineError(f'"role" must be one of {", ".join(_ROLES)}, not {shown(role)}.')
        if (weight := message.get("weight", 1)) not in (0, 1):
            raise LineError(f'a message\'s "weight" must be 0 or 1, not {shown(weight)}.')
        if message.get("tool_calls"):
            message.setdefault("content", "")
        text_in(message, "content")
    return messages


def chat_of(context: list[dict[str, Any]], rest: list[dict[str, Any]], tools: Any) -> Chat:
    turns = [
        index
        for index, message in enumerate(rest, len(context))
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not turns:
        raise LineError('there is no "assistant" message to learn. Add one, or remove the line.')
    return Chat(context + rest, turns, tools)
