"""Tensors to and from safetensors files.

Reading is done here because the library maps a whole file, which doubles the address space that a
resume needs. Writing is done here too, as a stream, so that a file is hashed as it goes,
only one tensor at a time need be on the CPU, and a full disk is an `OSError`.
"""

import functools
import json
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from io import BufferedReader
from pathlib import Path
from typing import Any, TypeVar

import attrs
import torch
from safetensors import safe_open
from torch import Tensor

from hookloop_checkpoint._format import CheckpointError

DTYPE_NAMES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


Opener = Callable[[Path], BufferedReader]


def open_on_disk(path: Path) -> BufferedReader:
    return path.open("rb")


class TensorFile:
    """Owns the handle of one safetensors file, which is opened when it is first read."""

    def __init__(self, path: Path, opener: Opener = open_on_disk) -> None:
        self._path = path
        self._opener = opener

    @functools.cached_property
    def _opened(self) -> tuple[BufferedReader, dict[str, Any], int]:
        """The file, its header, and the place at which the tensors' bytes begin."""
        file = self._opener(self._path)
        weakref.finalize(self, file.close)
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return file, header, file.tell()

    def entries(self) -> dict[str, Any]:
        """Each tensor's `dtype`, `shape` and `data_offsets`, by its name."""
        return self._opened[1]

    def read_into(self, place: Tensor, name: str, skip: int = 0) -> None:
        """Fills `place`, which is contiguous, with the bytes of `name` after the first `skip`."""
        file, entries, base = self._opened
        start, end = entries[name]["data_offsets"]
        file.seek(base + start + skip)
        fits = start + skip + place.nbytes <= end
        if not fits or file.readinto(as_bytes(place).numpy().data) != place.nbytes:
            raise CheckpointError(f"{self._path} holds less of {name} than its shape says.")


@attrs.frozen
class StoredTensor:
    """A tensor that is still on disk. Slicing its first dimension reads those rows alone."""

    name: str
    dtype: torch.dtype
    shape: torch.Size
    _files: list[TensorFile]
    """The file of each shard, in order."""
    lazy: bool = False
    """Whether the loop gets it unread, to read it only when it is needed, or only some rows."""

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, stride = rows.indices(self.shape[0])
        if stride != 1:
            raise ValueError("stored rows are read in one run, so the slice can have no step.")
        result = torch.empty(max(0, stop - start), *self.shape[1:], dtype=self.dtype, device="cpu")
        if result.numel():
            size = shard_size(self.shape[0], len(self._files))
            for shard in range(start // size, math.ceil(stop / size)):
                offset = shard * size
                first, last = max(start, offset), min(stop, offset + size)
                place, skip = result[first - start : last - start], first - offset
                self._files[shard].read_into(place, self.name, skip * result[0].nbytes)
        return result

    def read(self) -> Tensor:
        if self.shape:
            return self[:]
        result = torch.empty((), dtype=self.dtype, device="cpu")
        self._files[0].read_into(result, self.name)
        return result


def shard_size(rows: int, shards: int) -> int:
    """As in `torch.chunk`: all shards have this many rows, until the rows run out."""
    return math.ceil(rows / shards)


def read_file(path: Path) -> dict[str, StoredTensor]:
    safe_open(path, "pt", backend="pread")  # This file has no checksum, so the library checks it.
    file, dtypes = TensorFile(path), {name: dtype for dtype, name in DTYPE_NAMES.items()}
    entries = sorted(file.entries().items(), key=lambda item: item[1]["data_offsets"])
    return {
        name: StoredTensor(name, dtypes[entry["dtype"]], torch.Size(entry["shape"]), [file])
        for name, entry in entries
    }


T = TypeVar("T", bound=Tensor | StoredTensor)


def safetensors_layout(tensors: Mapping[str, T]) -> tuple[bytes, list[T]]:
    """A file's header, and the tensors in the order in which their bytes follow it."""
    # With the widest type first, each is aligned without padding, which the format forbids.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        dtype, shape, width = DTYPE_NAMES.get(tensor.dtype), [*tensor.shape], tensor.dtype.itemsize
        start, end = end, end + tensor.shape.numel() * width
        if dtype is None:
            dtype, shape = "U8", [*shape, width]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, [tensor for _, tensor in ordered]


def stream(tensors: Mapping[str, Tensor | StoredTensor]) -> Iterator[memoryview]:
    """The content of a safetensors file."""
    header, ordered = safetensors_layout(tensors)
    yield memoryview(header)
    for tensor in ordered:
        if tensor.shape.numel():
            values = tensor.read() if isinstance(tensor, StoredTensor) else tensor.detach().cpu()
            yield as_bytes(values.resolve_conj().resolve_neg()).numpy().data


def as_bytes(tensor: Tensor) -> Tensor:
    # A lone element counts as contiguous whatever its stride, but cannot be viewed as bytes.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
