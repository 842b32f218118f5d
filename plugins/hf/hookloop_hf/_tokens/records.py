"""A sample as the encoder takes it, whichever form it had in its source."""

import json
from typing import Any, TypeAlias

import attrs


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
    variables: dict[str, Any] = attrs.field(factory=dict)
    """Further values for the template, such as `enable_thinking`."""


@attrs.frozen
class Tokens:
    """A sample that was tokenized beforehand. No token is to be added to it."""

    ids: list[int]
    learnt: list[bool]
    """For each id, whether the loss is on it."""


Record: TypeAlias = Completion | Chat | Tokens


def text_in(found: dict[str, Any], key: str) -> str:
    if not isinstance(value := found.get(key), str):
        raise LineError(f'"{key}" must be text in quotes, not {shown(value)}.')
    return value


def shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:40]}..."
