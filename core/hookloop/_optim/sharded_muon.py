"""Muon for a sharded model. Import it only where torch has Muon, which is from 2.9 on."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


class Muon(torch.optim.Muon):
    """Owns sharded momenta, and steps one gathered matrix at a time.

    On shards, torch's Muon adds up partial products in bf16, so its result depends on the ranks,
    and it fails on a matrix with one row. The class has torch's name because a checkpoint stores
    that, and may be resumed with another strategy.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._step_whole(parameter, group)

    def _step_whole(self, parameter: Any, group: dict[str, Any]) -> None:
        whole = _gathered(parameter)
        whole.grad = _gathered(parameter.grad)
        plain = torch.optim.Muon([group | {"params": [whole]}])
        plain.state[whole] = {key: _gathered(each) for key, each in self.state[parameter].items()}
        plain.step()
        parameter.copy_(_sharded_like(parameter, whole))
        state = plain.state[whole].items()
        self.state[parameter] = {key: _sharded_like(parameter, each) for key, each in state}


def _gathered(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def _sharded_like(parameter: Tensor, whole: Tensor) -> Tensor:
    if not isinstance(parameter, DTensor):
        return whole
    mesh, placements = parameter.device_mesh, parameter.placements
    # The copy keeps a shard from holding on to the whole matrix.
    return distribute_tensor(whole, mesh, placements, src_data_rank=None).clone()
