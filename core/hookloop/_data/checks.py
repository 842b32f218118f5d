"""Warns where data that shards or resumes by itself has not done so."""

import logging
from collections.abc import Sequence
from typing import Any

from hookloop._data.nested import count_samples, fingerprint
from hookloop._data.source import LoadedBatch, Source
from hookloop._distributed.topology import Topology

logger = logging.getLogger("hookloop")

Description = tuple[int | None, int]
"""A batch's number of samples and its checksum."""


class DataChecks:
    """Owns the checksums against which a launch's first batches of one split are compared."""

    def __init__(self, split: str, source: Source, topology: Topology) -> None:
        self.pending = source.readers > 1
        """Whether `look_at` wants to see the next batch."""
        self._split = split
        self._source = source
        self._topology = topology
        self._expected: Description | None = None
        self._first_marks: list[int] | None = [] if source.readers > 1 else None
        self._warned_of_repeats = False

    def describe_next(self, batch: Any) -> Description | None:
        return None if batch is None else (count_samples(batch), fingerprint(batch))

    def expect_next(self, description: Description | None) -> None:
        """Takes what `describe_next` said before the run was interrupted."""
        self._expected = description
        self.pending |= description is not None

    def look_at(self, batch: LoadedBatch) -> None:
        if self._expected is not None:
            self._compare_with_expected(batch.data, *self._expected)
        if self._first_marks is not None:
            self._compare_workers(self._first_marks, batch)
        self._expected, self.pending = None, self._first_marks is not None

    def _compare_with_expected(self, data: Any, samples: int | None, checksum: int) -> None:
        if count_samples(data) == samples and fingerprint(data) != checksum:
            logger.warning(
                "the training data has not resumed where it stopped: its next batch is another "
                "than before. Let its order follow from set_epoch, or give it a whole state_dict."
            )

    def compare_ranks(self, marks: Sequence[int | None]) -> None:
        marks = [mark for mark in marks if mark]  # A batch that cannot be looked into has none.
        if len(set(marks)) < len(marks) and self._source.shards_itself:
            self._warn_of_repeats("rank", "run.rank and run.world_size")

    def _compare_workers(self, marks: list[int], batch: LoadedBatch) -> None:
        """By the start of the second step, a second worker has had its turn."""
        if (mark := fingerprint(batch.data)) and mark in marks:
            self._warn_of_repeats("worker", "torch.utils.data.get_worker_info()")
        marks.append(mark)
        if len(marks) > self._source.passes({})[0] or batch.ends_epoch:
            self._first_marks = None

    def _warn_of_repeats(self, reader: str, means: str) -> None:
        if self._topology.rank == 0 and not self._warned_of_repeats:
            self._warned_of_repeats = True
            logger.warning(
                f"two {reader}s got the same first batch of '%s', so its samples count more than "
                f"once. A stream or a loader must give each {reader} its own, by {means}.",
                self._split,
            )
