"""Which of a batch's fields is what, by its name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from hookloop_debug._nested import fields


@attrs.frozen(kw_only=True)
class Fields:
    """The patterns that say which of a batch's fields hold lengths, masks, labels and names."""

    lengths: tuple[str, ...] = ("*len", "*lens", "*length", "*lengths", "num_samples", "num_frames")
    """The fields that hold each sample's length."""
    audio: tuple[str, ...] = ("*audio*", "*wav*", "*speech*", "*signal*")
    """The waveforms, or the lengths that count audio samples. If none matches, the shapes tell."""
    masks: tuple[str, ...] = ("*mask", "*masks")
    """The masks, whose density is the share that is not zero. Any boolean field is one."""
    labels: tuple[str, ...] = ("*label", "*labels", "*target", "*targets")
    """The labels, whose density is the share that is not `ignore_index`."""
    sources: tuple[str, ...] = (
        *("*source", "*sources", "source_id", "source_name*", "dataset", "dataset_name*"),
    )
    """The fields that name each sample's source."""
    ids: tuple[str, ...] = (
        *("id", "ids", "uid", "fid", "fids", "key", "keys", "sample_id*", "cut_id*"),
        *("utt*id*", "utt", "utts", "path", "*_path"),
    )
    """The field that names each sample. The first to match is taken."""


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern fits the field's whole name or its last part."""
    names = path.lower(), path.lower().rpartition(".")[2]
    return any(fnmatchcase(name, pattern.lower()) for pattern in patterns for name in names)


def is_within(path: str, patterns: Iterable[str]) -> bool:
    """Like `matches`, but the container's name counts too: `loss_masks.audio` is a mask."""
    container = path.rpartition(".")[0]
    return matches(path, patterns) or (bool(container) and matches(container, patterns))


def numeric_fields(batch: Any) -> dict[str, Tensor]:
    """The fields that hold real numbers, at least one, on the CPU."""
    found = {path: _numbers(leaf) for path, leaf in fields(batch)}
    return {path: values for path, values in found.items() if values is not None and values.numel()}


def _numbers(leaf: Any) -> Tensor | None:
    if isinstance(leaf, Tensor):
        plain = leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_complex())
        return leaf.detach().cpu() if plain else None
    if isinstance(leaf, np.ndarray | np.generic | list | tuple | int | float):
        array = np.array(leaf, order="C")
        return torch.from_numpy(array) if array.dtype.kind in "biuf" else None
    return None


def lengths(batch: Any, names: Fields) -> dict[str, Tensor]:
    """The fields that are lengths by their names. No other field is read from the device."""
    named = {path: leaf for path, leaf in fields(batch) if is_within(path, names.lengths)}
    return {path: values.flatten() for path, values in numeric_fields(named).items()}
