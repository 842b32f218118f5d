"""How the gradients of several ranks become one."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hookloop._distributed.replicas import sum_leftovers, within_groups
from hookloop._distributed.second_order import allowing_second_order
from hookloop._distributed.sparse import sum_sparse
from hookloop._distributed.tally import Tally, Total
from hookloop._distributed.topology import Topology
from hookloop._distributed.unwrapped import UnwrappedParameters
from hookloop._distributed.wrapping import CoreDDP
from hookloop._model.buffers import Buffers
from hookloop.kit import is_sharded


class Reduction:
    """Owns the sum over ranks of an update's gradients, loss and weight.

    This class serves a model whose every pass is a collective: FSDP, or a wrapper that core does
    not know. Every rank makes the same number of passes, so one that has no data runs padding.
    """

    lock_step = True

    def __init__(
        self, wrapped: nn.Module, model: nn.Module, topology: Topology, device: torch.device
    ) -> None:
        self.divisor = dist.get_world_size()
        """What the wrapper has divided the sum of the ranks' gradients by."""
        self.tally = Tally(topology, device)
        self._wrapped = wrapped
        self._buffers = Buffers(model)
        self._sharded_modules = [
            m for m in model.modules() if hasattr(m, "set_reshard_after_backward")
        ]
        self._buffer_source = 0
        self._parameters = _reduced_by(wrapped, model)
        self._unwrapped = UnwrappedParameters(set(self._parameters), topology)

    def begin(self, parameters: Sequence[Tensor]) -> None:
        """An update of `parameters` begins."""
        self._unwrapped.share_values(parameters)

    def syncing(self, *, last: bool) -> AbstractContextManager[object]:
        """Encloses a batch's forward and backward pass."""
        if self._sharded_modules:
            return allowing_second_order(self._sharded_modules)
        no_sync = getattr(self._wrapped, "no_sync", nullcontext)
        return nullcontext() if last else no_sync()

    def backward_nothing(self, loss: Tensor | float) -> None:
        """For a batch of weight zero: gives each parameter zeros, whatever NaNs the graph has."""
        if not self.lock_step:
            return
        if not (isinstance(loss, Tensor) and loss.requires_grad):
            raise ValueError(
                "a batch of weight zero must still go through the model, as the other ranks wait "
                "for it in each pass. Return its loss, NaN or not, in Mean(loss, 0)."
            )
        hooks = [leaf.register_hook(torch.zeros_like) for leaf in leaves_of(loss)]
        try:
            torch.autograd.backward(loss)
        finally:  # A pass that runs out of memory may be tried again.
            for hook in hooks:
                hook.remove()

    def note_backward(self, loss: Tensor, weight: Tensor | float) -> None:
        """Core is about to send `loss` backward, times its weight."""
        self.tally.add(loss, weight)

    def forget_batches(self) -> None:
        """The update begins again, before anything has been summed over the ranks."""
        self.tally.clear()

    def finish(self, parameters: Sequence[Tensor], norm: Callable[[bool], Tensor]) -> Tensor:
        """The gradients' norm, followed by the tally of all ranks."""
        self._unwrapped.reduce(parameters, self.divisor)
        packed = torch.cat([self._own_squares(norm), self.tally.pack()])
        dist.all_reduce(packed)
        return torch.cat([packed[:1].sqrt(), packed[1:]])

    def measure(self, norm: Callable[[bool], Tensor]) -> float:
        squares = self._own_squares(norm)
        dist.all_reduce(squares)
        return float(squares.sqrt())

    def _own_squares(self, norm: Callable[[bool], Tensor]) -> Tensor:
        """`norm(True)` covers this rank's shards, `norm(False)` what every rank has whole."""
        return (norm(True).square() + norm(False).square() / dist.get_world_size()).reshape(1)

    def settle(self, values: Sequence[float]) -> Total:
        """Takes the tally that `finish` returned, once it has been read."""
        total = self.tally.unpack(values)
        self.tally.clear()
        self._buffer_source = total.first_with_weight
        return total

    def share_buffers(self) -> None:
        """Ends the step with one set of running statistics: those of the first rank with data."""
        if buffers := [b for b in self._buffers.current() if b is not None and not is_sharded(b)]:
            group = dist.distributed_c10d._get_default_group()
            dist._broadcast_coalesced(group, buffers, 1 << 28, self._buffer_source)


class HybridSharded(Reduction):
    """Owns the same sums under core's own HSDP, whose groups meet at an update's last batch."""

    @contextmanager
    def syncing(self, *, last: bool) -> Iterator[None]:
        reach = nullcontext() if last else within_groups(self._sharded_modules)
        with reach, super().syncing(last=last):
            yield

    def finish(self, parameters: Sequence[Tensor], norm: Callable[[bool], Tensor]) -> Tensor:
        sum_leftovers(self._sharded_modules)
        return super().finish(parameters, norm)


