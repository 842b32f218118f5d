"""Has FSDP gather weights in half precision. Import it only to shard a model, as it is slow.

Autocast makes a half-precision copy of each gathered weight, and autograd keeps that copy after
FSDP has freed the weight. A weight that arrives in half precision needs no copy, and is half as
much to send.

torch's policy covers a whole unit, so it would also round norms and embeddings, which autocast
leaves alone, and it would fail in batch norm. Each unit is therefore split into two of FSDP's
parameter groups. torch supports several groups in a unit, but has no public way to make them on
one mesh.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup


def gather_in_half(
    model: nn.Module, weights: set[Tensor], dtype: torch.dtype, device: torch.device
) -> None:
    """`model` is sharded and has not run yet. Inputs, outputs and buffers keep their types."""
    for module in model.modules():
        if is_unit := isinstance(module, FSDPModule):
            _split_group(module, weights, dtype)
            module.register_forward_hook(_drop_autocasts_copies)
            module.register_forward_hook(_explain_mixed_types, always_call=True)
        if is_unit or not weights.isdisjoint(module.parameters(recurse=False)):
            module.register_forward_pre_hook(_Widening(module, weights, device))


def _split_group(unit: Any, weights: set[Tensor], dtype: torch.dtype) -> None:
    groups = unit._get_fsdp_state()._fsdp_param_groups
    if groups and (chosen := [p for p in groups[0].fsdp_params if p.sharded_param in weights]):
        (rest,) = groups
        rest.fsdp_params = [each for each in rest.fsdp_params if each not in chosen]
        # The large group comes last, since a backward pass may prefetch only that one.
        groups[:] = [
            group for group in (rest, _HalfGroup(chosen, rest, dtype)) if group.fsdp_params
        ]


class _HalfGroup(FSDPParamGroup):
    """Owns the parameters of one unit that are gathered in half precision and reduced in fp32."""

    def __init__(self, parameters: list[Any], like: FSDPParamGroup, dtype: torch.dtype) -> None:
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        meshes = like.mesh_info, like.post_forward_mesh_info
        super().__init__([], like.modules, *meshes, like.device, None, policy, like.offload_policy)
        self.fsdp_params = parameters

    def _init_mp_dtypes(self) -> None:
        """torch notes these types only for a group that trains now, but it may be unfrozen."""
        super()._init_mp_dtypes()
        self._orig_dtype, self._reduce_dtype = self.fsdp_params[0].orig_dtype, torch.float32


class _Widening:
    """A hook that puts a module's gathered weights back in fp32, for a call with autocast off.

    A plugin's own call to the model is one, and its fp32 inputs would not fit the weights. FSDP
    drops the copies when it puts the shards back. A second hook that did so would make
    `torch.compile` compile each block anew.
    """

    def __init__(self, module: nn.Module, weights: set[Tensor], device: torch.device) -> None:
        self._device_type = device.type
        self._places = [
            (owner, name)
            for owner in module.modules()
            for name, weight in owner.named_parameters(recurse=False, remove_duplicate=False)
            if weight in weights
        ]

    def __call__(self, _module: nn.Module, _inputs: object) -> None:
        if torch.is_autocast_enabled(self._device_type):
            return
        with torch.enable_grad():  # A later call in the same pass may need the gradient.
            for owner, name in self._places:
                weight: Any = owner._parameters[name]
                owner._parameters[name] = weight.float()  # An inner unit's shard stays as it is.


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _drop_autocasts_copies(_unit: nn.Module, _inputs: object, _output: object) -> None:
    """Its cache would keep those of the weights that were gathered in fp32, for the whole pass."""
    torch.clear_autocast_cache()


_FIX = (
    "Under FSDP, the weights of matrix products are gathered in train.precision. If this code "
    "needs one in fp32, name the class of its module in train.gather_in_fp32."
)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _explain_mixed_types(_unit: nn.Module, _inputs: object, output: object) -> None:
    """torch also calls this hook while it handles an error from the unit's forward."""
    error = sys.exception()
    if output is None and isinstance(error, RuntimeError):
        is_about_types = "BFloat16" in str(error) or "Half" in str(error)
        if is_about_types and _FIX not in getattr(error, "__notes__", ()):
            error.add_note(_FIX)
