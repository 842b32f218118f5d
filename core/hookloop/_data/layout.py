"""Tells how a batch holds its samples: stacked in rows, sequence-first, or in lists."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookloop.kit import children, leaves

Array = Tensor | np.ndarray
Path = tuple[Any, ...]

_USUAL_FIELDS = 3
"""A longer list of like arrays is taken for samples, even if they have been resized."""


def is_blank(value: Any) -> bool:
    """Whether `value` is None, or containers with nothing in them but None."""
    if isinstance(value, Tensor):
        return False
    return all(leaf is None for _, leaf in leaves(value))


def arrays_of(value: Any) -> dict[Path, Array]:
    """The tensors and arrays in `value` that have rows."""
    return {
        path: leaf
        for path, leaf in leaves(value)
        if isinstance(leaf, Array) and not getattr(leaf, "is_nested", False) and leaf.ndim
    }


def row_shape(array: Array, axis: int) -> tuple[int, ...]:
    return (*array.shape[:axis], *array.shape[axis + 1 :])


def is_sequence_first(arrays: Mapping[Path, Array], samples: int) -> bool:
    return bool(arrays) and all(array.shape[1:2] == (samples,) for array in arrays.values())


def is_list_of_like(value: Any) -> bool:
    """Whether `value` could hold one item for each sample, as opposed to a batch's fields."""
    if type(value) not in (list, tuple):
        return False
    kinds = {(type(x), getattr(x, "ndim", None), getattr(x, "dtype", None)) for x in value}
    return len(kinds) == 1 and isinstance(value[0], Array | Mapping | list | tuple)


def lists_in(batch: Any) -> list[Sequence[Any]]:
    """First the batch itself, and then its fields, as far as they are lists of like items."""
    fields = [field for field in (children(batch) or {}).values() if is_list_of_like(field)]
    return [batch if is_list_of_like(batch) else (), *fields]


def is_listed(batch: Any, samples: int) -> bool:
    return samples > 0 and any(len(items) == samples for items in lists_in(batch))


def lists_fields(batch: Any, samples: Sequence[Any]) -> bool:
    """Whether `batch` is a list of fields that only happens to be as long as `samples`."""
    if not (lists_in(batch)[0] and isinstance(batch[0], Array)) or len(batch) != len(samples):
        return False
    if len(batch) == 1:
        return batch[0] is not samples[0]
    shapes = ([array.shape for array in arrays_of(sample).values()] for sample in samples)
    fits = all(item.shape in each for item, each in zip(batch, shapes, strict=True))
    return len(batch) <= _USUAL_FIELDS and not fits


def count_images_and_targets(batch: Any) -> int | None:
    """The samples of a batch as detection models take it: a list of arrays, and one of dicts."""
    fields = list((children(batch) or {}).values())
    if not all(map(is_list_of_like, fields)) or len(set(map(len, fields))) != 1:
        return None
    has_both = len({isinstance(field[0], Mapping) for field in fields}) == 2
    return len(fields[0]) if has_both else None


def places_by_identity(items: Sequence[Any], samples: Sequence[Any]) -> list[int] | None:
    """Where each of `items` is one of `samples` or a field of one, the places of those."""
    known: dict[int, int] = {}
    for place, sample in enumerate(samples):
        for part in (sample, *(children(sample) or {}).values()):
            known[id(part)] = -1 if id(part) in known else place  # Several may share a part.
    places = [known.get(id(item), -1) for item in items]
    return places if places and min(places) >= 0 and len(set(places)) == len(places) else None


def _shapes_of(sample: Any) -> dict[Path, tuple[Any, tuple[int, ...]]]:
    """Each number and array in `sample`, with its shape."""
    return {
        path: (leaf, tuple(getattr(leaf, "shape", ())))
        for path, leaf in leaves(sample)
        if isinstance(leaf, Array | int | float | np.number)
    }


def stacked_from(
    samples: Sequence[Any], arrays: Mapping[Path, Array]
) -> tuple[list[Any], Array] | None:
    """One of `arrays` whose rows have the shape of a field of the samples, with that field."""
    fields = [_shapes_of(sample) for sample in samples]
    shapes = Counter((path, shape) for each in fields for path, (_, shape) in each.items())
    for path, array in sorted(arrays.items(), key=lambda entry: -entry[1].ndim):
        for (source, shape), number in shapes.items():
            # Any list of numbers has the shape of stacked numbers, so these need the same place.
            if array.shape[1:] == shape and number >= len(array) and (shape or source == path):
                return [each.get(source, (None,))[0] for each in fields], array
    return None


def keeps_rows(samples: Sequence[Any], arrays: Mapping[Path, Array]) -> bool:
    """Whether some array has the samples stacked or joined along its first dimension."""
    usable = [_shapes_of(sample) for sample in samples if not is_blank(sample)]
    rows = [{s[start:] for _, s in each.values() for start in (0, 1)} for each in usable]
    return any(all(array.shape[1:] in each for each in rows) for array in arrays.values())


def is_packed(samples: Sequence[Any], arrays: Mapping[Path, Array]) -> bool:
    """Whether some array has exactly as many numbers as one field has in all the samples."""
    sizes: Counter[Path] = Counter()
    for sample in samples:
        sizes.update({path: math.prod(array.shape) for path, array in arrays_of(sample).items()})
    return any(math.prod(array.shape) in sizes.values() for array in arrays.values())


def places_by_value(candidates: Sequence[Any] | Array, rows: Array) -> list[int] | None:
    """The places of `rows` among `candidates`, if they are there unchanged and in their order."""
    if rows.ndim == 1:  # Labels repeat, and so do not tell one sample from another.
        return None
    left, places = iter(enumerate(candidates)), []
    for row in rows:
        place = next((place for place, each in left if _are_equal(each, row)), None)
        if place is None:
            return None
        places.append(place)
    return places


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        is_dense = first.layout == second.layout == torch.strided
        return is_dense and first.device == second.device and torch.equal(first, second)
    return isinstance(first, np.ndarray) and np.array_equal(first, second)
