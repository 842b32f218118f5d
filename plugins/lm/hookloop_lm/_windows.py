"""Cuts a range of tokens into samples of (inputs, targets)."""

import math
from typing import TypeAlias

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hookloop_lm._token_files import TokenFiles
from hookloop_lm._vocabulary import Ids

NO_TARGET = -100

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@attrs.frozen(eq=False)
class TokenRange:
    """The tokens of one split."""

    tokens: Ids | TokenFiles
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def read(self, offset: int, count: int) -> Tensor:
        start = self.start + offset
        return torch.from_numpy(self.tokens[start : min(start + count, self.stop)].astype(np.int64))


Sample: TypeAlias = tuple[Tensor, Tensor]


@attrs.define(eq=False)
class TrainingWindows:
    """Whole windows, end to end. Each epoch cuts them at other places.

    Nothing is drawn at random, so micro-batches and ranks do not change what a step sees.
    """

    _tokens: TokenRange
    _context: int
    _shift: int = 0

    def __len__(self) -> int:
        # One window is left out, to leave room for each epoch's shift.
        return max(1, len(self._tokens) // self._context - 1)

    def set_epoch(self, epoch: int) -> None:
        shifts = len(self._tokens) - len(self) * self._context
        # Multiples of the golden ratio spread evenly, however many epochs there are.
        self._shift = int(epoch * _GOLDEN_RATIO % 1 * shifts)

    def __getitem__(self, index: int) -> Sample:
        offset = self._shift + range(len(self))[index] * self._context
        window = self._tokens.read(offset, self._context + 1)
        return window[:-1], window[1:]


@attrs.frozen(eq=False)
class ValidationWindows:
    """Every token after the first is a target once. The last window is padded."""

    _tokens: TokenRange
    _context: int

    def __len__(self) -> int:
        return math.ceil((len(self._tokens) - 1) / self._context)

    def __getitem__(self, index: int) -> Sample:
        window = self._tokens.read(range(len(self))[index] * self._context, self._context + 1)
        padding = (0, self._context + 1 - len(window))
        inputs, targets = window[:-1], window[1:]
        return functional.pad(inputs, padding), functional.pad(targets, padding, value=NO_TARGET)
