"""Moves batches from the host to the device, with no wait where the back end allows that."""

from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookloop._data.nested import map_tensors, to_device
from hookloop.kit import widest_float
from hookloop.kit._devices import can_pin

_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class _Sent(NamedTuple):
    """A batch that has been sent ahead."""

    original: Any
    data: Any
    copies: list[Tensor]


class Transfer:
    """Owns the way to one device, and the batch that is on it ahead of its turn."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pins = can_pin(device)
        self._may_go_on = device.type not in ("cpu", "mps")
        """Whether a copy need not block. MPS might read the source after it has been freed."""
        # Python's floats are collated to float64, so a device that lacks it gets float32.
        self._narrower = _NARROWER if widest_float(device) == torch.float32 else {}
        self._backend: Any = torch.get_device_module(device)
        self._stream: Any = None
        """The stream on which a copy runs beside the step's work. It is made on first use."""
        self._sent: _Sent | None = None

    def move(self, batch: Any) -> Any:
        """A copy of `batch`, in containers of the same types, with its tensors on the device."""
        sent, self._sent = self._sent, None
        if sent is not None and sent.original is batch:
            batch = self._receive(sent)
        return to_device(batch, self._device, self._move_tensor)

    def send_ahead(self, batch: Any) -> None:
        """Starts the copy for which `move` will be asked next.

        An object with a `to` method of its own is left to its turn.
        """
        if batch is None or (self._sent is not None and self._sent.original is batch):
            return
        copies: list[Tensor] = []

        def send(tensor: Tensor) -> Tensor:
            if not _is_ordinary(tensor):
                return tensor
            copies.append(self._move_tensor(tensor))
            return copies[-1]

        if self._stream is None and self._pins and hasattr(self._backend, "stream"):
            self._stream = self._backend.Stream(self._device)
        on_stream = nullcontext() if self._stream is None else self._backend.stream(self._stream)
        with on_stream, suppress(Exception):  # `move` will try again, and fail in the right step.
            self._sent = _Sent(batch, map_tensors(send, batch), copies)

    def is_device_busy(self) -> bool:
        """Whether work is still queued on the device. False where the back end cannot tell."""
        return self._stream is not None and not self._backend.current_stream(self._device).query()

    def forget(self) -> None:
        self._sent = None

    def _receive(self, sent: _Sent) -> Any:
        if self._stream is not None:
            current = self._backend.current_stream(self._device)
            current.wait_stream(self._stream)  # The device waits here, and the host goes on.
            for copy in sent.copies:  # Or the next copy could get this memory while it is in use.
                copy.record_stream(current)
        return sent.data

    def _move_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.dtype in self._narrower:
            tensor = tensor.to(self._narrower[tensor.dtype])
        if self._pins and _is_ordinary(tensor) and not tensor.is_pinned():
            # A pinned copy has the same strides, and torch cannot fill one that is expanded.
            tensor = (tensor if tensor.is_contiguous() else tensor.clone()).pin_memory()
        return tensor.to(self._device, non_blocking=self._may_go_on)


def _is_ordinary(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return tensor.is_cpu and is_dense and not tensor.requires_grad
