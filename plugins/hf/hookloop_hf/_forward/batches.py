"""Pads samples into a batch, and counts on the host what the loop would have to read back."""

from collections import Counter, defaultdict
from typing import TypedDict

import torch
from torch import Tensor

from hookloop_hf._data.packing import PackedRow
from hookloop_hf._tokens.encoder import NO_LABEL, TokenizedSample


class Batch(TypedDict):
    """Padded samples as tensors, with the counts that the task reports for each source."""

    input_ids: Tensor
    attention_mask: Tensor
    labels: Tensor
    scored: Tensor
    """The flat positions of the labels, source by source in the order of `counts`."""
    counts: dict[str, dict[str, int]]
    """For each source in the batch: its samples, tokens, targets, truncated and no_target."""
    lengths: tuple[tuple[int, ...], ...]
    """For each row, the lengths of the sequences in it. Only packed text has more than one."""


def collate(samples: list[tuple[str, TokenizedSample]], pad_id: int) -> Batch:
    width = max(len(tokens.ids) for _, tokens in samples)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    scored: dict[str, list[int]] = defaultdict(list)
    for row, (source, tokens) in enumerate(samples):
        scored[source] += (
            place for place, label in enumerate(tokens.labels, row * width) if label != NO_LABEL
        )
        counts[source].update(
            samples=1,
            tokens=len(tokens.ids),
            targets=tokens.targets,
            truncated=int(tokens.truncated),
            no_target=int(not tokens.targets),
        )

    def padded(rows: list[list[int]], value: int) -> Tensor:
        # On the right, whatever the tokenizer prefers, so that positions count from 0.
        return torch.tensor([row + [value] * (width - len(row)) for row in rows])

    return Batch(
        input_ids=padded([tokens.ids for _, tokens in samples], pad_id),
        attention_mask=padded([[1] * len(tokens.ids) for _, tokens in samples], 0),
        labels=padded([tokens.labels for _, tokens in samples], NO_LABEL),
        scored=torch.tensor([at for places in scored.values() for at in places], dtype=torch.long),
        counts={source: dict(found) for source, found in counts.items()},
        lengths=tuple(
            tokens.lengths if isinstance(tokens, PackedRow) else (len(tokens.ids),)
            for _, tokens in samples
        ),
    )


def has_packed_rows(batch: Batch) -> bool:
    return any(len(row) > 1 for row in batch.get("lengths") or ())


def has_its_own_mask(batch: Batch) -> bool:
    """False if a plugin has changed more than the padding's width. It waits for the device."""
    return torch.equal(*_mask_and_original(batch))


def has_tokens_in_place(batch: Batch) -> bool:
    """Whether the mask shows no token outside the batch's `lengths`. It may hide some inside."""
    mask, original = _mask_and_original(batch)
    return mask.shape == original.shape and not (mask & ~original).any()


def _mask_and_original(batch: Batch) -> tuple[Tensor, Tensor]:
    mask, ends = batch["attention_mask"], torch.tensor([[sum(row)] for row in batch["lengths"]])
    width = max(mask.shape[-1], int(ends.max()))
    return mask.cpu().bool(), torch.arange(width) < ends
