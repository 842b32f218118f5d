"""Finds a batch's audio, and how long each sample of it is.

Names alone do not tell: `speech_lengths` may count a spectrogram's frames, and `source` may be a
waveform. So lengths are taken for audio where the field that they measure has a waveform's shape.
"""

import re
from collections.abc import Mapping

import attrs
import torch
from torch import Tensor

from hookloop_debug._fields import Fields, is_within, matches

_MOST_CHANNELS = 8
_LEAST_SECONDS = 0.1
"""A field that would be shorter than this is more likely to count frames or tokens."""
_HIGHEST_FRAME_RATE = 1000
"""A `sample_rate` up to this is that of frames."""


@attrs.frozen
class Audio:
    """What is known of a batch's audio, by the name of the field that tells it."""

    lengths: dict[str, Tensor] = attrs.field(factory=dict)
    """Each sample's length in audio samples, from a field of lengths or from a mask."""
    padded: dict[str, int] = attrs.field(factory=dict)
    """The audio samples, padding included, of each waveform whose lengths are unknown."""


def find_audio(numbers: Mapping[str, Tensor], names: Fields, rate: float) -> Audio:
    """`numbers` has the batch's numeric fields."""
    lengths = {p: x.flatten() for p, x in numbers.items() if is_within(p, names.lengths)}
    masks = {p: x for p, x in numbers.items() if x.dtype == torch.bool or is_within(p, names.masks)}
    padded = {p: x for p, x in numbers.items() if x.ndim > 1 and p not in lengths | masks}
    waveforms = _waveforms(padded, names, rate)
    chosen = set(names.audio) - set(Fields().audio)  # The user's own patterns are not doubted.

    found, measured = {}, set()
    for path, values in lengths.items():
        field = _measured_field(path, values, padded, waveforms)
        is_likely = matches(path, names.audio) or len(lengths) == 1
        if field in waveforms and values.is_floating_point() and values.max() <= 1:
            # These lengths are shares of the padded length.
            values = (values.double() * waveforms[field]).round().long()
        is_long = bool(values.max() >= _LEAST_SECONDS * rate)
        if field is None:
            is_audio = is_likely and is_long
        elif field in waveforms:
            is_audio = is_long
        elif padded[field].ndim > 2:
            is_audio = is_likely and rate <= _HIGHEST_FRAME_RATE
        else:  # It may be a very short waveform.
            is_signal = padded[field].is_floating_point() and not waveforms
            is_audio = is_signal and matches(path, names.audio)
        if is_audio or matches(path, chosen):
            found[path] = values
            measured.add(field)
    for path in waveforms.keys() - measured:
        others = {p: x for p, x in numbers.items() if p not in padded}
        found |= _unnamed_lengths(len(padded[path]), waveforms[path], others, masks)
    return Audio(found, {} if found else {p: len(padded[p]) * n for p, n in waveforms.items()})


def _waveforms(padded: Mapping[str, Tensor], names: Fields, rate: float) -> dict[str, int]:
    """The padded length of each field that is named as audio and shaped so, or of the longest."""
    sizes = {}
    for path, values in padded.items():
        *channels, size = sorted(values.shape[1:])
        is_signal = values.is_floating_point() or values.dtype == torch.int16
        is_narrow = len(channels) <= 1 and sum(channels) <= _MOST_CHANNELS
        if is_signal and is_narrow and size >= _LEAST_SECONDS * rate:
            sizes[path] = size
    named = {path: size for path, size in sizes.items() if matches(path, names.audio)}
    return named or dict(sorted(sizes.items(), key=lambda pair: -pair[1])[:1])


def _measured_field(
    path: str, lengths: Tensor, padded: Mapping[str, Tensor], waveforms: Mapping[str, int]
) -> str | None:
    """The field that is as long as the longest of `lengths`, or whose name they carry."""
    stem, longest = re.sub(r"s?_?len(gth)?s?$", "", path), lengths.max().item()

    def evidence(field: str) -> tuple[bool, bool, bool]:
        return longest in padded[field].shape[1:], field.startswith(stem), field in waveforms

    candidates = [field for field in padded if any(evidence(field)[:2])]
    return max(candidates, key=evidence, default=None)


def _unnamed_lengths(
    rows: int, size: int, numbers: Mapping[str, Tensor], masks: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A waveform's lengths from whole numbers that reach its `size`, or from a mask of its size."""
    for path, values in numbers.items():
        if path in masks:
            if values.shape == (rows, size) and "loss" not in path.lower():
                # A `padding_mask` marks the padding in some libraries, and the audio in others.
                marks_padding = "pad" in path.lower() and not values[:, 0].any()
                return {path: (values == 0 if marks_padding else values != 0).sum(1)}
        elif values.shape == (rows,) and not values.is_floating_point() and values.max() == size:
            return {path: values}
    return {}
