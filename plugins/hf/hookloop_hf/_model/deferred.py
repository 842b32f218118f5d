"""Reads a model's weights into FSDP's shards, so that no rank ever holds them all.

`from_pretrained` alone knows how a checkpoint's tensors become a model's: it renames, fuses and
casts them. So it runs twice, one tensor at a time. The first pass gives the model, with zeros that
take no memory for its matrices. The second, once that model is sharded, copies each matrix's share.
"""

import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from hookloop.kit import is_sharded
from hookloop_hf._model.quiet import quiet_loading


class _Slot(NamedTuple):
    """Where a parameter is. Sharding replaces the parameter, and keeps its module."""

    module: nn.Module
    name: str

    @property
    def weight(self) -> Tensor:
        return self.module.get_parameter(self.name)


class DeferredWeights:
    """Owns a model whose matrices are zeros until `fill` has read them."""

    def __init__(self, load: Callable[[], nn.Module], vocab_size: int) -> None:
        """`load` calls `from_pretrained`. Embeddings are read at once, as it compares tied ones."""
        self._load = load
        self._vocab_size = vocab_size
        self._slots: list[_Slot | None] = []
        """In the order in which transformers reads them. None stands for one that is filled."""
        with self._diverted(lambda slot, _: self._slots.append(slot)):
            self.model = load()

    def later(self) -> Iterator[Tensor]:
        """The model's present parameters, to be gone through after `fill`, one whole at a time."""
        slots = {slot.weight: slot for slot in self._slots if slot}
        found = [slots.get(each) or each.detach().clone() for each in self.model.parameters()]
        return (_whole(each.weight) if isinstance(each, _Slot) else each for each in found)

    def fill(self, only: Callable[[nn.Module], bool] = lambda module: True) -> None:
        """Reads the matrices of the modules that `only` accepts, sharded or not."""
        places = iter(range(len(self._slots)))

        def copy(_slot: _Slot, loaded: Tensor) -> None:
            slot = self._slots[place := next(places)]
            if slot and only(slot.module):
                slot.weight.detach().copy_(_share_of(loaded, slot.weight))
                self._slots[place] = None

        if any(slot and only(slot.module) for slot in self._slots):
            with quiet_loading(), self._diverted(copy):
                self._load()

    @contextmanager
    def _diverted(self, take: Callable[[_Slot, Tensor], None]) -> Iterator[None]:
        """Hands each matrix to `take` as it is read, and gives the model zeros in its place."""
        from transformers import modeling_utils

        def divert(module: nn.Module, name: str, loaded: Any) -> nn.Parameter | None:
            # transformers marks what it has read, and ties weights by registering one again.
            is_read = getattr(loaded, "_is_hf_initialized", False) and loaded not in given
            is_matrix = type(loaded) is nn.Parameter and loaded.ndim > 1  # and is not quantised
            if not (is_read and is_matrix) or len(loaded) == self._vocab_size:
                return None
            take(_Slot(module, name), loaded.detach())
            zeros: Any = nn.Parameter(_untouched_zeros(loaded), loaded.requires_grad)
            zeros._is_hf_initialized = True
            given.add(zeros)
            _return_freed_memory()
            return zeros  # type: ignore[no-any-return]

        given: set[Tensor] = set()
        safe_open: Any = modeling_utils.safe_open  # type: ignore[attr-defined]

        def unmapped(*args: Any, **options: Any) -> Any:
            """A mapped file's pages would count as this rank's memory until all had been read."""
            return safe_open(*args, **options | {"backend": "pread"})

        with (
            register_module_parameter_registration_hook(divert),  # type: ignore[arg-type]
            mock.patch.object(modeling_utils, "safe_open", unmapped),
            mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # It would read ahead.
        ):
            yield
        given.clear()


def _untouched_zeros(like: Tensor) -> Tensor:
    """Fresh pages take no memory until they are written, unlike those that malloc uses again."""
    pages = mmap.mmap(-1, max(like.nbytes, 8), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype)[: like.numel()].view(like.shape)


def _return_freed_memory() -> None:
    """glibc keeps freed matrices of under 32 MB as gaps in its heap, which add up to the model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _share_of(whole: Tensor, target: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    if not is_sharded(target):
        return whole
    return distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)


def _whole(weight: Any) -> Tensor:
    whole: Tensor = weight.detach().full_tensor() if is_sharded(weight) else weight
    return whole
