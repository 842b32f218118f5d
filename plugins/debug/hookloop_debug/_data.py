"""What is in a batch: its fields' shapes and statistics, and its samples."""

from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from hookloop import Run, hookspec
from hookloop_debug._nested import fields, shape_of
from hookloop_debug._text import join_first, shortened


class DebugHookSpecs:
    """The hook that this plugin offers to tasks and to other plugins."""

    @hookspec
    def decode_sample(self, run: Run, batch: Any, index: int) -> str | None:
        """Returns sample number `index` of a training batch as text, for a person to read.

        It fires on one rank, some steps after the batch was used, and in `hookloop replay`.
        """


@attrs.frozen(kw_only=True)
class Fields:
    """The patterns that say which of a batch's fields hold lengths, masks, labels and names."""

    lengths: tuple[str, ...] = ("*len", "*lens", "*length", "*lengths")
    """The fields that hold each sample's length."""
    audio: tuple[str, ...] = ("*audio*", "*wav*", "*speech*", "*signal*")
    """Those of the lengths that count audio samples. Default, if none matches: the only one."""
    masks: tuple[str, ...] = ("*mask", "*masks")
    """The masks, whose density is the share that is not zero. Any boolean field is one."""
    labels: tuple[str, ...] = ("*label", "*labels", "*target", "*targets")
    """The labels, whose density is the share that is not `ignore_index`."""
    sources: tuple[str, ...] = ("*source", "*sources", "source_id", "dataset", "dataset_name")
    """The fields that name each sample's source."""
    ids: tuple[str, ...] = ("id", "ids", "uid", "key", "sample_id*", "utt*_id*", "path", "*_path")
    """The field that names each sample. The first to match is taken."""


def _matches(path: str, patterns: Iterable[str]) -> bool:
    names = path.lower(), path.lower().rpartition(".")[2]
    return any(fnmatchcase(name, pattern.lower()) for pattern in patterns for name in names)


def _numbers(leaf: Any) -> Tensor | None:
    """A field's values on the CPU, if they are real numbers."""
    if isinstance(leaf, Tensor):
        plain = leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_complex())
        return leaf.detach().cpu() if plain else None
    if isinstance(leaf, np.ndarray | np.generic | list | tuple | int | float):
        array = np.array(leaf, order="C")
        return torch.from_numpy(array) if array.dtype.kind in "biuf" else None
    return None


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


def lengths(batch: Any, names: Fields) -> dict[str, Tensor]:
    found = {p: _numbers(leaf) for p, leaf in fields(batch) if _matches(p, names.lengths)}
    return {path: x.flatten() for path, x in found.items() if x is not None and x.numel()}


def statistics(
    batch: Any, names: Fields, sample_rate: float | None, ignore_index: int
) -> dict[str, dict[str, Any]]:
    found, measured = layout(batch), lengths(batch, names)
    audio = [path for path in measured if _matches(path, names.audio)]
    audio = audio or (list(measured) if len(measured) == 1 else [])
    for path, leaf in fields(batch):
        entry, values = found[path], _numbers(leaf)
        is_fraction = values is not None and values.is_floating_point()
        if _matches(path, names.sources) and not is_fraction and (column := _column(leaf)):
            entry["counts"] = dict(Counter(map(str, column)).most_common())
        if values is None or not values.numel():
            continue
        wide = values.double()
        low, high = wide.min().item(), wide.max().item()
        if not is_fraction:
            low, high = int(low), int(high)
        entry |= {"min": low, "mean": wide.mean().item(), "max": high}
        if nonfinite := int((~wide.isfinite()).sum()):
            entry["nonfinite"] = nonfinite
        if path in measured:
            entry["is_length"] = True
            if sample_rate and path in audio:
                entry["seconds"] = wide.sum().item() / sample_rate
        elif values.dtype == torch.bool or _matches(path, names.masks):
            entry["density"] = int((wide != 0).sum()) / wide.numel()
        elif _matches(path, names.labels) and not is_fraction:
            entry["density"] = int((wide != ignore_index).sum()) / wide.numel()
        elif sample_rate and not audio and _matches(path, names.audio) and wide.ndim > 1:
            entry["padded_seconds"] = len(wide) * wide.shape[-1] / sample_rate
    return found


def describe_samples(
    run: Run, batch: Any, indices: Sequence[int] | None, rows: Iterable[int], names: Fields
) -> list[dict[str, Any]]:
    columns = (_column(leaf) for path, leaf in fields(batch) if _matches(path, names.ids))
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
    text += f" (id {sample['id']})" if "id" in sample else ""
    return text + (f": {shortened(sample['text'])}" if "text" in sample else "")


def fields_summary(found: dict[str, dict[str, Any]]) -> str:
    parts = []
    for path, entry in found.items():
        facts = []
        if entry.get("is_length"):
            facts.append("min {min:g}, mean {mean:.4g}, max {max:g}".format_map(entry))
        for key, form in (
            ("seconds", "{:.4g} s"),
            ("padded_seconds", "{:.4g} s with padding"),
            ("density", "density {:.3g}"),
            ("nonfinite", "{} non-finite"),
        ):
            if key in entry:
                facts.append(form.format(entry[key]))
        if "counts" in entry:
            facts.append(join_first([f"{name}: {n}" for name, n in entry["counts"].items()]))
        text = f"{field_name(path)} {entry['dtype']}{entry['shape'] or ''}"
        parts.append(f"{text} ({', '.join(facts)})" if facts else text)
    return join_first(parts, 8)


def field_name(path: str) -> str:
    return f"[{path}]" if path.isdecimal() else path
