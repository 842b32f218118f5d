"""The stand-in's operations: the CPU's kernels, under the rules of an accelerator."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hookloop.testing._stand_in.memory import (
    NAME,
    device_view,
    follow,
    host_view,
    is_on_device,
    notes_on,
    with_cpu_kernel,
)
from hookloop.testing._stand_in.streams import Streams

_WIDE = (torch.float64, torch.complex128)
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = ("aten::index", "aten::_index_put_impl_")
_TAKE_HOST_LENGTHS = ("aten::_ctc_loss", "aten::_ctc_loss_backward")


class Kernels:
    """Owns the rules: what an operation may be given, and when the host must wait for it."""

    def __init__(
        self,
        streams: Streams,
        note_wait: Callable[[str], None],
        generator: torch.Generator,
        *,
        float64: bool,
    ) -> None:
        self._generator = generator
        self._streams = streams
        self._note_wait = note_wait
        self._has_float64 = float64

    def kernel_for(self, operation: Any) -> Callable[..., Any]:
        if operation.is_view or operation._schema.name in ("aten::set_", "aten::is_set_to"):
            return functools.partial(with_cpu_kernel, operation)
        return functools.partial(self._compute, operation)

    def _compute(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        name = operation._schema.name
        if name in _INDEXING:
            self._check_indices(operation, *args[:3])
        elif name not in _TAKE_HOST_LENGTHS and operation.namespace == "aten":
            self._refuse_mixed(operation, args, kwargs)
        is_sized = name in _INDEXING or kwargs.get("output_size") is not None
        if not is_sized and not _READS.isdisjoint(operation.tags):
            self._note_wait("a read")
        draws = torch.Tag.nondeterministic_seeded in operation.tags
        with self._own_generator() if draws else nullcontext():
            return self._on_host(operation, args, kwargs)

    def _on_host(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        viewed: dict[int, tuple[Tensor, Tensor]] = {}

        def to_host(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [to_host(each) for each in value]
            if not is_on_device(value):
                return torch.device("cpu") if isinstance(value, torch.device) else value
            self._streams.check_use(value)
            view = host_view(value)
            viewed[id(view)] = value, view
            return view

        def to_device(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(to_device(each) for each in value)
            if not isinstance(value, Tensor):
                return value
            return viewed[id(value)][0] if id(value) in viewed else self._adopt(value)

        result = operation(*to_host(args), **{key: to_host(kwargs[key]) for key in kwargs})
        for tensor, view in viewed.values() if operation._schema.is_mutable else ():
            follow(tensor, view)
        return to_device(result)

    def _adopt(self, host: Tensor) -> Tensor:
        if host.dtype in _WIDE and not self._has_float64:
            raise TypeError(f"the {NAME} device has no float64, as MPS has none. Use float32.")
        tensor = device_view(host)
        self._streams.note_made(tensor)
        return tensor

    def _refuse_mixed(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """As on CUDA, a CPU tensor with no dimensions may stand for a number."""
        written = [kwargs.get("out"), args[0] if args and operation._schema.is_mutable else None]
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                if value.is_cpu and (value.ndim or any(value is each for each in written)):
                    raise _mixed(operation)
            elif isinstance(value, list) and any(getattr(each, "is_cpu", False) for each in value):
                raise _mixed(operation)

    def _check_indices(
        self, operation: Any, tensor: Tensor, indices: list[Tensor | None], values: Any = None
    ) -> None:
        if tensor.is_cpu or (values is not None and values.is_cpu and values.ndim):
            raise _mixed(operation)
        for index in indices:
            if index is not None and index.is_cpu:
                self._note_wait("a blocking copy")
            elif index is not None and index.dtype == torch.bool:
                self._note_wait("a read")

    @contextmanager
    def _own_generator(self) -> Iterator[None]:
        """The CPU's kernels draw from its global generator, which lends them its place."""
        of_host = torch.get_rng_state()
        torch.set_rng_state(self._generator.get_state())
        try:
            yield
        finally:
            self._generator.set_state(torch.get_rng_state())
            torch.set_rng_state(of_host)

    def copy_(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        if is_lazy(target):  # It has no values, and refuses to show its shape.
            return target
        if target.is_cpu != source.is_cpu:
            self._note_transfer(source, non_blocking=non_blocking)
        elif target.ndim == 0 and "is_number" in notes_on(source):
            self._note_wait("a blocking copy")  # which `tensor[i] = number` is on CUDA
        self._on_host(torch.ops.aten.copy_.default, (target, source), {})
        return target

    def to_copy(self, source: Tensor, *, non_blocking: bool = False, **options: Any) -> Tensor:
        goes_to_host = (options.pop("device", None) or source.device).type == "cpu"
        if goes_to_host != source.is_cpu:
            self._note_transfer(source, non_blocking=non_blocking)
        if not source.is_cpu:
            self._streams.check_use(source)
            source = host_view(source)
        copy: Tensor = torch.ops.aten._to_copy(source, **options)
        return copy if goes_to_host else self._adopt(copy)

    def _note_transfer(self, source: Tensor, *, non_blocking: bool) -> None:
        """Only pinned memory is certain to be sent without a wait."""
        if not source.is_cpu and not non_blocking:
            self._note_wait("a read")
        elif source.is_cpu and not (non_blocking and is_pinned(source)):
            self._note_wait("a blocking copy")

    def scalar_tensor(self, number: Any, **options: Any) -> Tensor:
        tensor: Tensor = self._on_host(torch.ops.aten.scalar_tensor.default, (number,), options)
        notes_on(tensor)["is_number"] = True
        return tensor


def _mixed(operation: Any) -> RuntimeError:
    return RuntimeError(
        f"{operation}: Expected all tensors to be on the same device, but found at least two "
        f"devices, {NAME}:0 and cpu!"
    )


def pinned_copy(tensor: Tensor, device: object = None) -> Tensor:
    copy = tensor.clone()
    notes_on(copy)["is_pinned"] = True
    return copy


def is_pinned(tensor: Tensor, device: object = None) -> bool:
    return "is_pinned" in notes_on(tensor)
