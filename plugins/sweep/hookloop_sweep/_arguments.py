"""Sorts the command line's `KEY=A,B` arguments, and splits their values."""

import itertools
import re
from collections.abc import Iterator, Sequence

import attrs

from hookloop import ConfigError

_HYDRAS = re.compile(r"(choice|range|interval|tag|glob)\(.*\)")
_PLAIN = re.compile(r"(?:\$\{[^{}]*\}|[^,])*")
_YAML_TOKEN = re.compile(
    r"""\$\{[^{}]*\}                        # a variable
      | (?<![^\s\[{,:])"(?:\\.|[^"\\])*"    # quotes, which count only at the start of a value
      | (?<![^\s\[{,:])'(?:''|[^'])*'
      | .""",
    re.VERBOSE | re.DOTALL,
)


@attrs.frozen
class Arguments:
    """Owns the overrides of one command, by what each is for."""

    section: list[str]
    """Those of the `sweep` section."""
    fixed: dict[str, str]
    """The keys that have one value, which every trial gets."""
    varied: dict[str, list[str]]

    @classmethod
    def read(cls, overrides: Sequence[str]) -> "Arguments":
        found = cls([], {}, {})
        for override in overrides:
            key, equals, text = override.partition("=")
            if not equals:
                raise ConfigError(
                    f"command line: '{override}' is no override. Write it like "
                    "optimizer.lr=1e-4,3e-4, with no spaces."
                )
            if key.partition(".")[0] == "sweep":
                found.section.append(override)
                continue
            values = split_values(key, text)
            if key in found.varied or (key in found.fixed and len(values) > 1):
                raise ConfigError(f"command line: {key} is given twice. List its values once.")
            if len(values) > 1:
                found.varied[key] = values
            else:
                found.fixed[key] = text
        return found


def split_values(key: str, text: str) -> list[str]:
    """The values between the commas that are outside brackets, quotes and variables."""
    if _HYDRAS.fullmatch(text):
        raise ConfigError(
            f"command line: {key}: '{text}' is Hydra's syntax. List the values, as in {key}=1,2,3, "
            f"or give a range, as in 'sweep.options={{{key}: {{low: 1, high: 3}}}}'. Put a text "
            "like this in quotes."
        )
    values = list(_values(text))
    if len(values) > 1 and not all(values):
        raise ConfigError(
            f"command line: {key}: '{text}' has an empty value. Put no space after a comma, and "
            "write null for no value."
        )
    for left, right in itertools.pairwise(values):
        if re.fullmatch(r"-?(0|[1-9]\d*)", left) and re.fullmatch(r"0\d+(e-?\d+)?", right):
            raise ConfigError(
                f"command line: {key}: '{left},{right}' looks like one number, but a comma "
                "separates values. Write numbers like 0.001 and 10_000, or put them in quotes."
            )
    return values


def _values(text: str) -> Iterator[str]:
    while True:
        text = text.lstrip()
        end = _end_of_yaml(text) if text.startswith(("[", "{", "'", '"')) else _end_of_plain(text)
        yield text[:end].rstrip()
        if end == len(text):
            return
        text = text[end + 1 :]


def _end_of_plain(text: str) -> int:
    return len(_PLAIN.findall(text)[0])


def _end_of_yaml(text: str) -> int:
    depth = 0
    for token in _YAML_TOKEN.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "," and depth <= 0:
            return token.start()
    return len(text)
