"""Splits a state into the files that one rank writes, and copies it so that training can go on."""

import ctypes
import mmap
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import attrs
import torch
from torch import Tensor

from hookloop.kit import is_sharded, local_shard
from hookloop_checkpoint._format import SHARED, TENSOR_TAG, rank_part
from hookloop_checkpoint._tensors import safetensors_layout, shard_size

_ALIGNMENT = 64
_HEADROOM = 1 << 20  # so that a plugin whose state grows a little needs no new buffer each time


@attrs.define
class StatePart:
    """What goes into one JSON file and one safetensors file."""

    tree: Any = None
    tensors: dict[str, Tensor] = attrs.field(factory=dict)
    _names: dict[object, str] = attrs.field(factory=dict)

    def add(self, name: str, tensor: Tensor, *, sharded: bool, replica: bool) -> str:
        """Returns the name under which it is stored, which for tied weights is the first one's.

        A `replica` only gets that name, because a lower rank stores the same rows.
        """
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            raise TypeError(f"{name} is no dense tensor of plain numbers, so it cannot be stored.")
        # A subclass that wraps other tensors has no address of its own.
        address: object = tensor.data_ptr() or name
        if not tensor.numel():  # An empty shard has none either, and must be named as the others.
            address = tensor.untyped_storage(), tensor.storage_offset()
        place = tensor.device, address, tensor.shape, tensor.stride()
        reading = tensor.dtype, tensor.is_conj(), tensor.is_neg(), sharded
        name = self._names.setdefault((place, reading), name)
        if tensor.numel() and not replica:
            self.tensors[name] = tensor
        return name


def split_state(state: Mapping[str, Any], rank: int, world_size: int) -> dict[str, StatePart]:
    """The parts that `rank` writes, by the stem of their files' names."""
    shared, own = StatePart(), StatePart()

    def walk(value: Any, path: str, home: StatePart) -> Any:
        if isinstance(value, Mapping):
            return {
                key: walk(item, f"{path}{quote(key, '$', errors='surrogatepass')}/", home)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [walk(item, f"{path}{index}/", home) for index, item in enumerate(value)]
        if not isinstance(value, Tensor):
            return value
        name, shards = path[:-1], _shards(value, path[:-1], rank, world_size)
        part, sharded = (home, False) if shards is None else (own, True)
        replica = shards is not None and rank >= shards
        reference = {
            "name": part.add(name, local_shard(value), sharded=sharded, replica=replica),
            "dtype": str(value.dtype).removeprefix("torch."),
            "shape": list(value.shape),
            "sharded": sharded,
        }
        if shards not in (None, world_size):
            reference["shards"] = shards
        return {TENSOR_TAG: reference}

    shared.tree = walk({key: item for key, item in state.items() if key != "rank"}, "", shared)
    own.tree = walk(state["rank"], "rank/", own)
    return ({SHARED: shared} if rank == 0 else {}) | {rank_part(rank): own}


def _shards(tensor: Any, name: str, rank: int, world_size: int) -> int | None:
    """How many ranks share out the rows of `tensor`, or None if each has it whole."""
    if not is_sharded(tensor) or all(placement.is_replicate() for placement in tensor.placements):
        return None
    from torch.distributed.tensor import Replicate, Shard  # slow to import, unless in use already

    mesh = tensor.device_mesh
    if tensor.placements in ((Shard(0),), (Replicate(), Shard(0))):
        shards: int = mesh.shape[-1]
        place, size = rank % shards, shard_size(len(tensor), shards)
        rows = range(len(tensor))[place * size : (place + 1) * size]
        in_order = mesh.size() == world_size and mesh.get_coordinate()[-1] == place
        if in_order and len(local_shard(tensor)) == len(rows):
            return shards
    raise TypeError(
        f"{name} is placed as {tensor.placements} on a mesh of {mesh.shape}. A checkpoint holds "
        "tensors that are whole, or sharded along dimension 0 over all ranks in order, or over "
        "each group of neighbouring ranks."
    )


class StagingBuffer:
    """Owns the memory that a background save is copied into.

    It is kept from save to save, because copying into it is several times as fast as cloning.
    """

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._prefaulting: threading.Thread | None = None

    def prefault(self, parts: Mapping[str, StatePart]) -> None:
        """Touches the memory on another thread, as page faults would dominate the first copy."""
        memory = self._reserve(parts)
        first_byte = ctypes.c_char.from_buffer(memory)  # which keeps the memory alive
        arguments = ctypes.byref(first_byte), 0, len(memory)
        self._prefaulting = threading.Thread(target=ctypes.memset, args=arguments, daemon=True)
        self._prefaulting.start()

    def _reserve(self, parts: Mapping[str, StatePart]) -> mmap.mmap:
        if self._prefaulting is not None:
            self._prefaulting.join()
        tensors = [tensor for part in parts.values() for tensor in part.tensors.values()]
        size = sum(tensor.nbytes for tensor in tensors) + _ALIGNMENT * len(parts)
        if self._memory is None or len(self._memory) < size:
            # The old memory is freed first, so that two buffers never exist at once.
            self._memory = None
            self._memory = _allocate(size + _HEADROOM, pinned=any(t.is_cuda for t in tensors))
        return self._memory

    def stage(self, parts: Mapping[str, StatePart]) -> dict[str, Iterable[memoryview]]:
        """Copies the tensors, and returns the content of each part's safetensors file."""
        memory = self._reserve(parts)
        flat, end = torch.frombuffer(memory, dtype=torch.uint8), 0
        contents: dict[str, Iterable[memoryview]] = {}
        for stem, part in parts.items():
            header, tensors = safetensors_layout(part.tensors)
            start = end = end + -end % _ALIGNMENT
            for tensor in tensors:
                place = flat[end : end + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                place.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
                end += tensor.nbytes
            # The writer's thread gets plain bytes, because a daemon thread that is inside torch
            # when Python exits aborts the process.
            contents[stem] = [memoryview(header), memoryview(memory)[start:end]]
        for gpu in {
            t.device for part in parts.values() for t in part.tensors.values() if t.is_cuda
        }:
            torch.cuda.current_stream(gpu).synchronize()
        return contents


def _allocate(size: int, *, pinned: bool) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Core would take an OSError for one failed save and go on, while the other ranks wait for this
    # rank's part.
    except OSError as error:
        raise MemoryError(
            f"no room for a copy of the state ({size / 1e6:,.0f} MB). Set background: false."
        ) from error
    if sys.platform == "linux":
        with suppress(OSError):  # both are only advice
            memory.madvise(mmap.MADV_DONTFORK)  # or forked workers would keep a second copy alive
            memory.madvise(mmap.MADV_HUGEPAGE)
    if pinned:  # not by torch's allocator, which rounds up to a power of two
        address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(address, size, 0))
        weakref.finalize(memory, runtime.cudaHostUnregister, address).atexit = False
    return memory
