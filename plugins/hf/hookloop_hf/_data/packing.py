"""Plain text, cut into rows of the full length."""

import math
import tempfile

import attrs
import numpy as np

from hookloop import ConfigError
from hookloop_hf._data.samples import SourceDataset
from hookloop_hf._tokens.encoder import NO_LABEL, TokenizedSample


@attrs.frozen
class PackedRow(TokenizedSample):
    """Pieces of texts end to end, none of which is to see another."""

    lengths: tuple[int, ...]


class PackedText:
    """Owns the tokens of a source's texts, end to end in a temporary file.

    Each row begins with the last token of the row before, as nothing in a row can predict its
    first. So every token that would be a target in its whole text is one in exactly one row.
    """

    def __init__(self, texts: SourceDataset, width: int) -> None:
        self._width = width
        self._starts = np.zeros(len(texts) + 1, np.int64)
        # The file has no name, so it goes with the process however that ends.
        with tempfile.TemporaryFile() as file:
            for index in range(len(texts)):
                text = texts.uncut(index)
                if text.labels[1:] != text.ids[1:]:
                    raise ConfigError(
                        f"{texts.place(index)}: only plain text can be cut into rows, and this has "
                        "a prompt. Leave out `pack`, or give the sample a source of its own."
                    )
                file.write(np.array(text.ids, np.int32).data)
                self._starts[index + 1] = self._starts[index] + len(text.ids)
            file.flush()
            self._ids = np.memmap(file, np.int32, "r")

    def __len__(self) -> int:
        return max(1, math.ceil((len(self._ids) - 1) / (self._width - 1)))

    def __getitem__(self, index: int) -> PackedRow:
        start = range(len(self))[index] * (self._width - 1)
        ids = self._ids[start : start + self._width].tolist()
        first, stop = self._starts.searchsorted([start + 1, start + len(ids)])
        cuts, labels = [0, *(self._starts[first:stop] - start).tolist()], list(ids)
        for cut in cuts:
            labels[cut] = NO_LABEL
        return PackedRow(ids, labels, False, tuple(np.diff([*cuts, len(ids)]).tolist()))
