"""Which checkpoints the job's own folders hold between them, and which rank uploads each file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import attrs

from hookloop import Run
from hookloop_checkpoint._format import (
    FINAL,
    MANIFEST,
    SHARED,
    SUMS,
    CheckpointError,
    Manifest,
    read_manifest,
    read_sums,
)
from hookloop_checkpoint._ranks import gather_results
from hookloop_checkpoint._store import CheckpointStore


def manifest_in(folder: Path) -> Manifest | None:
    with suppress(CheckpointError, FileNotFoundError):  # A save may be replacing or pruning it.
        return read_manifest(folder)
    return None


def upload_name(manifest: Manifest, *, is_final: bool = False) -> str:
    return f"step-{manifest.step:08d}-{manifest.identity}{'-final' * is_final}"


def writer_of(file: str) -> int:
    """The rank that wrote a checkpoint's file."""
    return int(match[1]) if (match := re.match(r"rank-([0-9]+)\.", file)) else 0


def _contents(store: CheckpointStore) -> Iterator[tuple[str, tuple[Manifest, list[str]]]]:
    for folder in store.folders().values():
        for path in (folder, folder / FINAL):
            if manifest := manifest_in(path):
                files = list(read_sums(path / SUMS))
                yield upload_name(manifest, is_final=path != folder), (manifest, files)


@attrs.frozen
class Inventory:
    """Owns the record of what earlier launches have left in the folders of this job's nodes."""

    manifests: dict[int, Manifest]
    """The checkpoints that lack no node's part, and that the logs in rank 0's folder reach."""
    incomplete: set[str]
    """The upload names of the checkpoints that lack a node's part."""
    _moved: dict[tuple[str, str], int]
    """By upload name and file, the rank that has it in the place of its writer."""
    _world_size: int

    @classmethod
    def take(cls, run: Run, store: CheckpointStore, peers: Sequence[int]) -> "Inventory":
        """Every rank must call it."""
        is_first = run.rank == peers[0]
        contents = gather_results(run, lambda: dict(_contents(store)) if is_first else {})
        first_of = run.all_gather(peers[0])
        manifests, incomplete, moved = {}, set(), {}
        for name, (manifest, files) in contents[0].items():
            holders: dict[str, list[int]] = {file: [] for file in (MANIFEST, *manifest.files())}
            for rank, content in enumerate(contents):
                for file in holders.keys() & set(content[name][1] if name in content else ()):
                    holders[file].append(rank)
            for file, ranks in holders.items():
                if not ranks:
                    incomplete.add(name)
                elif first_of[writer_of(file) % run.world_size] not in ranks:
                    moved[name, file] = ranks[0]
            # Without the shared state, this was another rank's folder, which got no metrics.
            has_logs = f"{SHARED}.json" in files
            if has_logs and name == upload_name(manifest) and name not in incomplete:
                manifests[manifest.step] = manifest
        return cls(manifests, incomplete, moved, run.world_size)

    def files_of(self, rank: int, name: str, manifest: Manifest) -> list[str]:
        """Those that `rank` uploads, of this launch's checkpoint or of an earlier one's."""
        return [
            file
            for file in (MANIFEST, *manifest.files())
            if self._moved.get((name, file), writer_of(file) % self._world_size) == rank
        ]
