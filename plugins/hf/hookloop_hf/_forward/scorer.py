"""Runs a batch through a causal model, and returns the losses at its targets."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

import attrs
import torch
from torch import Tensor, nn

from hookloop_hf._forward.attention import kept_apart
from hookloop_hf._forward.batches import Batch
from hookloop_hf._forward.heads import AllLogits, Call, Head
from hookloop_hf._forward.layout import Pass, Span, grouped, in_one_row, in_rows, send, spans_of

Layout = Literal["grouped", "padded", "masked"]
"""How sequences are put in rows: a pass for each group of about one length, or one pass that is
padded on the right, or the same with an attention mask."""


class Scores(NamedTuple):
    """The loss of a batch."""

    total: Tensor
    each: Tensor
    """Each target's, in the order of the batch's `scored`, with no gradient."""
    output: Any
    """The model's output in the last pass."""


@attrs.frozen
class Scorer:
    """Owns the choice of how one model gets its tokens, and of which logits it computes."""

    config: Any
    layout: Layout = "masked"
    packs_up_to: float = 0
    """A batch whose sequences are no longer than this is packed, in place of `layout`."""
    head: Head = attrs.Factory(AllLogits)

    def score(self, model: nn.Module, batch: Batch, *, trusts_lengths: bool = True) -> Scores:
        """Without `trusts_lengths`, the model gets the batch as it is, with the batch's mask."""
        outputs: list[Any] = []
        calls, places = self.plan(model, batch, outputs, trusts_lengths=trusts_lengths)
        total, each = self.head.score(calls, places, batch["labels"].flatten()[batch["scored"]])
        return Scores(total, each, outputs[-1])

    def plan(
        self, model: nn.Module, batch: Batch, outputs: list[Any], *, trusts_lengths: bool = True
    ) -> tuple[list[Call], Tensor]:
        """The passes, which add to `outputs`, and the places in them that predict the targets."""
        ids, before_targets = batch["input_ids"], batch["scored"] - 1

        def call(inputs: dict[str, Any], packed: Sequence[Span] = ()) -> Tensor:
            lengths = [span.length for span in packed]
            with (
                kept_apart(self.config, lengths, ids.device) if packed else nullcontext({}) as more
            ):
                outputs.append(model(**inputs, **more, use_cache=False))
            logits: Tensor = outputs[-1].logits
            return logits

        spans = spans_of(batch["lengths"], ids.shape[1]) if trusts_lengths else []
        if not spans or (
            self.layout == "masked" and not self.packs_up_to and len(spans) == len(ids)
        ):
            as_it_is = {"input_ids": ids, "attention_mask": batch["attention_mask"]}
            return [functools.partial(call, as_it_is)], before_targets
        is_packed = spans[-1].length < spans[0].length <= self.packs_up_to
        passes = [in_one_row(ids, spans)] if is_packed else self._in_rows(ids, spans)
        calls: list[Call] = [
            functools.partial(call, each.inputs, spans if is_packed else ()) for each in passes
        ]
        return calls, _destinations(passes, ids)[before_targets]

    def _in_rows(self, ids: Tensor, spans: list[Span]) -> list[Pass]:
        groups = grouped(spans) if self.layout == "grouped" else [spans]
        return [in_rows(ids, group, masked=self.layout == "masked") for group in groups]


def _destinations(passes: Sequence[Pass], ids: Tensor) -> Tensor:
    """For each place in the flattened batch, its place in the passes."""
    origins = torch.cat([each.origins for each in passes])
    found = torch.zeros(ids.numel() + 1, dtype=torch.long)  # Padding goes to the spare last place.
    found[origins] = torch.arange(len(origins))
    return send(found, ids.device)
