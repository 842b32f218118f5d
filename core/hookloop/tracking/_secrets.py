"""Keeps passwords and keys from a tracker, which more people read than read the run folder."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "***"

_NAME = (
    r"(?:passw(?:or)?d|secrets?|token|credentials?|authorization|signature|webhook(?:[_-]url)?"
    r"|(?:api|access|account|private|secret)[_-]?key)"
)
_ASSIGNMENT = re.compile(rf"""({_NAME})=([^\s&"']+)""", re.IGNORECASE)
_LOGIN = re.compile(r"(?:(?<=http://)|(?<=https://)|(?<=://)[^/\s:]*:)[^/\s]*@")
"""Only on the web is a user alone taken for a secret: `abfs://container@account` has none."""

_SHORTEST = 8
"""A shorter secret is hidden only under its own name, since it may be a usual word too."""


def without_passwords(text: str) -> str:
    """Hides the login of any URL, and the value in any `api_key=VALUE`."""
    text = _LOGIN.sub(f"{HIDDEN}@", text)
    return _ASSIGNMENT.sub(lambda x: f"{x[1]}={HIDDEN}" if _is_secret(x[1], x[2]) else x[0], text)


class Secrets:
    """Owns the secrets of a config and of the environment variables, and hides them anywhere."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        found = {*_secrets_in(config), *_secrets_in(os.environ)}
        self._texts = sorted((x for x in found if len(x) >= _SHORTEST), key=len, reverse=True)

    def hidden(self, value: Any) -> Any:
        """A copy of a text, or of nested settings."""
        if isinstance(value, Mapping):
            return {name: self._hidden_as(name, item) for name, item in value.items()}
        if isinstance(value, list):  # In a command, a value follows its flag.
            flags = [x if isinstance(x, str) and x.startswith("--") else "" for x in value]
            return list(map(self._hidden_as, itertools.chain([""], flags), value))
        if not isinstance(value, str):
            return value
        for text in self._texts:
            value = value.replace(text, HIDDEN)
        return without_passwords(value)

    def _hidden_as(self, name: object, value: Any) -> Any:
        return HIDDEN if _is_secret(name, value) else self.hidden(value)


def _is_secret(name: object, value: Any) -> bool:
    found = re.search(rf"{_NAME}$", str(name), re.IGNORECASE)
    if found is None or not value or value is True:
        return False
    if found[0].lower() in (
        "token",
        "signature",
    ):  # A tokenizer's `<|endoftext|>` or `cls` is none.
        return re.fullmatch(r"\w[!-~]{11,}", str(value)) is not None
    return True


def _secrets_in(value: Any, name: object = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _secrets_in(item, name)
    elif isinstance(value, str) and _is_secret(name, value):
        yield value
