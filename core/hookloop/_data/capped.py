"""The first samples of an evaluation's data, for `eval.max_samples`."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from hookloop._data.loader import Loader
from hookloop._data.source import Batching, Cursor, LoadedBatch, announce_epoch


def capped(dataset: Any, batching: Batching) -> Any:
    """An indexable dataset or a stream, cut off after `batching.max_samples` over all ranks."""
    if batching.max_samples is None:
        return dataset
    if isinstance(dataset, IterableDataset):
        return _StartOfStream(dataset, _share(batching))
    return _StartOfDataset(dataset, batching.max_samples)


def _share(batching: Batching) -> int:
    """Data that deals its samples to the ranks in turn then gives the same ones on any number."""
    return len(range(batching.rank, batching.max_samples or 0, batching.world_size))


class _StartOfDataset:
    """Owns the length at which an indexable dataset is cut off."""

    def __init__(self, dataset: Any, samples: int) -> None:
        self._dataset = dataset
        self._samples = samples

    def __len__(self) -> int:
        return min(self._samples, len(self._dataset))

    def __getitem__(self, index: int) -> Any:
        return self._dataset[index]

    @property
    def __getitems__(self) -> Any:
        return getattr(self._dataset, "__getitems__", None)

    def set_epoch(self, epoch: int) -> None:
        announce_epoch(epoch, self._dataset)


class _StartOfStream(IterableDataset[Any]):
    """Owns the number of samples that this rank's workers take from a stream between them."""

    def __init__(self, stream: Any, samples: int) -> None:
        self._stream = stream
        self._samples = samples

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        reader, readers = (worker.id, worker.num_workers) if worker else (0, 1)
        return itertools.islice(self._stream, len(range(reader, self._samples, readers)))

    def set_epoch(self, epoch: int) -> None:
        announce_epoch(epoch, self._stream)


class CappedLoader(Loader):
    """Owns a loader that ends with the batch in which this rank's share of the cap is reached."""

    def batches(self, epoch: int, cursor: Cursor) -> Generator[LoadedBatch, None, None]:
        left = _share(self._batching)
        with closing(super().batches(epoch, cursor)) as batches:
            for batch in batches:
                samples = batch.size.samples if batch.size else batch.samples
                left -= self._batching.batch_size if samples is None else samples
                if left <= 0:
                    yield batch._replace(ends_step=True, ends_epoch=True)
                    return
                yield batch
