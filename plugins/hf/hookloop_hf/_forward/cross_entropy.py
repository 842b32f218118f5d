"""A projection to the vocabulary and its cross-entropy, a chunk of tokens at a time.

torch's `linear_cross_entropy` has the same idea. But it rounds the loss to bf16 where the input is
in bf16, and it projects everything twice if each token's loss is wanted, as each source's is here.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def chunked_cross_entropy(hidden: Tensor, head: nn.Linear, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the summed loss, which has the gradient, and each token's loss, which has none."""
    device = hidden.device.type
    autocasts = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocasts else hidden.dtype
    with torch.autocast(device, enabled=False):
        result: tuple[Tensor, Tensor] = _Chunked.apply(  # type: ignore[no-untyped-call]
            hidden, head.weight, head.bias, labels, dtype, torch.is_grad_enabled()
        )
    return result


class _Chunked(torch.autograd.Function):
    """Takes the gradient while a chunk's logits are at hand, so that none outlive their chunk.

    The loss is a plain sum, so the backward pass has only to scale that gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        dtype: torch.dtype,
        trains: bool,
    ) -> tuple[Tensor, Tensor]:
        of_hidden, of_weight, of_bias = (
            torch.zeros_like(each, dtype=torch.float32)
            if each is not None and trains and needed
            else None
            for each, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        # Each chunk goes over the whole weight, so a wider model needs longer chunks to be fast.
        size = min(max(256, hidden.shape[1] // 2), 2048)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            rows, targets = hidden[chunk], labels[chunk, None]
            scores = functional.linear(rows, weight, bias).log_softmax(-1, dtype=torch.float32)
            losses[chunk] = -scores.gather(1, targets)[:, 0]
            if not (trains and any(ctx.needs_input_grad)):
                continue
            # The gradient at the logits is their softmax, less one at the target.
            scores.exp_().scatter_(1, targets, (-losses[chunk, None]).expm1())
            if of_bias is not None:
                of_bias += scores.sum(0)
            scores = scores.to(dtype)
            if of_hidden is not None:
                of_hidden[chunk] = scores @ weight
            if of_weight is not None and dtype == torch.float32:
                torch.addmm(of_weight, scores.T, rows, out=of_weight)
            elif of_weight is not None:
                of_weight += scores.T @ rows
        ctx.save_for_backward(of_hidden, of_weight, of_bias)
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor, _losses: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (None if each is None else each * scale for each in ctx.saved_tensors)
        return *scaled, None, None, None
