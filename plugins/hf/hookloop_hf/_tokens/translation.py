"""Rewrites a conversation into the forms that its chat template reads.

Nothing is rewritten that the template would have written rightly as it was.
"""

import itertools
from typing import Any

from hookloop_hf._tokens import calls, reasoning
from hookloop_hf._tokens.calls import Call, Message, calls_in
from hookloop_hf._tokens.dialect import SHORT_ID, Dialect, in_parts, say
from hookloop_hf._tokens.messages import INSTRUCTION_ROLES, REPLY_ROLES
from hookloop_hf._tokens.records import Chat

_LEARNT = "hookloop_learnt"  # marks the turns while messages are joined and split


def translate(chat: Chat, dialect: Dialect) -> Chat:
    messages = [{**m, _LEARNT: index in chat.turns} for index, m in enumerate(chat.messages)]
    if any(calls.is_call(m.get("function_call")) for m in messages):
        _convert_function_calls(messages, dialect)
    if any(map(calls_in, messages)):
        _reshape_calls(messages, dialect)
        if not dialect.takes_several_calls:
            messages = _with_one_call_a_turn(messages)
    _place_reasoning(messages, dialect)
    messages = _with_known_roles(messages, dialect)
    _place_system(messages, dialect)
    tools = _place_tools(messages, chat.tools, dialect) if chat.tools else chat.tools
    turns = [index for index, message in enumerate(messages) if message.pop(_LEARNT, False)]
    messages = [in_parts(message) for message in messages] if dialect.wants_parts else messages
    return Chat(messages, turns, tools, chat.variables)


def _convert_function_calls(messages: list[Message], dialect: Dialect) -> None:
    """OpenAI's older form becomes its newer one."""
    if dialect.reads_function_call:
        return
    last_id = None
    for index, message in enumerate(messages):
        if calls.is_call(message.get("function_call")):
            last_id = f"call{index:05}"
            call = calls.nested(message.pop("function_call")) | {"id": last_id}
            message["tool_calls"] = [*calls_in(message), call]
        elif message["role"] == "function" and last_id:
            message["role"] = "tool"
            message.setdefault("tool_call_id", last_id)


def _reshape_calls(messages: list[Message], dialect: Dialect) -> None:
    for message in filter(calls_in, messages):
        message["tool_calls"] = [_reshaped(call, dialect) for call in calls_in(message)]
    ids = [call.get("id") for message in messages for call in calls_in(message)]
    ids += [m.get("tool_call_id") for m in messages if m["role"] in REPLY_ROLES]
    if (dialect.needs_id and None in ids) or (
        dialect.needs_short_id and any(len(str(each)) != SHORT_ID for each in ids)
    ):
        _renumber(messages)


def _reshaped(call: Call, dialect: Dialect) -> Call:
    if dialect.reads_nested_calls != dialect.reads_flat_calls:
        call = calls.nested(call) if dialect.reads_nested_calls else calls.flat(call)
    if dialect.needs_type:
        call = {"type": "function", **call}
    if dialect.writes_calls:
        arguments = calls.function_of(call).get("arguments", {})
        if dialect.arguments == "object":
            arguments = calls.as_object(arguments)
        elif dialect.arguments == "text":
            arguments = calls.as_text(arguments)
        call = calls.with_arguments(call, arguments)
    return dict(call)


def _renumber(messages: list[Message]) -> None:
    """Gives each call a short id, and each reply that of its call."""
    numbers = itertools.count(1)
    for index, message in enumerate(messages):
        for call, reply in _pairs(calls_in(message), _replies_after(messages, index)):
            call["id"] = f"call{next(numbers):05}"
            if reply is not None:
                reply["tool_call_id"] = call["id"]


def _replies_after(messages: list[Message], index: int) -> list[Message]:
    following = itertools.islice(messages, index + 1, None)
    return list(itertools.takewhile(lambda message: message["role"] in REPLY_ROLES, following))


def _pairs(made: list[Call], replies: list[Message]) -> list[tuple[Call, Message | None]]:
    """Each call with its reply, by their ids if those tell, or else by their order."""
    by_id = {str(reply.get("tool_call_id")): reply for reply in replies}
    ids = [str(call.get("id")) for call in made]
    if len(by_id) == len(replies) and len(set(ids)) == len(ids) and by_id.keys() <= set(ids):
        return [(call, by_id.get(each)) for call, each in zip(made, ids, strict=True)]
    return list(itertools.zip_longest(made, replies[: len(made)]))


def _with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Calls that were made together are made in turn, if each has a reply to follow it."""
    result: list[Message] = []
    index = 0
    while index < len(messages):
        message = messages[index]
        made, replies = calls_in(message), _replies_after(messages, index)
        if len(made) > 1 and len(made) == len(replies):
            for call, reply in _pairs(made, replies):
                result += [message | {"tool_calls": [call]}, reply or {}]
                message = say("assistant", "", **{_LEARNT: message[_LEARNT]})
            index += len(replies)
        else:
            result.append(message)
        index += 1
    return result


def _place_reasoning(messages: list[Message], dialect: Dialect) -> None:
    last_question = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=-1)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            _place_reasoning_of(message, dialect, is_current=index > last_question)


def _place_reasoning_of(message: Message, dialect: Dialect, *, is_current: bool) -> None:
    """`is_current` says that no question of the user's follows the message."""
    thought = reasoning.reasoning_of(message)
    if not thought and reasoning.CLOSE not in message["content"]:
        return
    key = dialect.reasoning_key_of_calls if calls_in(message) else dialect.reasoning_key
    if thought and key:
        message[key] = thought
        return
    # A template that cuts reasoning is for a model that never sees that of earlier questions.
    is_wanted = message[_LEARNT] and (is_current or dialect.think_tags != "cut")
    if thought and is_wanted:
        reasoning.move_into_content(message)
    if reasoning.CLOSE not in message["content"]:
        return
    comes_too_late = bool(calls_in(message)) and dialect.writes_text_after_calls
    if key and (dialect.think_tags != "kept" or comes_too_late):
        reasoning.move_out_of_content(message, key)
    elif dialect.think_tags == "doubled" or (dialect.think_tags == "cut" and is_wanted):
        message["content"] = reasoning.hide(message["content"])


def _with_known_roles(messages: list[Message], dialect: Dialect) -> list[Message]:
    for message in messages:
        if message["role"] not in ("user", "assistant"):
            message["role"] = dialect.roles.get(message["role"], message["role"])
    opening = list(itertools.takewhile(lambda m: m["role"] in INSTRUCTION_ROLES, messages))
    if len(opening) < 2 or dialect.takes_several_instructions:
        return messages
    joined = opening[0] | {"content": "\n\n".join(message["content"] for message in opening)}
    return [joined, *messages[len(opening) :]]


def _place_system(messages: list[Message], dialect: Dialect) -> None:
    questions = [message for message in messages if message["role"] == "user"]
    if questions and messages[0]["role"] == "system" and dialect.system_joint is not None:
        system = messages.pop(0)["content"]
        questions[-1]["content"] = system + dialect.system_joint + questions[-1]["content"]


def _place_tools(messages: list[Message], tools: Any, dialect: Dialect) -> Any:
    if not isinstance(tools, list) or not all(map(calls.is_call, tools)):
        return tools
    if key := dialect.tools_key:
        if messages[0]["role"] != "system":
            messages.insert(0, say("system", ""))
        messages[0].setdefault(key, calls.as_text(tools))
    return list(map(calls.nested, tools)) if dialect.needs_nested_tools else tools
