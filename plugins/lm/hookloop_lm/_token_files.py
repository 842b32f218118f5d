"""Files of token ids, mapped into memory and read a window at a time."""

import bisect
import itertools
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from hookloop import ConfigError
from hookloop_lm._vocabulary import Ids

_MAX_MAPS = 128  # each holds a file descriptor, of which macOS allows 256
_SNIFFED = 1024


@attrs.frozen
class _TokenFile:
    """Where the token ids lie in one file, and their type."""

    path: Path
    dtype: np.dtype[Any]
    offset: int
    length: int

    def map(self) -> Ids:
        with self.path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM)  # or each shuffled window reads far ahead on the disk
        return np.frombuffer(mapped, self.dtype, self.length, self.offset)


class TokenFiles:
    """Slices like one array of all the files' tokens, and checks each slice that it gives."""

    def __init__(self, paths: Sequence[Path], kind: str, vocab_size: int) -> None:
        self._files = [_describe(path, kind) for path in paths]
        self._starts = [0, *itertools.accumulate(file.length for file in self._files)]
        self._vocab_size = vocab_size
        self._maps: dict[int, Ids] = {}
        for index in range(len(paths)):  # most mistakes show at once
            self._read(index, 0, _SNIFFED)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the files itself: pickling a map would copy the corpus."""
        return {**vars(self), "_maps": {}}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> Ids:
        start, stop, _ = span.indices(len(self))
        first, end = bisect.bisect(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        pieces = [
            self._read(index, max(0, start - self._starts[index]), stop - self._starts[index])
            for index in range(first, end)
        ]
        return np.concatenate(pieces, dtype=np.int64)

    def _read(self, index: int, start: int, stop: int) -> Ids:
        file = self._files[index]
        if index not in self._maps:
            if len(self._maps) == _MAX_MAPS:
                self._maps.popitem()
            self._maps[index] = file.map()
        ids = self._maps[index][start:stop]
        if len(wrong := np.flatnonzero((ids < 0) | (ids >= self._vocab_size))):
            raise ConfigError(
                f"{file.path}: token {start + wrong[0]:,} is {ids[wrong[0]]}, but task.vocab_size "
                f"allows 0 to {self._vocab_size - 1}. Raise it, or check that the file is of "
                f"{file.dtype.name} token ids."
            )
        return ids


def _describe(path: Path, kind: str) -> _TokenFile:
    with path.open("rb") as file:
        head = file.read(_SNIFFED)
    if kind == "npy" or head.startswith(np.lib.format.MAGIC_PREFIX):
        return _describe_npy(path)
    dtype = np.dtype(kind).newbyteorder("<")
    length, rest = divmod(path.stat().st_size, dtype.itemsize)
    if rest:
        raise ConfigError(
            f"{path} is no {kind} file, or was cut short: its size is no multiple of "
            f"{dtype.itemsize} bytes. Check task.tokens, or write the file again."
        )
    # Read as uint16, the high halves of uint32 ids would pass for tokens, all of them valid.
    halves = np.frombuffer(head, "<u2")
    if kind == "uint16" and len(head) == _SNIFFED and halves.any() and not halves[1::2].any():
        raise ConfigError(
            f"{path} looks like uint32: as uint16, every second token is 0. Set task.tokens to "
            "uint32, or save the tokens as .npy, which names its type."
        )
    return _TokenFile(path, dtype, 0, length)


def _describe_npy(path: Path) -> _TokenFile:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ConfigError(
            f"{path} is not a whole .npy file of integers ({error}). Write it with numpy.save. "
            "For bare ids, set task.tokens to uint16 or uint32."
        ) from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous or not array.size:
        raise ConfigError(
            f"{path} holds {array.dtype} of shape {array.shape}. Save a flat array of integer "
            "token ids, as in numpy.save(path, ids.ravel())."
        )
    return _TokenFile(path, array.dtype, array.offset, array.size)
