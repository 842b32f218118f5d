"""The collectives of a module under hookloop.

`run`'s own refuse to work inside a batch, because ranks may have unequal numbers of those. Here
they never have, so these call torch.distributed.
"""

import socket
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Ranks:
    """Owns this process's place among the ranks and the nodes."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        hosts = self.gather(socket.gethostname())
        nodes, own = list(dict.fromkeys(hosts)), hosts[rank]
        self.node, self.nodes = nodes.index(own), len(nodes)
        self.local_rank, self.local_size = hosts[:rank].count(own), hosts.count(own)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        holder = [value]
        if self.size > 1:
            dist.broadcast_object_list(holder, source)
        return holder[0]

    def reduce(self, tensor: Tensor, operation: str) -> Tensor:
        """`operation` is "mean", or one of torch's by name."""
        if self.size == 1:
            return tensor
        result = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(result, getattr(dist.ReduceOp, operation.replace("mean", "sum").upper()))
        return result / self.size if operation == "mean" else result

    def gather_tensors(self, tensor: Tensor, *, counts: bool, with_grad: bool) -> list[Tensor]:
        """The tensors of the ranks whose own `counts`. They may differ in their first dimension."""
        rows = self.gather((len(tensor) if tensor.ndim else None, counts))
        most = max(each or 0 for each, _ in rows)
        if tensor.ndim and len(tensor) < most:
            tensor = torch.cat([tensor, tensor.new_zeros(most - len(tensor), *tensor.shape[1:])])
        stacked = _Stack.apply(tensor if with_grad else tensor.detach())  # type: ignore[no-untyped-call]
        pairs = zip(stacked, rows, strict=True)
        return [part if n is None else part[:n] for part, (n, is_real) in pairs if is_real]


class _Stack(torch.autograd.Function):
    """Every rank's tensor, with a gradient that goes back to its owner."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        parts = [tensor.new_empty(tensor.shape) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, tensor.contiguous())
        return torch.stack(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total[dist.get_rank()]
