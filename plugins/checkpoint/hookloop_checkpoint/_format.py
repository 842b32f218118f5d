"""One checkpoint folder: its files, its manifest and its checksums (docs/checkpoint-format.md)."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from hookloop import ConfigError

FORMAT = 1

FOLDER_NAME = re.compile(r"step-([0-9]{8,})(\.old)?")
MANIFEST, SUMS, SHARED = "checkpoint.json", "SHA256SUMS", "state"
FINAL = "final"
"""The subfolder for the weights that `on_train_end` left. It is laid out as a checkpoint is."""
TENSOR_TAG = "$tensor"

# Only these errors mean that a file is gone. Any other OSError may be a passing fault of the file
# system, and does not show that the checkpoint is damaged.
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class CheckpointError(Exception):
    """A checkpoint is torn, truncated or altered."""


def rank_part(rank: int) -> str:
    return f"rank-{rank:05d}"


@attrs.frozen(kw_only=True)
class Manifest:
    """What checkpoint.json holds: a checkpoint's step, ranks, run and metrics."""

    format: int = FORMAT
    step: int
    world_size: int
    run: str
    saved_at: str
    metrics: dict[str, float]
    best: dict[str, str] | None
    after_failure: bool = False
    nonfinite: list[str] | None = None
    """The weights that have turned NaN or infinite. It is None if the writer did not look."""
    launch: int = 0
    """The number of the launch that saved it. A later launch has a higher one."""
    serial: int = 0
    """Which of that launch's saves it was."""
    earlier: list[list[int]] = attrs.field(factory=list)
    """The launches that led to that one, each with the step at which it was carried on."""

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Manifest":
        return cls(**{name: fields[name] for name in fields.keys() & attrs.fields_dict(cls)})

    @property
    def order(self) -> tuple[int, int, int]:
        """Of two saves, the later has the higher."""
        return self.launch, self.step, self.serial

    @property
    def identity(self) -> str:
        """The same on every node that has a part of this save, and in every copy."""
        text = f"{self.run} {self.order} {'' if self.launch else self.saved_at}"
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    @property
    def is_regular(self) -> bool:
        """Whether it is sound enough to take the place of an earlier checkpoint."""
        return not self.after_failure and not self.nonfinite

    def files(self) -> list[str]:
        """The names of the files that hold the state."""
        parts = [SHARED, *map(rank_part, range(self.world_size))]
        return [f"{part}.{kind}" for kind in ("safetensors", "json") for part in parts]


def read_manifest(folder: Path) -> Manifest:
    # The checksum comes first, or one flipped bit could pass for a newer format.
    _check(folder, [MANIFEST])
    fields = json.loads((folder / MANIFEST).read_bytes())
    if fields["format"] > FORMAT:
        raise ConfigError(
            f"{folder} has format {fields['format']}, and this hookloop-checkpoint reads up to "
            f"{FORMAT}. Upgrade to open it."
        )
    if (named := FOLDER_NAME.fullmatch(folder.name)) and int(named[1]) != fields["step"]:
        raise CheckpointError(f"{folder / MANIFEST} is of step {fields['step']}, unlike its folder")
    return Manifest.from_fields(fields)


def verify(folder: Path, share: slice = slice(None)) -> Manifest:
    """Checks the files against their checksums: all, or one rank's `share` of them."""
    manifest = read_manifest(folder)
    _check(folder, manifest.files()[share])
    return manifest


def _check(folder: Path, names: Iterable[str]) -> None:
    path = folder / SUMS
    try:
        sums = read_sums(path)
        for name in names:
            path = folder / name
            if name not in sums:
                raise CheckpointError(
                    f"{folder / SUMS} has no line for {name}. If each node has a folder of its "
                    "own, only the run's `remote` has all of a checkpoint"
                )
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != sums[name]:
                    raise CheckpointError(f"{path} does not match its checksum in {SUMS}")
    except _ABSENT:
        raise CheckpointError(f"{path} is missing") from None


def read_sums(path: Path) -> dict[str, str]:
    text = path.read_bytes().decode(errors="replace")
    if not re.fullmatch(r"([0-9a-f]{64}  \S+\n)+", text):
        raise CheckpointError(f"{path} is no list of checksums")
    return {line[66:]: line[:64] for line in text.splitlines()}


def write_sums(path: Path, sums: Mapping[str, str]) -> None:
    write_file(path, [f"{digest}  {name}\n".encode() for name, digest in sums.items()])


def to_json(value: Any, indent: int | None = None) -> bytes:
    return json.dumps(value, allow_nan=False, indent=indent).encode() + b"\n"


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> str:
    """Writes and syncs a file, and returns the checksum of what it was given."""
    digest = hashlib.sha256()
    try:
        with path.open("wb") as file:
            for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno is not None:
            error.filename = str(path)  # a failed write names no file
        raise
    return digest.hexdigest()


def sync(path: Path) -> None:
    """Makes a file's content, or a folder's list of names, survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
