"""The stand-in's streams. All work is done at once, so they only check that it is ordered."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hookloop.testing._stand_in.memory import NAME, notes_on


class Stream(torch.Stream):
    """Owns the count of the tensors made on it, and how many of the others' it has waited for."""

    def __new__(cls, device: object = None) -> "Stream":
        return super().__new__(cls, NAME)

    def __init__(self, device: object = None) -> None:
        self.made = 0
        self.waited_for: dict[int, int] = {}

    def wait_stream(self, stream: "Stream") -> None:  # type: ignore[override]
        self.waited_for[id(stream)] = stream.made

    def query(self) -> bool:
        return True


class Streams:
    """Owns the current stream, and the rules for a tensor that was made on a side stream."""

    def __init__(self) -> None:
        self._default = self._current = Stream()

    def current(self, device: object = None) -> Stream:
        return self._current

    @contextmanager
    def using(self, stream: Stream) -> Iterator[None]:
        before, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = before

    def note_made(self, tensor: Tensor) -> None:
        if (stream := self._current) is not self._default:
            stream.made += 1
            notes_on(tensor)["origin"] = stream, stream.made

    def record(self, tensor: Tensor, _stream: object) -> None:
        notes_on(tensor)["is_recorded"] = True

    def check_use(self, tensor: Tensor) -> None:
        notes = notes_on(tensor)
        stream, number = notes.get("origin", (self._current, 0))
        if stream is self._current:
            return
        if self._current.waited_for.get(id(stream), 0) < number:
            raise RuntimeError("a tensor from another stream is used before wait_stream.")
        if "is_recorded" not in notes:
            raise RuntimeError("a tensor from another stream is used without record_stream.")
