"""Finds out how many samples a batch has, where a collate function or a wrapper has shaped it.

A bare loss weighs as many as its batch has samples. The first dimension alone does not tell how
many those are: a batch may be sequence-first, packed, a list of samples, or several views of each.
So a batch is compared with what it was made of.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from hookloop._data import layout, nested
from hookloop._data.layout import Array, Path
from hookloop.kit import count_samples


class Count(NamedTuple):
    """What is known of a batch that does not plainly have the samples which were asked for."""

    samples: int | None
    places: list[int] | None = None
    """Which of the samples are left, if some are gone and it can be told which."""
    doubt: str | None = None
    """What in the batch speaks against `samples`, where the right number cannot be told."""
    is_blank: bool = False
    """Whether the batch holds nothing. Only the loss shows whether it then has samples."""
    weight: int | None = None
    """What a bare loss weighs instead of `samples`."""

    def left_of(self, indices: Sequence[int] | None) -> Sequence[int] | None:
        """Those of the samples' dataset `indices` that are left, or all if that is not known."""
        if indices is None or self.places is None or max(self.places, default=0) >= len(indices):
            return indices
        return [indices[place] for place in self.places]


class Counted(NamedTuple):
    """A batch on its way from a collate function, perhaps in a worker, with its count."""

    batch: Any
    size: Count


def is_default(collate: object) -> bool:
    """These collate functions give each sample one row, so there is nothing to find out."""
    return collate is nested.collate or collate is default_collate


def count_collated(samples: Sequence[Any], batch: Any) -> Count | None:
    """None if `batch`, which a collate function has made of `samples`, counts as all of them."""
    asked, rows = len(samples), count_samples(batch)
    if rows == asked:
        return None
    if layout.is_blank(batch):
        return Count(asked, is_blank=True)
    places = [place for place, sample in enumerate(samples) if not layout.is_blank(sample)]
    if not places:  # The collate function makes up the samples, or gives tensors with no rows.
        return Count(0, []) if rows == 0 else None
    usable = [samples[place] for place in places]
    count = None if rows == len(usable) else _count_usable(usable, batch, rows)
    if count is None:
        return Count(len(usable), places) if len(usable) < asked else None
    return count._replace(places=count.places and [places[place] for place in count.places])


def _count_usable(samples: Sequence[Any], batch: Any, rows: int | None) -> Count | None:
    """Looks for signs that the collate function has dropped some of `samples`."""
    asked, lists, arrays = len(samples), layout.lists_in(batch), layout.arrays_of(batch)
    if any(len(items) == asked for items in lists[1:]):
        return None
    if rows is None and any(asked in array.shape[:2] for array in arrays.values()):
        return None
    for items in lists:
        if len(items) < asked and (places := layout.places_by_identity(items, samples)):
            return Count(len(items), places)
    if (listed := layout.count_images_and_targets(batch)) is not None:
        return Count(listed) if listed < asked else None
    if rows == 0:
        return None if layout.is_listed(batch, asked) else Count(0, [])
    if rows is None:  # Beside the stacked samples there may be, say, all their boxes joined.
        # An array in a list may be one sample's, whose channels would pass for rows.
        arrays = {p: a for p, a in arrays.items() if a.ndim > 1 and len(p) == 1}
    elif rows > asked:
        return None
    if stacked := layout.stacked_from(samples, arrays):
        places = layout.places_by_value(*stacked)
        # Padded tokens can be packed into rows of the same length, so these must be unchanged.
        if places or stacked[1].ndim != 2 or "int" not in str(stacked[1].dtype):
            return Count(len(stacked[1]), places)
    if rows in (None, 1) or not arrays or layout.is_listed(batch, asked):
        return None
    is_sequence_first = any(a.ndim > 1 and a.shape[1] % asked == 0 for a in arrays.values())
    if is_sequence_first or layout.is_packed(samples, arrays):
        return None
    return Count(asked, doubt=f"the collate function has made {rows} rows of {asked} samples")


def collate_and_count(
    collate: Callable[[Any], Any], count: Callable[[Sequence[Any], Any], Count | None], samples: Any
) -> Any:
    """Returns the batch, as a `Counted` where `count` has something to say."""
    if not isinstance(samples, list):  # `__getitems__` has made a batch already.
        return collate(samples)
    given = samples.copy()  # The collate function may take samples out of its list.
    batch = collate(samples)
    return batch if (found := count(given, batch)) is None else Counted(batch, found)


