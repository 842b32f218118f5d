"""Follows non-finite values through a forward and a backward pass, operation by operation.

Each non-finite tensor carries its origin, which it inherits from an input or gets from the
operation that made it. So one that never reaches the loss or a gradient takes no blame.
"""

import inspect
import itertools
import math
import traceback
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, Literal
from weakref import WeakKeyDictionary

import attrs
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from hookloop_debug._nested import fields

Phase = Literal["batch", "weights", "forward", "backward"]

# What these return is uninitialised, and may be anything.
_EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize"}
# A -inf from one of these is a mask, and was put there on purpose.
_FILLS = {"fill", "full", "full_like", "new_full", "masked_fill", "index_put", "index_fill"}
_FILLS |= {"scalar_tensor", "where", "lift_fresh", "scatter"}


@attrs.frozen
class Place:
    """Where in a step something happened: the phase, the module and the line of the user's code."""

    phase: Phase
    module: str | None
    """Its name in the model, which is "" for the model itself. None outside the model."""
    what: str
    """An operation, or the name of a field, a parameter or a buffer."""
    line: str | None = None


@attrs.frozen
class Origin:
    """Where a non-finite value first arose, and what the tensor that held it was like."""

    place: Place
    order: float
    value: float
    """The first one that is not finite."""
    position: list[int]
    count: int
    shape: list[int]
    is_mask: bool
    mask: "Origin | None" = None
    """The mask that this was made from, as by a softmax over a row that is all -inf."""


def _values(leaf: object) -> Tensor | None:
    """The tensor to look at, if `leaf` can hold a non-finite value."""
    if type(leaf) not in (Tensor, nn.Parameter):
        return None
    assert isinstance(leaf, Tensor)
    values = leaf._values() if leaf.is_sparse else leaf
    plain = values.layout == torch.strided and not (values.is_nested or values.is_meta)
    inexact = values.is_complex() or (values.is_floating_point() and values.element_size() > 1)
    return values.detach() if plain and inexact else None


def is_nonfinite(leaf: object) -> bool:
    return (values := _values(leaf)) is not None and not values.isfinite().all()


def _tensors(value: object) -> list[Tensor]:
    return [values for _, leaf in fields(value) if (values := _values(leaf)) is not None]


