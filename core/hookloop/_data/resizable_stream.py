"""A stream whose step can be cut into batches again, for `train.micro_batch_size: auto`."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from hookloop._data.nested import copy_of
from hookloop._data.randomness import derive_seed, seed_host
from hookloop._data.source import Cursor, LoadedBatch
from hookloop._data.stream import Collated, Reader, Share, Stream

_STEPS_KEPT = 2
"""The step under way, and the one that is read ahead."""


class ResizableStream(Stream):
    """Owns the samples of the latest steps, since a stream may not give them a second time.

    Workers keep nothing. They have read copies of the stream, so new workers can start from the
    cursor, as they do on a resume.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.can_repeat = True
        """False once the stream or the collate function has raised, which loses samples."""
        self._unread: Iterator[Share] = iter(())
        self._taken: tuple[list[Any], int] = [], 0
        """The samples that were last cut into batches, and their step's seed."""
        self._kept: deque[tuple[Share, list[Any], int]] = deque(maxlen=_STEPS_KEPT)

    def resize(self, batch_size: int) -> None:
        self.batching = self.batching.shrunk_to(batch_size)

    def largest_batch(self, cursor: Cursor) -> int:
        batching = self.batching
        share = batching.share(batching.size_at(batching.steps_done()), rank=0)
        return min(batching.batch_size, len(share))

    def batches_of(self, samples: list[Any], seed: int) -> list[Collated]:
        """The batches are the same whether or not the samples have been cut before."""
        seed_host(derive_seed(seed, "collate"))
        if self.batching.workers:
            return super().batches_of(samples, seed)
        self._taken = samples, seed
        return super().batches_of(copy_of(samples), seed)

    def batches(self, epoch: int, cursor: Cursor) -> Generator[LoadedBatch, None, None]:
        self.set_epoch(epoch)
        self._kept.clear()
        if not self.batching.workers:
            self._unread = self._keeping(Reader(self, epoch, cursor))
        yield from self.again(epoch, cursor)

    def _keeping(self, reader: Reader) -> Iterator[Share]:
        try:
            for share in filter(None, reader):
                self._kept.append((share._replace(batches=[]), *self._taken))
                yield share
        except Exception:
            self.can_repeat = False
            raise

    def again(self, epoch: int, cursor: Cursor) -> Generator[LoadedBatch, None, None]:
        if self.batching.workers:
            return self.read(epoch, cursor)
        done = sum(reader["steps"] for reader in cursor.get("readers", {}).values())
        kept = (
            share._replace(batches=self.batches_of(samples, seed))
            for share, samples, seed in list(self._kept)
            if share.progress["steps"] > done
        )
        return self.cut(itertools.chain(kept, self._unread), cursor)
