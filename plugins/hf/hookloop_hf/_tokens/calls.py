"""The forms that a tool call can have.

A call is nested, as in `{"type": "function", "function": {"name": ..., "arguments": ...}}`, or
flat, with the name and the arguments at its top. The arguments are an object, or JSON text.
"""

import json
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]
Call: TypeAlias = dict[str, Any]


def without_nulls(found: dict[str, Any]) -> dict[str, Any]:
    """Templates ask whether a key is there, and some print a null as "None"."""
    return {key: value for key, value in found.items() if value is not None}


def tidy_calls(given: Any) -> Any:
    """A message's `tool_calls`, which a table may hold as JSON text."""
    calls = _decoded(given) if isinstance(given, str) else given
    return [tidy_call(call) for call in calls] if isinstance(calls, list) else given


def tidy_call(call: Any) -> Any:
    """The call without nulls, and with arguments that are encoded once at most."""
    if not isinstance(call, dict):
        return call  # A template of the user's own may know what to make of it.
    call = without_nulls(call)
    function = without_nulls(function_of(call))
    arguments = function.get("arguments")
    if arguments == "":
        function["arguments"] = "{}"
    elif isinstance(arguments, str) and arguments.startswith('"'):
        inner = _decoded(arguments)
        function["arguments"] = inner if isinstance(_decoded(inner), dict) else arguments
    return with_function(call, function)


def calls_in(message: Message) -> list[Call]:
    """The message's `tool_calls`, if they have a form that is known here."""
    calls = message.get("tool_calls")
    is_known = isinstance(calls, list) and all(map(is_call, calls))
    return message["tool_calls"] if is_known else []


def is_call(call: object) -> bool:
    return isinstance(call, dict) and "name" in function_of(call)


def is_nested(call: Call) -> bool:
    return isinstance(call.get("function"), dict)


def function_of(call: Call) -> dict[str, Any]:
    """The part of a call, or of a tool's description, that has the name."""
    return call["function"] if is_nested(call) else call


def with_function(call: Call, function: dict[str, Any]) -> Call:
    return {**call, "function": function} if is_nested(call) else function


def with_arguments(call: Call, arguments: object) -> Call:
    return with_function(call, {**function_of(call), "arguments": arguments})


def nested(call: Call) -> Call:
    if is_nested(call):
        return call
    outer = {key: call[key] for key in ("id",) if key in call}
    inner = {key: value for key, value in call.items() if key not in ("id", "type")}
    return {**outer, "type": "function", "function": inner}


def flat(call: Call) -> Call:
    return {key: value for key, value in call.items() if key != "function"} | function_of(call)


def as_object(arguments: Any) -> Any:
    """Text that is no JSON object stays as it is."""
    decoded = _decoded(arguments)
    return decoded if isinstance(decoded, dict) else arguments


def as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _decoded(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else None
    except (ValueError, RecursionError):
        return None
