"""Keeps the sequences of one packed row apart under torch's attention, with no mask.

transformers would give that attention a mask over the whole row, which costs the square of the
row's length and turns off the fused kernels. Here only attention sees any padding: it takes the
sequences in groups of about one length, and each group is an ordinary causal batch.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hookloop_hf._forward.layout import Span, grouped, places_of, send

_WITHOUT_MASK = "hookloop_sdpa"
"""transformers makes no mask for an implementation whose name it has no mask function for."""


class Groups:
    """Owns the way from a packed row to groups of padded rows, and back."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        starts = itertools.accumulate(lengths, initial=0)
        found = [places_of(group) for group in grouped(list(map(Span, starts, lengths)))]
        self._shapes = [places.shape for places, _ in found]
        places, is_real = (
            torch.cat([x.flatten() for x in each]) for each in zip(*found, strict=True)
        )
        self._padded = send(places, device)
        self._packed = send(is_real.nonzero()[:, 0], device)

    def split(self, states: Tensor) -> list[Tensor]:
        """From (1, heads, tokens, size) to a (sequences, heads, length, size) for each group."""
        padded = states[0].transpose(0, 1).index_select(0, self._padded)
        parts = zip(
            padded.split([each.numel() for each in self._shapes]), self._shapes, strict=True
        )
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in parts]

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        """From a (sequences, length, heads, size) for each group to (1, tokens, heads, size)."""
        padded = torch.cat([output.flatten(0, 1) for output in outputs])
        return padded.index_select(0, self._packed)[None]


@contextmanager
def kept_apart(
    config: Any, lengths: Sequence[int], device: torch.device
) -> Iterator[dict[str, Any]]:
    """Yields the further keywords of a packed pass. `lengths` has the longest first."""
    if config._attn_implementation != "sdpa":  # Flash attention parts the sequences by itself.
        yield {}
        return
    _register()
    config._attn_implementation = _WITHOUT_MASK
    try:
        yield {"hookloop_groups": Groups(lengths, device)}
    finally:
        config._attn_implementation = "sdpa"


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    attend = functools.partial(_attend, ALL_ATTENTION_FUNCTIONS["sdpa"])
    # A layer that is computed again in the backward pass asks for "sdpa", with the same keywords.
    for name in (_WITHOUT_MASK, "sdpa"):
        AttentionInterface.register(name, attend)


def _attend(
    sdpa: Callable[..., tuple[Tensor, None]],
    module: nn.Module,
    *args: Any,
    hookloop_groups: Groups | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if hookloop_groups is None:
        return sdpa(module, *args, **options)
    options["attention_mask"] = None
    queries_keys_values = zip(*map(hookloop_groups.split, args[:3]), strict=True)
    outputs = [sdpa(module, *each, **options)[0] for each in queries_keys_values]
    return hookloop_groups.join(outputs), None
