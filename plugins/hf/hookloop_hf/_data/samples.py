"""Checks every row of a source once, shares the rows among the splits, and reads them back."""

import copy
import hashlib
import json
import sys
import zlib
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TypeAlias

import attrs

from hookloop import ConfigError
from hookloop_hf._data.jsonl import JsonLinesFile
from hookloop_hf._data.parsing import Parsed, RowParser
from hookloop_hf._tokens.encoder import SampleEncoder, TokenizedSample
from hookloop_hf._tokens.records import LineError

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
        return self._encode(index, self._encoder)

    def uncut(self, index: int) -> TokenizedSample:
        """The sample with all its tokens, however many it has."""
        encoder = copy.copy(self._encoder)
        encoder.max_length = sys.maxsize
        return self._encode(index, encoder)

    def _encode(self, index: int, encoder: SampleEncoder) -> TokenizedSample:
        file, row = self._row(index)
        [line] = file.lines([row])
        try:
            if (parsed := self._parser.parse(line)) is None:
                raise LineError(
                    "`convert` kept this row at the launch, but now leaves it out. Have it decide "
                    "by the row alone."
                )
            return encoder.encode(parsed.record)
        except LineError as error:
            raise ConfigError(f"{file.place(row)}: {error}") from error.__cause__

    def place(self, index: int) -> str:
        """The file and the line or row that a sample comes from."""
        file, row = self._row(index)
        return file.place(row)

    def _row(self, index: int) -> tuple[JsonLinesFile, int]:
        part, at = locate(self._starts, index)
        file, rows = self.parts[part]
        return file, rows[at]


@attrs.frozen
class Scan:
    """What one pass over some rows has found."""

    splits: dict[str, SourceDataset]
    checksums: list[int]
    """One for each file, and one for what the source's function made of them, if it has one."""
    left_out: int
    columns: set[str]


def scan(
    parts: Sequence[Part],
    parser: RowParser,
    encoder: SampleEncoder,
    split: str,
    shares: Mapping[str, float],
) -> Scan:
    """Reads all rows, so that a bad one fails now and not hours into the run.

    They go to `split`, less the `shares` that "val" and "test" take of them.
    """
    rows = {name: [array("I") for _ in parts] for name in (split, *shares)}
    losses = {name: Tally() for name in rows}
    columns: set[str] = set()
    checksum = kept = 0
    nearest = dict.fromkeys(shares, 1.0)
    for part, row, parsed, lost in _checked(parts, parser, encoder):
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

    # A share that misses all of a few samples grows until it has one.
    if kept and (grown := {name: draw for name, draw in nearest.items() if draw > shares[name]}):
        return scan(parts, parser, encoder, split, {**shares, **grown})

    files = [file for file, _ in parts]
    return Scan(
        splits={
            name: SourceDataset([*zip(files, found, strict=True)], losses[name], parser, encoder)
            for name, found in rows.items()
        },
        checksums=[file.checksum() for file in files] + [checksum] * (parser.convert is not None),
        left_out=sum(len(indices) for _, indices in parts) - kept,
        columns=columns,
    )


def _checked(
    parts: Sequence[Part], parser: RowParser, encoder: SampleEncoder
) -> Iterator[tuple[int, int, Parsed, list[str]]]:
    """Yields each sample with its part, its row and what it loses, and then names the bad rows."""
    problems = []
    for part, (file, rows) in enumerate(parts):
        for row, line in zip(rows, file.lines(rows), strict=True):
            try:
                if (parsed := parser.parse(line)) is not None:
                    yield part, row, parsed, parsed.losses + encoder.check(parsed.record)
            except LineError as error:
                problems.append(f"{file.place(row)}: {error}")
                if len(problems) == _SHOWN:
                    raise ConfigError(*problems, "Later lines were not read.") from None
    if problems:
        raise ConfigError(*problems)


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