def count_loaded(samples: Sequence[Any], batch: Any) -> Count | None:
    """Like `count_collated`, for a loader. None if the batch counts as many as it has rows."""
    rows = count_samples(batch)
    if rows == len(samples) or not samples:
        return None
    count = count_collated(samples, batch) or Count(len(samples))
    if rows is None or count.is_blank:
        return count
    size = count.samples or 0
    if layout.is_listed(batch, size) and not layout.lists_fields(batch, samples):
        return Count(size)
    arrays = layout.arrays_of(batch)
    if layout.is_sequence_first(arrays, size) and not layout.keeps_rows(samples, arrays):
        return Count(size)
    if rows == 1 and layout.is_packed(samples, arrays):
        return Count(size)
    views, rest = divmod(rows, len(samples))
    if views and not rest and layout.stacked_from([*samples] * views, arrays):
        return Count(size, weight=rows)  # As for a batch whose views happen not to divide evenly.
    return None


def count_unseen(
    batch: Any, rows: int | None, stated_size: int | None, list_lengths: set[int]
) -> Count | None:
    """For a loader whose samples cannot be seen. None if its batch counts by its `rows`.

    `list_lengths` gathers the lengths of the loader's batches that are lists of like items.
    """
    if (listed := layout.count_images_and_targets(batch)) is not None:
        return Count(listed)
    if rows is None:
        return Count(None, is_blank=True) if layout.is_blank(batch) else None
    if rows == stated_size:
        return None
    if lists := layout.lists_in(batch)[1:] or [batch] * layout.is_list_of_like(batch):
        list_lengths.add(len(lists[0]))
        # A batch's fields never vary in number, and two items may well be inputs and targets.
        if len(list_lengths) > 1 or len(lists[0]) == stated_size != 2:
            return Count(rows, doubt="the loader's batch seems to be a list of samples")
    if (
        stated_size
        and stated_size > 1
        and layout.is_sequence_first(layout.arrays_of(batch), stated_size)
    ):
        is_short = rows < stated_size  # An epoch's last batch may be, with features of any size.
        return None if is_short else Count(rows, doubt="the loader's batch seems sequence-first")
    return None


class Before:
    """Owns a record of a batch as it was before the wrappers of `fetch_batch` got it."""

    def __init__(self, batch: Any, samples: int) -> None:
        self._samples = samples
        self._arrays = layout.arrays_of(batch)
        self._lists = [list(items) for items in layout.lists_in(batch) if len(items) == samples]
        self._is_listed = layout.is_listed(batch, samples) and count_samples(batch) != samples

    def count(self, batch: Any) -> Count | None:
        """None if `batch`, as the wrappers have returned it, counts as many samples as before."""
        samples, arrays = self._samples, layout.arrays_of(batch)
        if not arrays and layout.is_blank(batch):
            return Count(samples, is_blank=True)
        if self._is_listed:
            return self._count_listed(batch)
        for axis in (0, 1):
            old = {p: a for p, a in self._arrays.items() if a.shape[axis:][:1] == (samples,)}
            if old:
                return self._count_along(axis, old, arrays)
        return None

    def _count_listed(self, batch: Any) -> Count | None:
        lists = layout.lists_in(batch)[1:] or layout.lists_in(batch)
        if not lists or len(lists[0]) >= self._samples:
            return None
        places = layout.places_by_identity(lists[0], list(zip(*self._lists, strict=True)))
        return Count(len(lists[0]), places)

    def _count_along(
        self, axis: int, old: Mapping[Path, Array], arrays: Mapping[Path, Array]
    ) -> Count | None:
        samples = self._samples
        if all(a.shape[:2] == (samples, samples) for a in old.values()):
            return None  # Either dimension may be that of the samples.
        pairs = [(a, arrays[p]) for p, a in old.items() if p in arrays and arrays[p].ndim == a.ndim]
        sizes = {new.shape[axis] for _, new in pairs} or {a.shape[0] for a in arrays.values()}
        if len(sizes) != 1 or samples in sizes:
            return None
        size = sizes.pop()
        if size > samples and size % samples == 0:  # Each sample has several views.
            return None
        same_rows = [
            (a, new) for a, new in pairs if layout.row_shape(a, axis) == layout.row_shape(new, axis)
        ]
        if size < samples and (same_rows or size == 0):
            rows = max(same_rows, key=lambda pair: pair[0].ndim, default=None)
            return Count(size, layout.places_by_value(*rows) if rows and axis == 0 else None)
        is_transposed = any(a.shape[1:2] == (samples,) for a in arrays.values()) and axis == 0
        if size == 1 or is_transposed or (size > samples and not same_rows):
            return None
        doubt = f"a wrapper of fetch_batch has made {size} rows of {samples} samples"
        return Count(samples, doubt=doubt)
