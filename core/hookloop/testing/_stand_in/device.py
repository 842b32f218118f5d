"""Registers the stand-in with torch, as the back end that torch keeps free for other makers."""

import functools
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.library import Library
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from hookloop.testing._stand_in.kernels import Kernels, is_pinned, pinned_copy
from hookloop.testing._stand_in.memory import NAME, is_on_device, new_storage
from hookloop.testing._stand_in.streams import Stream, Streams

Like = Literal["cuda", "mps"]

_KEY = "PrivateUse1"
_NOT_CALLERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_LOWERED = ("linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "conv3d")
_WIDENED = ("cross_entropy_loss", "nll_loss", "mse_loss", "layer_norm")
"""What autocast does on the stand-in. It is the core of what it does on CUDA."""


def stand_in_device(like: Like = "cuda") -> list[str]:
    """Gives this process the device `stand_in`, and returns the list of its waits, which grows.

    The device computes on the CPU, under an accelerator's rules: it has a random generator of its
    own, and refuses to mix its tensors with the CPU's. Like `"cuda"`, it has float64, pinned
    memory and streams. Like `"mps"`, it has none of them. Whenever a GPU would make the host wait,
    the list gets an entry such as `a read at /home/me/plugin.py:12`.

    torch cannot forget a device, and takes this one for the machine's accelerator. So call this
    once, in a process of its own, as `on_ranks` gives.
    """
    if like not in ("cuda", "mps"):
        raise ValueError(f"the stand-in can be like 'cuda' or 'mps', and not like {like!r}.")
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise RuntimeError(
            f"torch has room for one added device, and this process has '{taken}'. Call "
            "stand_in_device in a new process, as on_ranks gives."
        )
    module = _Module()
    _setup_privateuseone_for_python_backend(NAME, module)
    streams = Streams()
    kernels = Kernels(streams, module.note_wait, module.generator, float64=like == "cuda")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        module.libraries += _operations(kernels), _collectives(kernels), *_autocast()
        if like == "cuda":
            module.libraries.append(_pinning_and_streams(streams))
            vars(module).update(Stream=Stream, stream=streams.using, current_stream=streams.current)
    # A back end in Python has no other way to give these, and no thread for its backward passes.
    torch.UntypedStorage.__new__ = new_storage  # type: ignore[method-assign]
    torch.accelerator.synchronize = module.synchronize
    torch.autograd.set_multithreading_enabled(False)
    return module.waits


class _Module(_DummyBackendModule):
    """Owns the device's generator and the list of its waits. It is `torch.stand_in`."""

    def __init__(self) -> None:
        self.waits: list[str] = []
        self.generator = torch.Generator()
        self.libraries: list[Library] = []
        """Kernels stay registered for as long as their library lives."""

    def note_wait(self, kind: str) -> None:
        frames = traceback.walk_stack(sys._getframe())
        places = (f"{frame.f_code.co_filename}:{line}" for frame, line in frames)
        caller = next((place for place in places if not place.startswith(_NOT_CALLERS)), "torch")
        self.waits.append(f"{kind} at {caller}")

    def device(self, device: object) -> AbstractContextManager[None]:
        return nullcontext()

    def synchronize(self, device: object = None) -> None:
        self.note_wait("a synchronization")

    def manual_seed_all(self, seed: int) -> None:
        self.generator.manual_seed(seed)

    def get_rng_state(self, device: object = None) -> Tensor:
        return self.generator.get_state()

    def set_rng_state(self, state: Tensor, device: object = None) -> None:
        self.generator.set_state(state)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]


def _with_kernel(namespace: str, key: str) -> Iterator[Any]:
    """The operations of `namespace` that have a kernel for the dispatch key."""
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith(namespace) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
            packet, _, overload = name.partition("::")[2].partition(".")
            yield getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def _operations(kernels: Kernels) -> Library:
    aten, library = torch.ops.aten, Library("aten", "IMPL")
    # A convolution has no CPU kernel, as torch chooses its parts by device.
    convolutions = aten.convolution.default, aten.convolution_backward.default
    for operation in (*_with_kernel("aten", "CPU"), *convolutions):
        library.impl(operation, kernels.kernel_for(operation), _KEY)
    library.impl("copy_", kernels.copy_, _KEY)
    library.impl("_to_copy", kernels.to_copy, _KEY)
    library.impl("scalar_tensor", kernels.scalar_tensor, _KEY)
    # With this, `Module.to` keeps each parameter's identity, as it does on CUDA.
    library.impl("_has_compatible_shallow_copy_type", lambda *_: True, f"Autograd{_KEY}")
    library.impl("_thnn_fused_lstm_cell", _lstm_cell, f"Autograd{_KEY}")
    library.impl("_thnn_fused_gru_cell", _gru_cell, f"Autograd{_KEY}")
    return library


def _lstm_cell(inputs: Tensor, hidden: Tensor, cell: Tensor, *biases: Any) -> tuple[Tensor, ...]:
    """torch expects an accelerator to have this and `_gru_cell`. The last result is scratch."""
    gates = sum((bias for bias in biases if bias is not None), inputs + hidden)
    entering, kept, new, leaving = gates.chunk(4, 1)
    cell = kept.sigmoid() * cell + entering.sigmoid() * new.tanh()
    return leaving.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(inputs: Tensor, hidden: Tensor, state: Tensor, *biases: Any) -> tuple[Tensor, ...]:
    if biases and biases[0] is not None:
        inputs, hidden = inputs + biases[0], hidden + biases[1]
    reset, kept, _ = (inputs + hidden).sigmoid().chunk(3, 1)
    new = (inputs.chunk(3, 1)[2] + reset * hidden.chunk(3, 1)[2]).tanh()
    return new + kept * (state - new), new


def _collectives(kernels: Kernels) -> Library:
    """gloo carries the device's tensors, as the CPU tensors that they are."""
    library = Library("c10d", "IMPL")
    for operation in _with_kernel("c10d", _KEY):
        library.impl(operation, kernels.kernel_for(operation), _KEY, allow_override=True)
    return library


def _pinning_and_streams(streams: Streams) -> Library:
    library = Library("aten", "IMPL")
    library.impl("_pin_memory", pinned_copy, "CPU")
    library.impl("is_pinned", is_pinned, "CPU")
    library.impl("record_stream", streams.record, _KEY)
    return library


def _autocast() -> tuple[Library, Library]:
    others, library = Library("_", "IMPL"), Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, f"Autocast{_KEY}")
    for name in (*_LOWERED, *_WIDENED):
        library.impl(name, functools.partial(_call_with_casts, name), f"Autocast{_KEY}")
    return others, library


def _call_with_casts(name: str, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(NAME) if name in _LOWERED else torch.float32
    with torch.autocast(NAME, enabled=False):
        cast = [each.to(dtype) if _is_castable(each) else each for each in args]
        return getattr(torch.ops.aten, name)(*cast, **kwargs)


def _is_castable(value: Any) -> bool:
    return is_on_device(value) and value.is_floating_point() and value.dtype != torch.float64
