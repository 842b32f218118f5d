"""Mistakes in a config: where they are, and how they are gathered and worded."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import attrs

MAX_PROBLEMS = 50

# A message quotes the user's text, which must not drive the terminal, or flood it.
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_ENDLESS_WORD = re.compile(r"(?<!\S)(\S{500})\S+")


@attrs.frozen
class Place:
    """Owns the file and line at which a value was written."""

    source: str
    line: int | None = None
    base: Path = attrs.field(factory=Path.cwd)
    """The folder that a relative path written here starts from."""

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


@attrs.frozen
class Problem:
    """Owns one mistake: what is wrong, and at which place and key."""

    message: str
    place: Place | None = None
    key: str = ""

    def __str__(self) -> str:
        text = ": ".join(str(part) for part in (self.place, self.key, self.message) if part)
        text = _ENDLESS_WORD.sub(r"\1...", text)
        return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)


_AND_MORE = Problem("There are more mistakes than these. Mend these first.")


class ConfigError(Exception):
    """A mistake that the user must fix. The command prints it with no traceback and exits 2.

    A plugin may raise it too, with a message that says what is wrong and what to do.
    """

    def __init__(self, *problems: str | Problem) -> None:
        super().__init__(*problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class Problems:
    """Owns the mistakes found so far, so that the user hears of all of them at once.

    Once there are more than `MAX_PROBLEMS`, adding to them raises them, which ends the reading.
    """

    def __init__(self) -> None:
        self._found: dict[Problem, None] = {}
        self._refused: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, error: ConfigError) -> None:
        found = [p if isinstance(p, Problem) else Problem(p) for p in error.args]
        self._found |= {problem: None for problem in found if problem.key not in self._refused}
        if len(self._found) > MAX_PROBLEMS:
            self.raise_any()

    def refuse_value(self, error: ConfigError) -> None:
        """Adds a mistake that leaves a key with no value, and mutes what follows from that."""
        self._found |= dict.fromkeys(error.args)
        self._refused |= {problem.key for problem in error.args}

    @contextmanager
    def gather(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.add(error)

    def raise_any(self) -> None:
        found = sorted((each for each in self._found if each != _AND_MORE), key=_reading_order)
        if len(found) > MAX_PROBLEMS or _AND_MORE in self._found:
            found[MAX_PROBLEMS:] = [_AND_MORE]
        if found:
            raise ConfigError(*found) from None


def _reading_order(problem: Problem) -> tuple[bool, str, int]:
    place = problem.place
    return (True, "", 0) if place is None else (False, place.source, place.line or 0)


def closest(word: str, known: Iterable[str]) -> str | None:
    """The known word of which `word` is most likely a misspelling."""
    by_lower = {name.lower(): name for name in known}
    word = word.lower()
    matches = difflib.get_close_matches(word, by_lower, n=1) or [
        name for name in by_lower if word.startswith(name) or name.startswith(word)
    ]
    return by_lower[matches[0]] if matches else None


def closest_file(path: Path, *suffixes: str) -> Path | None:
    """The file beside `path` that the user most likely meant."""
    with suppress(OSError):
        names = [name for name in os.listdir(path.parent) if name.endswith(suffixes)]
        if (match := closest(path.name, names)) and match != path.name:
            return path.parent / match
    return None


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence for an error message: "Did you mean 'keep'?", or else all the known words."""
    names = list(known)
    if match := closest(word, names):
        return f"Did you mean '{match}'?"
    return f"Choose from: {', '.join(names)}." if names else "There is none to choose from."