class DataParallel(Reduction):
    """Owns the same sums under core's own DDP, where they take one reduction for each update.

    Ranks may differ in their number of batches and in the parameters that they use. DDP waits for
    every parameter, so this class reports those that the last backward pass did not reach.
    """

    def __init__(
        self, wrapped: Any, model: nn.Module, topology: Topology, device: torch.device
    ) -> None:
        super().__init__(wrapped, model, topology, device)
        self.divisor = 1
        self.lock_step = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
        self._ddp = wrapped
        tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self._sparse = {table.weight for table in tables if table.sparse}
        self._last_loss: Tensor | None = None
        self._reduced = False
        self._tail = torch.empty(0)
        """The tally, with a flag for each parameter in use. It is summed with the last bucket."""
        self._tail_rode = False
        # DDP keeps the hook where the garbage collector cannot see it, so the reference is weak.
        wrapped.register_comm_hook(weakref.proxy(self), DataParallel._reduce_bucket)
        # DDP regroups its buckets after the first reduction, which with three ranks or more
        # changes the rounding. An empty reduction here keeps a resumed step from differing.
        self._complete()
        model.zero_grad()

    @contextmanager
    def syncing(self, *, last: bool) -> Iterator[None]:
        with super().syncing(last=last):
            yield
        if not last:
            self._last_loss = None

    def note_backward(self, loss: Tensor, weight: Tensor | float) -> None:
        super().note_backward(loss, weight)
        self._last_loss = loss

    def forget_batches(self) -> None:
        super().forget_batches()
        self._last_loss = None

    def _reduce_bucket(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        buffer = sent = summed = bucket.buffer()
        if is_last := bucket.is_last():
            used = [parameter.grad is not None for parameter in self._parameters]
            self._reduced, self._tail = True, self.tally.pack(used)
            self._tail_rode = (
                buffer.dtype in (torch.float32, torch.float64) and not buffer.is_sparse
            )
            if self._tail_rode:
                sent = torch.cat([buffer, self._tail])
                summed, self._tail = sent.split_with_sizes([buffer.numel(), self._tail.numel()])
        if buffer.is_sparse:
            return sum_sparse(buffer)
        work = dist.all_reduce(sent, async_op=True)
        if is_last and sent.is_cpu:
            # Nothing is left to overlap, and a callback would have gloo's thread wait for the GIL.
            work.wait()
            future: torch.futures.Future[Tensor] = torch.futures.Future()
            future.set_result(summed)
            return future

        def gradients(done: Any) -> Tensor:
            done.value()  # This raises the collective's error.
            return summed

        later: torch.futures.Future[Tensor] = work.get_future().then(gradients)
        return later

    def _complete(self) -> None:
        if not self._reduced and self._last_loss is not None:
            reached = leaves_of(self._last_loss)
            self._hand_over(
                [parameter for parameter in self._parameters if parameter not in reached]
            )
        if not self._reduced:  # this rank has had no backward pass that DDP was ready for
            self._ddp._pre_forward()
            self._ddp._post_forward(None)
            self._hand_over(self._parameters)
        self._reduced, self._last_loss = False, None

    def finish(self, parameters: Sequence[Tensor], norm: Callable[[bool], Tensor]) -> Tensor:
        self._complete()
        self._unwrapped.reduce(parameters, self.divisor)
        if not self._tail_rode:
            dist.all_reduce(self._tail)
        return torch.cat([norm(False).reshape(1), self._tail])

    def measure(self, norm: Callable[[bool], Tensor]) -> float:
        return float(norm(False))

    def settle(self, values: Sequence[float]) -> Total:
        total = super().settle(values)
        for parameter, used in zip(self._parameters, total.flags, strict=True):
            if not used:  # as on one rank, where it then has no decay and no momentum
                parameter.grad = None
        return total

    def _hand_over(self, parameters: Sequence[Tensor]) -> None:
        """Tells DDP that these parameters are ready, last first as in a backward pass."""
        for parameter in reversed(parameters):
            trainable = parameter.requires_grad
            parameter.requires_grad_()
            if parameter in self._sparse:  # DDP takes an empty sparse gradient, but no absent one
                rows = torch.empty(0, dtype=torch.long, device=parameter.device)
                nothing = nn.functional.embedding(rows, parameter, sparse=True).sum()
            else:
                nothing = _NoGradient.apply(parameter)  # type: ignore[no-untyped-call]
            with _without_hooks(parameter):
                torch.autograd.backward(nothing)
            parameter.requires_grad_(trainable)


def reduction_for(
    wrapped: nn.Module,
    model: nn.Module,
    topology: Topology,
    device: torch.device,
    *,
    sees_each_batch: bool,
) -> Reduction | None:
    """`sees_each_batch` says that a plugin may use the gradients before the update's last batch."""
    if topology.size == 1:
        return None
    if topology.has_replicas and not sees_each_batch:
        return HybridSharded(wrapped, model, topology, device)
    kind = DataParallel if isinstance(wrapped, CoreDDP) else Reduction
    return kind(wrapped, model, topology, device)


def _reduced_by(wrapped: nn.Module, model: nn.Module) -> list[Tensor]:
    """The parameters whose gradients the wrapper sums. DDP never learns of one that is unfrozen."""
    if sharded := list(filter(is_sharded, model.parameters())):
        return [*sharded]
    ignored = wrapped.parameters_to_ignore if isinstance(wrapped, DistributedDataParallel) else ()
    return [
        parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and name not in ignored
    ]


@contextmanager
def _without_hooks(parameter: Tensor) -> Iterator[None]:
    """The user's hooks on a parameter expect a gradient, and a report to DDP has none."""
    tables = filter(None, (parameter._backward_hooks, parameter._post_accumulate_grad_hooks))
    kept = [(table, dict(table)) for table in tables]
    for table, _ in kept:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in kept:
            table.update(hooks)


class _NoGradient(torch.autograd.Function):
    """Reaches a parameter in a backward pass, and gives it no gradient."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> Tensor:
        return torch.zeros((), device=parameter.device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        return None


def leaves_of(loss: Tensor) -> set[Tensor]:
    """The tensors that a backward pass from `loss` gives a gradient."""
    nodes: list[Any] = [loss.grad_fn]
    seen, leaves = {None, loss.grad_fn}, set()
    while nodes and (node := nodes.pop()) is not None:
        if hasattr(node, "variable"):
            leaves.add(node.variable)
        following = {after for after, _ in node.next_functions} - seen
        seen |= following
        nodes += following
    return leaves
