"""Reads one scalar as the type that its field asks for."""

import math
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import TypeVar

from hookloop._config.problems import ConfigError, suggest
from hookloop._config.tree import Node, Text, shorten

T = TypeVar("T")

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[+-]?{_DIGITS}")
_NUMBER = re.compile(rf"[+-]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[+-]?[0-9]{{1,3}})?")
_BASED = re.compile(r"0x[0-9a-f]{1,32}|0o[0-7]{1,32}")
_NOT_FINITE = re.compile(r"[+-]?\.?inf(?:inity)?|\.nan")
_IN_NO_PATH = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for bytes
# Python's Path makes one slash of a URL's two, so the usual schemes are known by one as well.
_URL = re.compile(r"[a-z][a-z0-9+.:-]+://|(?:s3|gs|gcs|az|abfss?|hdfs|hf|https?|file):/", re.I)

FLAGS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def read_text(node: Node, expected: str = "text") -> str:
    if not isinstance(node.value, Text) or node.is_null:
        raise node.error(f"expected {expected}, not {node.describe()}.")
    return node.value.text


def read_int(node: Node) -> int:
    text = read_text(node, "a whole number").strip().lower()
    if _BASED.fullmatch(text):
        return int(text, 0)
    if re.fullmatch(r"[1-9][0-9]{0,2}(\.[0-9]{3})+", text):
        digits = shorten(text.replace(".", ""))
        raise node.error(
            f"'{shorten(text)}' is ambiguous. If the point groups thousands, write {digits}."
        )
    number = _read_decimal(node, text, "a whole number")
    if number != number.to_integral_value():
        raise node.error(f"expected a whole number, not {shorten(text)}. Round it.")
    return int(number)


def read_float(node: Node) -> float:
    text = read_text(node, "a number").strip().lower()
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return float(_read_decimal(node, text, "a number"))


def _read_decimal(node: Node, text: str, expected: str) -> Decimal:
    if not _NUMBER.fullmatch(text):
        raise _no_number(node, expected)
    if math.isinf(float(text)):
        raise node.error(f"{node.describe()} is too large. Numbers end at about 1e308.")
    return Decimal(text)


def _no_number(node: Node, expected: str) -> ConfigError:
    text = node.value.text.strip()
    if re.fullmatch(r"[+-]?[0-9.]*[0-9],[0-9][0-9,.]*(?:[eE][+-]?[0-9]+)?", text):
        hint = "A decimal comma is not read. Write it like 0.5, 10_000 or [1, 2]."
    else:
        hint = "Write it like 12, 10_000 or 3e-4."
    if "," in text and node.place.source == "command line":
        hint += " To try several values, use `hookloop sweep`."
    return node.error(f"expected {expected}, not {node.describe()}. {hint}")


def read_bool(node: Node) -> bool:
    text = read_text(node, "true or false").strip().lower()
    if text not in FLAGS:
        raise node.error(f"expected true or false, not {node.describe()}.")
    return FLAGS[text]


def read_file_name(node: Node, expected: str = "a path") -> Path:
    """A path as it was written, which may be relative."""
    text = read_text(node, expected)
    if not text.strip() or len(text) > 4096 or _IN_NO_PATH.search(text):
        raise node.error(f"expected {expected}, not {node.describe()}.")
    if _URL.match(text.strip()):
        fix = "Name a file or folder on this machine, or on a mounted file system."
        if text.lower().startswith("file:"):
            fix = "Write the path alone, without 'file://'."
        raise node.error(f"{node.describe()} is a URL, where a local path is needed. {fix}")
    return Path(os.path.expanduser(text))


def read_path(node: Node) -> Path:
    parts = (node.place.base / read_file_name(node)).parts
    if ".." not in parts:
        return Path(*parts)
    # Out of a linked folder, `..` leads where the system takes it. Links after the last are kept.
    end = len(parts) - parts[::-1].index("..")
    return Path(os.path.realpath(Path(*parts[:end])), *parts[end:])


def names_a_path(node: Node) -> bool:
    """For an option that takes a name or a path: whether it starts like one, or is there."""
    text = node.value.text if isinstance(node.value, Text) else ""
    return text.startswith(("./", "../", "~/", "/")) or (
        bool(text) and os.path.exists(node.place.base / text)
    )


def read_choice(node: Node, choices: Mapping[str, T]) -> T:
    text = read_text(node, f"one of {', '.join(choices)}").strip()
    folded = {name.lower(): value for name, value in choices.items()}
    if text in choices:
        return choices[text]
    if text.lower() in folded:
        return folded[text.lower()]
    raise node.error(f"'{shorten(text)}' is not a choice. {suggest(text, choices)}")


def read_untyped(node: Node) -> object:
    """For a field with no type. As in YAML 1.2, `3e-4` is a number and `no` is text."""
    if isinstance(node.value, dict):
        return {name: read_untyped(child) for name, child in node.value.items()}
    if isinstance(node.value, list):
        return [read_untyped(item) for item in node.value]
    if not isinstance(node.value, Text):
        return node.value
    word = node.word or ""
    if node.is_null:
        return None
    if word in ("true", "false"):
        return word == "true"
    if _INTEGER.fullmatch(word) or _BASED.fullmatch(word):
        return read_int(node)
    if _NUMBER.fullmatch(word) or _NOT_FINITE.fullmatch(word):
        return read_float(node)
    if re.fullmatch(r"[+-]?[0-9]+,[0-9]+(?:,[0-9]{3})*(?:e[+-]?[0-9]+)?", word):
        raise _no_number(node, "a number or quoted text")
    return node.value.text
