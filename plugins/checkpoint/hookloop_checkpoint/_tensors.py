"""Tensors to and from safetensors files.

The library reads them. Writing is done here, as a stream, so that a file is hashed as it goes,
only one tensor at a time need be on the CPU, and a full disk is an `OSError`.
"""

import functools
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs
import torch
from safetensors import safe_open
from torch import Tensor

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


class TensorFile:
    """Owns the handle of one safetensors file, which is opened when it is first read."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @functools.cached_property
    def opened(self) -> Any:
        return safe_open(self._path, "pt")


@attrs.frozen
class StoredTensor:
    """A tensor that is still on disk. Slicing its first dimension reads those rows alone."""

    name: str
    dtype: torch.dtype
    shape: torch.Size
    _files: list[TensorFile]
    """The file of each shard, in order."""
    lazy: bool = False
    """Whether the loop gets it unread, because a rank may need only some of its rows."""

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
                stored = self._files[shard].opened.get_slice(self.name)
                place = result[first - start : last - start]
                _as_bytes(place).copy_(_as_bytes(stored[first - offset : last - offset]))
        return result

    def read(self) -> Tensor:
        if self.shape:
            return self[:]
        stored: Tensor = self._files[0].opened.get_tensor(self.name)
        return _as_bytes(stored).clone().view(self.dtype).reshape(())


def shard_size(rows: int, shards: int) -> int:
    """As in `torch.chunk`: all shards have this many rows, until the rows run out."""
    return math.ceil(rows / shards)


def read_file(path: Path) -> dict[str, StoredTensor]:
    file, found = TensorFile(path), {}
    dtypes = {name: dtype for dtype, name in DTYPE_NAMES.items()}
    for name in file.opened.offset_keys():
        entry = file.opened.get_slice(name)
        found[name] = StoredTensor(
            name, dtypes[entry.get_dtype()], torch.Size(entry.get_shape()), [file]
        )
    return found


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
            yield _as_bytes(values.resolve_conj().resolve_neg()).numpy().data


def _as_bytes(tensor: Tensor) -> Tensor:
    # A lone element counts as contiguous whatever its stride, but cannot be viewed as bytes.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
