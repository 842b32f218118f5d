"""The three vocabularies, each of which turns text into token ids and back."""

from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.integer[Any]]

_CHUNK = 1 << 20


class ByteVocabulary:
    """Each byte of the text's UTF-8 is a token."""

    size = 256

    def encode(self, text: str) -> Ids:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")


@attrs.frozen
class CharacterVocabulary:
    """Each character is a token, whose id is its position in the alphabet."""

    alphabet: str
    """The characters, in order of code point."""

    @property
    def size(self) -> int:
        return len(self.alphabet)

    def encode(self, text: str) -> Ids:
        if unknown := set(text) - set(self.alphabet):
            raise ValueError(f"the text never has the character {min(unknown)!r}")
        ids = np.empty(len(text), np.min_scalar_type(self.size - 1))
        table = np.zeros(ord(self.alphabet[-1]) + 1, ids.dtype)
        table[_code_points(self.alphabet)] = np.arange(self.size)
        for start in range(0, len(text), _CHUNK):  # as a look-up takes 12 bytes a character
            ids[start : start + _CHUNK] = table[_code_points(text[start : start + _CHUNK])]
        return ids

    def decode(self, ids: list[int]) -> str:
        return "".join(self.alphabet[index] for index in ids)


@attrs.frozen
class IdVocabulary:
    """For token files, whose tokenizer is unknown: text is the ids, with spaces between."""

    size: int

    def encode(self, text: str) -> Ids:
        words = text.split()
        if not words or not all(word.isdecimal() and int(word) < self.size for word in words):
            raise ValueError(f"token files take ids below {self.size}, with spaces between")
        return np.array([int(word) for word in words])

    def decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))


Vocabulary: TypeAlias = ByteVocabulary | CharacterVocabulary | IdVocabulary


def _code_points(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
