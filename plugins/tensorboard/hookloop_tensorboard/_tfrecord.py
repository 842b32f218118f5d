"""The framing of an event file: each event comes after its length, and each has a checksum.

TensorBoard's own writer computes checksums in Python, byte by byte, and needs a thread.
"""

import struct
from collections.abc import Iterator
from typing import BinaryIO

import google_crc32c

from hookloop_tensorboard._protos import Event

_LENGTH = struct.Struct("<Q")


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def framed(event: Event) -> bytes:
    data = event.SerializeToString()
    length = _LENGTH.pack(len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def read(file: BinaryIO) -> Iterator[tuple[Event, int]]:
    """Each event with the offset of its end, as far as the first that is torn or damaged."""
    while _checksum(length := file.read(_LENGTH.size)) == file.read(4):
        data = file.read(*_LENGTH.unpack(length))
        if _checksum(data) != file.read(4):
            return
        yield Event.FromString(data), file.tell()
