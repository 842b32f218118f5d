"""How a tensor lies in memory. Storage keeps none of that: it gives every tensor back contiguous.

A layout is the order of the dimensions, outermost first. That of channels_last is [0, 2, 3, 1].
"""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hookloop.kit import is_sharded


def layout_of(tensor: Tensor) -> list[int] | None:
    """None for a contiguous tensor, and for one such as a slice, which no order describes."""
    if tensor.is_sparse or is_sharded(tensor) or tensor.is_contiguous():
        return None
    order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
    return order if tensor.permute(order).is_contiguous() else None


def with_layout(tensor: Tensor, layout: list[int] | None) -> Tensor:
    """The same values in `layout`. They are copied only if they have another layout."""
    if tensor.is_sparse or is_sharded(tensor) or layout_of(tensor) == layout:
        return tensor
    if layout is None:
        return tensor.contiguous()
    back = [layout.index(dim) for dim in range(len(layout))]
    return tensor.permute(layout).contiguous().permute(back)


def align_fused_state(optimizer: Optimizer) -> None:
    """A fused step assumes that its state has the parameter's layout, and does not check."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") else ():
            state: dict[str, Any] = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if isinstance(value, Tensor) and value.shape == parameter.shape:
                    state[key] = with_layout(value, layout_of(parameter))
