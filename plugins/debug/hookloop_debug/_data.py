"""What is in a batch: its fields' shapes and statistics, and its samples."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookloop import Run, hookspec
from hookloop_debug._audio import Audio, find_audio
from hookloop_debug._fields import Fields, is_within, matches, numeric_fields
from hookloop_debug._nested import fields, shape_of
from hookloop_debug._text import join_first, shortened

_FIELDS_SHOWN = 8
_SECONDS = (
    "{seconds:.4g} s in all: "
    "min {min_seconds:.3g} s, mean {mean_seconds:.3g} s, max {max_seconds:.3g} s"
)


class DebugHookSpecs:
    """The hook that this plugin offers to tasks and to other plugins."""

    @hookspec
    def decode_sample(self, run: Run, batch: Any, index: int) -> str | None:
        """Returns sample number `index` of a training batch as text, for a person to read.

        It fires on one rank, some steps after the batch was used, and in `hookloop replay`.
        """


def _column(leaf: Any) -> list[Any] | None:
    """A field's values, if there is one for each sample."""
    if len(shape_of(leaf)) != 1 or getattr(leaf, "is_nested", False):
        return None
    items = leaf.tolist() if isinstance(leaf, Tensor | np.ndarray) else leaf
    return [item if isinstance(item, int | str) else str(item) for item in items]


def layout(batch: Any) -> dict[str, dict[str, Any]]:
    found = {}
    for path, leaf in fields(batch):
        kind = type(leaf[0] if isinstance(leaf, list | tuple) and leaf else leaf).__name__
        dtype = str(getattr(leaf, "dtype", kind)).removeprefix("torch.")
        found[path] = {"dtype": dtype, "shape": list(shape_of(leaf))}
    return found


class BatchReport:
    """Owns one batch's numeric fields on the CPU, and says what they hold."""

    def __init__(self, batch: Any, names: Fields, sample_rate: float | None) -> None:
        self._batch, self._names = batch, names
        self._numbers = numeric_fields(batch)
        self._rate = sample_rate or 1
        self._audio = find_audio(self._numbers, names, sample_rate) if sample_rate else Audio()

    def statistics(self, ignore_index: int) -> dict[str, dict[str, Any]]:
        found = layout(self._batch)
        for path, leaf in fields(self._batch):
            values = self._numbers.get(path)
            is_fraction = values is not None and values.is_floating_point()
            if matches(path, self._names.sources) and not is_fraction and (column := _column(leaf)):
                found[path]["counts"] = dict(Counter(map(str, column)).most_common())
            if values is not None:
                found[path] |= self._of_numbers(path, values, ignore_index) | self._seconds(path)
        return found

    def _of_numbers(self, path: str, values: Tensor, ignore_index: int) -> dict[str, Any]:
        wide, is_fraction = values.double(), values.is_floating_point()
        low, high = wide.min().item(), wide.max().item()
        if not is_fraction:
            low, high = int(low), int(high)
        entry = {"min": low, "mean": wide.mean().item(), "max": high}
        if nonfinite := int((~wide.isfinite()).sum()):
            entry["nonfinite"] = nonfinite
        if self._is_length(path):
            entry["is_length"] = True
        elif values.dtype == torch.bool or is_within(path, self._names.masks):
            entry["density"] = int((wide != 0).sum()) / wide.numel()
        elif matches(path, self._names.labels) and not is_fraction:
            entry["density"] = int((wide != ignore_index).sum()) / wide.numel()
        return entry

    def _is_length(self, path: str) -> bool:
        counts_audio = path in self._audio.lengths and self._numbers[path].ndim == 1
        return counts_audio or is_within(path, self._names.lengths)

    def _seconds(self, path: str) -> dict[str, float]:
        if path in self._audio.padded:
            return {"padded_seconds": self._audio.padded[path] / self._rate}
        if path not in self._audio.lengths:
            return {}
        each = self._audio.lengths[path].double()
        figures = {
            "seconds": each.sum(),
            "min_seconds": each.min(),
            "mean_seconds": each.mean(),
            "max_seconds": each.max(),
        }
        return {name: figure.item() / self._rate for name, figure in figures.items()}

    def lengths_of(self, row: int, size: int) -> dict[str, dict[str, float]]:
        """The lengths and the seconds of sample number `row`, out of `size`, by field."""
        columns = {}
        for path, values in self._numbers.items():
            if self._is_length(path):
                columns[path] = values.flatten()
            elif path.endswith("attention_mask") and values.ndim == 2:
                columns[path] = (values != 0).sum(1)
        columns |= self._audio.lengths
        lengths = {path: each[row].item() for path, each in columns.items() if len(each) == size}
        seconds = {p: n / self._rate for p, n in lengths.items() if p in self._audio.lengths}
        return {key: each for key, each in (("lengths", lengths), ("seconds", seconds)) if each}


def describe_samples(
    run: Run, batch: Any, indices: Sequence[int] | None, rows: Iterable[int], names: Fields
) -> list[dict[str, Any]]:
    columns = (_column(leaf) for path, leaf in fields(batch) if matches(path, names.ids))
    ids = next(filter(None, columns), [])
    samples = []
    for row in rows:
        texts = run.hook.decode_sample(batch=batch, index=row)
        sample = {
            "row": row,
            "index": None if indices is None else indices[row],
            "id": ids[row] if row < len(ids) else None,
            "text": str(texts[0]) if texts else None,
        }
        samples.append({key: value for key, value in sample.items() if value is not None})
    return samples


def sample_summary(sample: dict[str, Any]) -> str:
    text = f"sample {sample['index']}" if "index" in sample else f"row {sample['row']}"
    facts, seconds = [f"id {sample['id']}"] if "id" in sample else [], sample.get("seconds", {})
    for path, length in sample.get("lengths", {}).items():
        timed = f" = {seconds[path]:.4g} s" if path in seconds else ""
        facts.append(f"{field_name(path)} {round(length, 4)}{timed}")
    text += f" ({', '.join(facts)})" if facts else ""
    return text + (f": {shortened(sample['text'])}" if "text" in sample else "")


def fields_summary(found: dict[str, dict[str, Any]]) -> str:
    parts, entries = [], list(found.items())
    if len(entries) > _FIELDS_SHOWN:  # The audio must not be among those that are left out.
        entries.sort(key=lambda pair: not has_seconds(pair[1]))
    for path, entry in entries:
        facts = []
        if entry.get("is_length"):
            facts.append("min {min:g}, mean {mean:.4g}, max {max:g}".format_map(entry))
        for key, form in (
            ("seconds", _SECONDS),
            ("padded_seconds", "{padded_seconds:.4g} s with padding"),
            ("density", "density {density:.3g}"),
            ("nonfinite", "{nonfinite} non-finite"),
        ):
            if key in entry:
                facts.append(form.format_map(entry))
        if "counts" in entry:
            facts.append(join_first([f"{name}: {n}" for name, n in entry["counts"].items()]))
        text = f"{field_name(path)} {entry['dtype']}{entry['shape'] or ''}"
        parts.append(f"{text} ({', '.join(facts)})" if facts else text)
    return join_first(parts, _FIELDS_SHOWN)


def has_seconds(entry: dict[str, Any]) -> bool:
    return "seconds" in entry or "padded_seconds" in entry


def field_name(path: str) -> str:
    return f"[{path}]" if path.isdecimal() else path