class NonFiniteTracer(TorchDispatchMode):
    """Watches every operation, and owns the origin of each tensor that is not finite."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model = model
        self._origins: WeakKeyDictionary[object, Origin] = WeakKeyDictionary()
        """Each non-finite tensor's origin, by its storage, so that views share an origin."""
        self._order = itertools.count()
        self._stack: list[str] = []
        self._timeline: list[tuple[int, str | None]] = [(-1, None)]
        """Pairs of an autograd sequence number and the module that made the nodes from there on."""
        self._lines: dict[int, str | None] = {}
        self._raised: tuple[Exception, Place] | None = None
        self._latest_node = Place("backward", None, "")

    @contextmanager
    def tracing(self, batch: object) -> Iterator[None]:
        for name, leaf in fields(batch):
            self._note_given(leaf, Place("batch", None, name), may_mask="mask" in name.lower())
        for name, tensor in (*self._model.named_parameters(), *self._model.named_buffers()):
            self._note_given(tensor, Place("weights", name.rpartition(".")[0], name), may_mask=True)
        with ExitStack() as stack:
            for name, module in self._model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    enter, leave = partial(self._enter, name), partial(self._leave, name)
                    stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                    stack.enter_context(module.register_forward_hook(leave))
            with self:
                yield

    def origin_of(self, tensors: object) -> Origin | None:
        """Of the non-finite ones among `tensors`, the origin that came first."""
        origins = (self._origins.get(t.untyped_storage()) for t in _nonfinite(tensors))
        return min(filter(None, origins), key=lambda origin: origin.order, default=None)

    def place_of(self, error: Exception, phase: Phase) -> Place:
        if self._raised and self._raised[0] is error:
            return self._raised[1]
        return Place(phase, self._module(), "") if phase == "forward" else self._latest_node

    def follow_backward(self, loss: Tensor) -> None:
        """Notes each backward node as it is entered.

        A node may raise before its first operation, as when a tensor that it saved was overwritten.
        """
        seen, waiting = set(), [loss.grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                node.register_prehook(self._enter_node)
                waiting += [following for following, _ in node.next_functions]

    def _enter_node(self, _gradients: object) -> None:
        self._latest_node = self._place("")

    def _note_given(self, leaf: object, place: Place, *, may_mask: bool) -> None:
        for tensor in _nonfinite(leaf):
            origin = self._new_origin(tensor, place, may_mask=may_mask)
            # Weights are blamed last, because a batch norm takes in running means that it does not
            # use in training.
            if place.phase == "weights":
                origin = attrs.evolve(origin, order=origin.order + 1e15)
            self._origins[tensor.untyped_storage()] = origin

    def _enter(self, name: str, *_: object) -> None:
        self._stack.append(name)
        self._mark()

    def _leave(self, name: str, _module: object, _inputs: object, output: object) -> None:
        for tensor in _tensors(output):  # NumPy or a kernel of the user's may have written it
            if tensor.untyped_storage() not in self._origins and is_nonfinite(tensor):
                place = Place("forward", name, "code outside PyTorch")
                self._origins[tensor.untyped_storage()] = self._new_origin(tensor, place)
        while self._stack and self._stack.pop() != name:
            # A module whose exception the user's code caught is still on the stack.
            pass
        self._mark()

    def _mark(self) -> None:
        if torch._C._current_autograd_node() is None:  # else activations are being recomputed
            self._timeline.append((_next_node(), self._module()))

    def _module(self) -> str | None:
        return self._stack[-1] if self._stack else None

    def _place(self, operation: str) -> Place:
        node: Any = torch._C._current_autograd_node()
        if node is None:
            return Place("forward", self._module(), operation, _users_line())
        number = node._sequence_nr()
        entry = bisect_right(self._timeline, number, key=lambda pair: pair[0]) - 1
        return Place("backward", self._timeline[entry][1], node.name(), self._lines.get(number))

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = func.overloadpacket.__name__.rstrip("_")
        if name in _EMPTY or (func.is_view and name != "lift_fresh"):
            return func(*args, **kwargs or {})
        if torch._C._current_autograd_node() is None:  # this operation's node has just been made
            self._lines.setdefault(_next_node() - 1, _users_line())
        # The inputs are inspected before the call, which may overwrite them.
        inputs = [
            (origin, bool(tensor.isnan().any()))
            for tensor in _tensors([args, kwargs])
            if (origin := self._origins.get(tensor.untyped_storage())) and is_nonfinite(tensor)
        ]
        try:
            result = func(*args, **kwargs or {})
        except Exception as error:
            self._raised = error, self._place(name)
            raise
        for tensor in _nonfinite(result):
            self._origins[tensor.untyped_storage()] = self._explain(tensor, name, inputs)
        return result

    def _explain(self, output: Tensor, name: str, inputs: list[tuple[Origin, bool]]) -> Origin:
        if faults := [(origin, has_nan) for origin, has_nan in inputs if not origin.is_mask]:
            return min(faults, key=lambda fault: (not fault[1], fault[0].order))[0]
        if inputs and _only_minus_infinity(output):
            return inputs[0][0]
        origin = self._new_origin(output, self._place(name), may_mask=name in _FILLS)
        return attrs.evolve(origin, mask=inputs[0][0] if inputs else None)

    def _new_origin(self, tensor: Tensor, place: Place, *, may_mask: bool = False) -> Origin:
        bad = ~tensor.isfinite()
        first = bad.flatten().byte().argmax()
        position = [int(i) for i in torch.unravel_index(first, bad.shape)] if bad.ndim else []
        value = tensor[tuple(position)]
        return Origin(
            place,
            order=next(self._order),
            value=float(value.abs() if value.is_complex() else value),
            position=position,
            count=int(bad.sum()),
            shape=list(tensor.shape),
            is_mask=may_mask and _only_minus_infinity(tensor),
        )


def _next_node() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def _nonfinite(value: object) -> list[Tensor]:
    return [tensor for tensor in _tensors(value) if is_nonfinite(tensor)]


def _only_minus_infinity(tensor: Tensor) -> bool:
    return bool((tensor.isfinite() | (tensor == -math.inf)).all())


def users_lines(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    """Those of `frames` that are in the task's or the model's own code."""
    return [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in frames
        if package_of(frame) not in ("torch", "hookloop", "hookloop_debug", "pluggy")
    ]


def _users_line() -> str | None:
    """The innermost line of the user's own code in the hook that is running."""
    stack = traceback.walk_stack(inspect.currentframe())
    inside = itertools.takewhile(lambda entry: package_of(entry[0]) != "pluggy", stack)
    return next(iter(users_lines(inside)), None)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
