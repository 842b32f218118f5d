"""Checks every row of a source once, shares the rows among the splits, and reads them back."""

import hashlib
import json
import zlib
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, TypeAlias

import attrs
import numpy as np

from hookloop import ConfigError
from hookloop_hf._data.jsonl import JsonLinesFile, row_of
from hookloop_hf._data.parsing import Parsed, RowParser
from hookloop_hf._tokens.encoder import SampleEncoder, TokenizedSample
from hookloop_hf._tokens.records import LineError, Record

Part: TypeAlias = tuple[JsonLinesFile, Sequence[int]]
"""A file, and the indices of some of its rows."""

_SHOWN = 5


@attrs.define
class Tally:
    """Owns how many samples each sentence is true of, and the first of them."""

    counts: Counter[str] = attrs.field(factory=Counter)
    first_places: dict[str, str] = attrs.field(factory=dict)

    def add(self, sentences: list[str], place: str) -> None:
        for sentence in dict.fromkeys(sentences):
            self.counts[sentence] += 1
            self.first_places.setdefault(sentence, place)


class SourceDataset:
    """The samples of one source in one split, which are tokenized as they are asked for."""

    def __init__(
        self, parts: Sequence[Part], losses: Tally, parser: RowParser, encoder: SampleEncoder
    ) -> None:
        self.parts = parts
        self.losses = losses
        self._parser = parser
        self._encoder = encoder
        self._starts = [0, *accumulate(len(rows) for _, rows in parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> TokenizedSample:
        with self._placing_errors(index):
            return self._encoder.encode(self.record(index))

    def uncut(self, index: int) -> TokenizedSample:
        """The sample with all its tokens, however many it has."""
        with self._placing_errors(index):
            return self._encoder.encode_uncut(self.record(index))

    def record(self, index: int) -> Record:
        if (parsed := self._parser.parse(self._line(index))) is None:
            raise LineError(
                "`convert` kept this row at the launch, but now leaves it out. Have it decide by "
                "the row alone."
            )
        return parsed.record

    def row(self, index: int) -> dict[str, Any]:
        """The row as its file has it."""
        return row_of(self._line(index))

    def place(self, index: int) -> str:
        """The file and the line or row that a sample comes from."""
        file, row = self._locate(index)
        return file.place(row)

    def largest(self, count: int) -> list[int]:
        """The samples whose rows have the most bytes, from the largest down."""
        sizes = [file.sizes()[np.array(rows, np.int64)] for file, rows in self.parts]
        return [int(index) for index in np.argsort(-np.concatenate(sizes), kind="stable")[:count]]

    def _line(self, index: int) -> bytes:
        file, row = self._locate(index)
        [line] = file.lines([row])
        return line

    def _locate(self, index: int) -> tuple[JsonLinesFile, int]:
        part, at = locate(self._starts, index)
        file, rows = self.parts[part]
        return file, rows[at]

    @contextmanager
    def _placing_errors(self, index: int) -> Iterator[None]:
        try:
            yield
        except LineError as error:
            raise ConfigError(f"{self.place(index)}: {error}") from error.__cause__


@attrs.define
class BadRows:
    """Owns the count of the rows that cannot be samples, and what is wrong with the first few."""

    are_skipped: bool
    count: int = 0
    first: list[tuple[str, str]] = attrs.field(factory=list)

    def add(self, place: str, problem: str) -> None:
        self.count += 1
        if self.count <= _SHOWN:
            self.first.append((place, problem))

    @property
    def are_too_many(self) -> bool:
        return self.count == _SHOWN and not self.are_skipped

    def error(self, *, among_good: bool) -> ConfigError:
        lines, before = [], None
        for place, problem in self.first:
            lines.append(f"{place}: {'the same.' if problem == before else problem}")
            before = problem
        closing = ["Later lines were not read."] if self.are_too_many else []
        if among_good:
            closing.append("To leave such rows out, set `skip_bad_rows: true` in the source.")
        return ConfigError(*lines, " ".join(closing)) if closing else ConfigError(*lines)


@attrs.frozen
class Scan:
    """What one pass over some rows has found."""

    splits: dict[str, SourceDataset]
    checksums: list[int]
    """One for each file, and one for what the source's function made of them, if it has one."""
    left_out: int
    """How many rows the source's function has left out."""
    bad: BadRows
    columns: set[str]


def scan(
    parts: Sequence[Part],
    parser: RowParser,
    encoder: SampleEncoder,
    split: str,
    shares: Mapping[str, float],
    *,
    skip_bad_rows: bool = False,
) -> Scan:
    """Reads all rows, so that a bad one fails now and not hours into the run.

    They go to `split`, less the `shares` that "val" and "test" take of them.
    """
    rows = {name: [array("I") for _ in parts] for name in (split, *shares)}
    losses = {name: Tally() for name in rows}
    columns: set[str] = set()
    checksum = kept = 0
    nearest = dict.fromkeys(shares, 1.0)
    bad = BadRows(skip_bad_rows)
    for part, row, parsed, lost in _checked(parts, parser, encoder, bad):
        goes_to = split
        if shares or parser.convert is not None:
            content = json.dumps(parsed.sample, sort_keys=True).encode()
            checksum = zlib.crc32(content, checksum)
            for name, draw in _draws(content).items():
                if name in shares:
                    nearest[name] = min(nearest[name], draw)
                    goes_to = name if draw <= shares[name] else goes_to
        rows[goes_to][part].append(row)
        if lost:
            losses[goes_to].add(lost, parts[part][0].place(row))
        columns.update(parsed.columns)
        kept += 1
    if bad.count and not (skip_bad_rows and kept):
        raise bad.error(among_good=kept > 0)

    # A share that misses all of a few samples grows until it has one.
    if kept and (grown := {name: draw for name, draw in nearest.items() if draw > shares[name]}):
        return scan(parts, parser, encoder, split, {**shares, **grown}, skip_bad_rows=skip_bad_rows)

    files = [file for file, _ in parts]
    return Scan(
        splits={
            name: SourceDataset([*zip(files, found, strict=True)], losses[name], parser, encoder)
            for name, found in rows.items()
        },
        checksums=[file.checksum() for file in files] + [checksum] * (parser.convert is not None),
        left_out=sum(len(indices) for _, indices in parts) - kept - bad.count,
        bad=bad,
        columns=columns,
    )


def _checked(
    parts: Sequence[Part], parser: RowParser, encoder: SampleEncoder, bad: BadRows
) -> Iterator[tuple[int, int, Parsed, list[str]]]:
    """Yields each sample with its part, its row and what it loses. Bad rows go to `bad`."""
    for part, (file, rows) in enumerate(parts):
        for row, line in zip(rows, file.lines(rows), strict=True):
            try:
                if (parsed := parser.parse(line)) is not None:
                    yield part, row, parsed, parsed.losses + encoder.check(parsed.record)
            except LineError as error:
                bad.add(file.place(row), str(error))
                if bad.are_too_many:
                    return


def _draws(content: bytes) -> dict[str, float]:
    """For each held-out split, the least share that would take a sample.

    Its content alone decides, so its copies go with it and other rows do not move it. The two
    shares lie at opposite ends, so that changing one leaves the other as it is.
    """
    draw = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) / 2**64
    return {"val": draw, "test": 1 - draw}


def locate(starts: Sequence[int], index: int) -> tuple[int, int]:
    """Which of the runs that begin at `starts` has the item `index`, and where in it."""
    index = range(starts[-1])[index]
    part = bisect_right(starts, index) - 1
    return part, index - starts[part]
