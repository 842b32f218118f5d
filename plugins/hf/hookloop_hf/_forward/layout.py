"""Rearranges a padded batch's tokens into the inputs of forward passes that waste less."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SHORTEST_IN_GROUP = 0.8
"""A sequence is padded to a longer one's length only if it has this share of it."""


class Span(NamedTuple):
    """Where a sequence lies in the flattened batch. Its tokens see no others."""

    start: int
    length: int


class Pass(NamedTuple):
    """The keywords of one call of the model, and where its tokens came from."""

    inputs: dict[str, Any]
    origins: Tensor
    """For each token, its place in the flattened batch, or -1 for padding. It is on the host."""


def spans_of(lengths: Sequence[Sequence[int]], width: int) -> list[Span]:
    """`lengths` has those of each row's sequences. The result has the longest first."""
    spans = []
    for row, of_row in enumerate(lengths):
        start = row * width
        for length in of_row:
            spans.append(Span(start, length))
            start += length
    return sorted(spans, key=lambda span: -span.length)


def grouped(spans: Sequence[Span]) -> list[list[Span]]:
    """Cuts `spans`, which has the longest first, into groups of about one length."""
    groups: list[list[Span]] = []
    for span in spans:
        if not groups or span.length < groups[-1][0].length * _SHORTEST_IN_GROUP:
            groups.append([])
        groups[-1].append(span)
    return groups


def places_of(group: Sequence[Span]) -> tuple[Tensor, Tensor]:
    """A row of places for each span, padded with its last one, and which of them are no padding."""
    starts, lengths = torch.tensor(group).T[:, :, None]
    steps = torch.arange(group[0].length)
    return starts + torch.minimum(steps, lengths - 1), steps < lengths


def in_rows(ids: Tensor, group: Sequence[Span], *, masked: bool) -> Pass:
    """A row for each span. A causal model needs no mask for padding that is on the right."""
    places, is_real = places_of(group)
    inputs = {"input_ids": ids.flatten()[send(places, ids.device)]}
    if masked:
        inputs["attention_mask"] = send(is_real.long(), ids.device)
    return Pass(inputs, places.where(is_real, -1).flatten())


def in_rows_under(mask: Tensor, ids: Tensor, spans: Sequence[Span]) -> Pass:
    """A row for each span, with its part of a mask in which a plugin has hidden tokens."""
    rows = in_rows(ids, spans, masked=True)
    places = send(rows.origins.view(len(spans), -1), ids.device)  # Padding's -1 is hidden already.
    rows.inputs["attention_mask"] *= mask.flatten()[places].bool()
    return rows


def in_one_row(ids: Tensor, spans: Sequence[Span]) -> Pass:
    """The spans end to end, with the keywords by which transformers' flash attention parts them."""
    positions = torch.cat([torch.arange(span.length) for span in spans])
    starts, lengths = torch.tensor(spans).T
    places = starts.repeat_interleave(lengths) + positions
    bounds = send(torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int(), ids.device)
    inputs = {
        "input_ids": ids.flatten()[send(places, ids.device)][None],
        "position_ids": send(positions, ids.device)[None],
        **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], bounds),
        **dict.fromkeys(["max_length_q", "max_length_k"], spans[0].length),
    }
    return Pass(inputs, places)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies to the device without waiting for the work that it has in hand."""
    if device.type not in ("cpu", "mps"):
        with contextlib.suppress(RuntimeError):  # Not every back end has pinned memory.
            tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
