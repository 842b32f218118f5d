"""Keeps the ranks together on trained parameters that the model's wrapper does not know."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hookloop._distributed.topology import Topology
from hookloop.kit import is_sharded

_NONE, _SPARSE, _DENSE = range(3)


class UnwrappedParameters:
    """Owns the sum over ranks of those parameters' gradients.

    They are outside the model, as a loss's own are, or were frozen when DDP was set up. One that
    the user has sharded is left to its own wrapper.
    """

    def __init__(self, wrapped: set[Tensor], topology: Topology) -> None:
        self._wrapped = wrapped
        self._topology = topology
        self._shared: set[Tensor] = set()

    def _among(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        unknown = (p for p in parameters if p not in self._wrapped)
        return [p for p in unknown if p.requires_grad and not is_sharded(p)]

    @torch.no_grad()
    def share_values(self, parameters: Sequence[Tensor]) -> None:
        """Gives every rank the values of rank 0, when a parameter is first trained."""
        for parameter in self._among(parameters):
            if parameter not in self._shared:
                self._shared.add(parameter)
                parameter.copy_(self._topology.broadcast(parameter.to("cpu", copy=True)))

    @torch.no_grad()
    def reduce(self, parameters: Sequence[Tensor], divisor: int) -> None:
        """A parameter that has a gradient on no rank keeps having none, as on one rank."""
        if not (own := self._among(parameters)):
            return
        kinds = [_NONE if p.grad is None else _SPARSE if p.grad.is_sparse else _DENSE for p in own]
        buckets: dict[object, list[Tensor]] = {}
        for parameter, kind in zip(own, self._topology.maximum(kinds), strict=True):
            if kind == _DENSE:
                buckets.setdefault((parameter.device, parameter.dtype), []).append(parameter)
            elif kind == _SPARSE:
                parameter.grad = self._sum_of_sparse(parameter) / divisor
        for bucket in buckets.values():
            mine = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in bucket]
            total = self._topology.all_reduce(torch.cat([g.flatten() for g in mine]), "sum")
            pieces = total.div_(divisor).split([p.numel() for p in bucket])
            for parameter, piece in zip(bucket, pieces, strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(piece.view(parameter.shape))

    def _sum_of_sparse(self, parameter: Tensor) -> Tensor:
        mine = None if parameter.grad is None else parameter.grad.coalesce().cpu()
        first, *others = (each for each in self._topology.gather(mine) if each is not None)
        total: Tensor = sum(others, first).to(parameter.device)
        return total
