"""What is written under a prefix besides the files' bytes, and how it is sealed against damage."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import attrs

from hookloop import ConfigError
from hookloop_checkpoint._format import CheckpointError, Manifest

FORMAT = 1


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def seal(record: object) -> bytes:
    """Two lines: the record as JSON, and the checksum of that line."""
    line = json.dumps({"format": FORMAT, "record": record}, default=attrs.asdict).encode()
    return b"%s\n%s\n" % (line, sha256(line).encode())


def unseal(data: bytes, source: str) -> Any:
    line, _, checksum = data.partition(b"\n")
    if checksum != f"{sha256(line)}\n".encode():
        raise CheckpointError(f"{source} does not match its checksum")
    if (sealed := json.loads(line))["format"] > FORMAT:
        raise ConfigError(
            f"{source} was written by a newer hookloop-checkpoint. Upgrade to open it."
        )
    return sealed["record"]


@attrs.frozen
class StoredFile:
    """One file, as the objects that hold its parts."""

    size: int
    part_size: int
    sha256: str
    parts: list[list[str]]
    """The key and the checksum of each part, in order."""


Files = dict[str, StoredFile]


def files_from(record: dict[str, Any]) -> Files:
    """A name must not lead out of the folder that its file is fetched into."""
    for name in record:
        if {"", ".", ".."} & {*name.split("/")}:
            raise CheckpointError(f"{name!r} is no name of a file in a run")
    return {name: StoredFile(**fields) for name, fields in record.items()}


@attrs.frozen
class StoredCheckpoint:
    """One checkpoint under a prefix, or one checkpoint's final weights."""

    manifest: Manifest
    folder: str
    """The start of its objects' keys."""
    final: "StoredCheckpoint | None" = None

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "StoredCheckpoint":
        final = record["final"] and cls.from_record(record["final"])
        return cls(Manifest.from_fields(record["manifest"]), record["folder"], final)

    @property
    def listing(self) -> str:
        """The key of the record of its files."""
        return f"{self.folder}/files"


@attrs.frozen(kw_only=True)
class RunManifest:
    """All that a prefix holds at one moment. An object that it does not name counts for nothing."""

    number: int = 0
    """Each manifest has the number after the last one's. An empty prefix has 0."""
    run: str | None = None
    launch: int = 0
    """The launch or the rollback that holds the prefix."""
    holder: str = ""
    """Its host and a random token, which tells apart two that took the same number."""
    rolled_back: int = 0
    """The number of the latest rollback."""
    history: list[list[int]] = attrs.field(factory=list)
    """That of the newest checkpoint."""
    checkpoints: list[StoredCheckpoint] = attrs.field(factory=list)
    """The newest comes first."""
    set_aside: list[StoredCheckpoint] = attrs.field(factory=list)
    logs: Files = attrs.field(factory=dict)
    """The other files of the run folder."""
    logs_launch: int = 0
    """The launch that uploaded them."""
    finished_at: int | None = None

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "RunManifest":
        fields = {name: record[name] for name in record.keys() & attrs.fields_dict(cls)}
        for name in ("checkpoints", "set_aside"):
            fields[name] = list(map(StoredCheckpoint.from_record, record[name]))
        fields["logs"] = files_from(record["logs"])
        return cls(**fields)

    def manifests(self) -> dict[int, Manifest]:
        return {each.manifest.step: each.manifest for each in self.checkpoints}

    def find(self, save: str) -> StoredCheckpoint | None:
        return next((each for each in self.checkpoints if each.manifest.identity == save), None)

    def places(self) -> Iterator[str]:
        """The folders of its checkpoints, and the keys of its logs."""
        for each in (*self.checkpoints, *self.set_aside):
            yield each.folder
            if each.final:
                yield each.final.folder
        for file in self.logs.values():
            yield from (key for key, _ in file.parts)
