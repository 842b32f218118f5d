"""Runs a batch through a causal model, and returns the losses at its targets."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import attrs
import torch
from torch import Tensor, nn

from hookloop_hf._forward.attention import kept_apart
from hookloop_hf._forward.batches import Batch, has_packed_rows, has_tokens_in_place
from hookloop_hf._forward.heads import AllLogits, Call, Head
from hookloop_hf._forward.layout import (
    Pass,
    grouped,
    in_one_row,
    in_rows,
    in_rows_under,
    send,
    spans_of,
)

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
        """Without `trusts_lengths`, the model gets the batch's own mask."""
        outputs: list[Any] = []
        calls, places = self.plan(model, batch, outputs, trusts_lengths=trusts_lengths)
        total, each = self.head.score(calls, places, batch["labels"].flatten()[batch["scored"]])
        return Scores(total, each, outputs[-1])

    def plan(
        self, model: nn.Module, batch: Batch, outputs: list[Any], *, trusts_lengths: bool = True
    ) -> tuple[list[Call], Tensor]:
        """The passes, which add to `outputs`, and the places in them that predict the targets."""
        ids, before_targets = batch["input_ids"], batch["scored"] - 1

        def call(inputs: dict[str, Any]) -> Any:
            outputs.append(model(**inputs, use_cache=False))
            return outputs[-1].logits

        def call_packed(inputs: dict[str, Any]) -> Any:
            with kept_apart(self.config, [span.length for span in spans], ids.device) as more:
                return call(inputs | more)

        spans = spans_of(batch["lengths"], ids.shape[1]) if trusts_lengths else []
        if spans and spans[0].length <= self.packs_up_to:
            row = in_one_row(ids, spans)
            return [partial(call_packed, row.inputs)], _destinations([row], ids)[before_targets]
        if spans and (self.layout != "masked" or len(spans) > len(ids)):
            groups = grouped(spans) if self.layout == "grouped" else [spans]
            passes = [in_rows(ids, group, masked=self.layout == "masked") for group in groups]
            calls: list[Call] = [partial(call, each.inputs) for each in passes]
            return calls, _destinations(passes, ids)[before_targets]
        if has_packed_rows(batch) and has_tokens_in_place(batch):
            texts = spans_of(batch["lengths"], ids.shape[1])
            rows = in_rows_under(batch["attention_mask"], ids, texts)
            return [partial(call, rows.inputs)], _destinations([rows], ids)[before_targets]
        as_it_is = {"input_ids": ids, "attention_mask": batch["attention_mask"]}
        return [partial(call, as_it_is)], before_targets


def _destinations(passes: Sequence[Pass], ids: Tensor) -> Tensor:
    """For each place in the flattened batch, its place in the passes."""
    origins = torch.cat([each.origins for each in passes])
    found = torch.zeros(ids.numel() + 1, dtype=torch.long)  # Padding goes to the spare last place.
    found[origins] = torch.arange(len(origins))
    return send(found, ids.device)
