"""`hookloop rollback`, for a run folder and for a prefix. Either counts as a launch."""

from pathlib import Path
from typing import IO

import attrs

from hookloop import ConfigError
from hookloop.kit import lock_run_folder
from hookloop_checkpoint._format import verify
from hookloop_checkpoint._history import History, next_launch
from hookloop_checkpoint._remote.choice import FolderRecord
from hookloop_checkpoint._remote.client import Client
from hookloop_checkpoint._remote.parts import Downloader
from hookloop_checkpoint._remote.prefix import Lease
from hookloop_checkpoint._remote.reading import candidates, connect, despite_pruning, read_run
from hookloop_checkpoint._remote.records import RunManifest, StoredCheckpoint
from hookloop_checkpoint._store import CheckpointStore


def roll_back_folder(run_dir: str, which: int | str) -> int:
    """It leaves the run's prefix alone, since the folder may be a copy. Returns the step."""
    store = CheckpointStore(Path(run_dir))
    # This refuses a wrong folder before a lock file is made in it.
    store.candidates(which)
    with _lock(run_dir):
        store.recover()
        step = verify(store.candidates(which)[0]).step
        launches = [manifest.launch for manifest in store.manifests().values()]
        # The oldest moves first, so that the run still resumes from its newest checkpoint if this
        # command is interrupted.
        for later, folder in reversed(store.folders().items()):
            if later > step:
                print(f"{folder.name} has moved to {store.set_aside(folder, 'rolled-back')}")
        if record := FolderRecord.read(store.path):
            number = next_launch(record.launch, record.rolled_back, *launches)
            attrs.evolve(record, rolled_back=number).write(store.path)
            print("The run's remote follows at this folder's next launch. Or roll back its URL.")
    return step


def _lock(run_dir: str) -> IO[str]:
    try:
        return lock_run_folder(run_dir)
    except ConfigError:  # its advice, to choose another folder, is meant for a new job
        raise ConfigError(f"{run_dir} is in use by a job. Stop that first.") from None


def roll_back_prefix(url: str, which: int | str) -> int:
    """It takes the prefix over, which stops a job that runs on it. Returns the step."""
    with connect(url) as client:
        step, moved = _roll_back(client, which)
    for later in moved:
        print(f"Step {later} is set aside. To undo that before the next launch, roll back to it.")
    return step


def _roll_back(client: Client, which: int | str) -> tuple[int, list[int]]:
    def verified() -> StoredCheckpoint:
        target = candidates(read_run(client), which, client.url)[0]
        Downloader(client).verify(target)
        return target

    target = despite_pruning(verified)
    step = target.manifest.step
    moved: list[int] = []

    def change(manifest: RunManifest) -> RunManifest:
        both = _undone(manifest)
        if not any(each.folder == target.folder for each in both.checkpoints):
            raise ConfigError(
                f"step {step} is no longer part of the run at {client.url}. To start from its "
                f"weights, use `hookloop export --checkpoint {step}` and init_from."
            )
        moved[:] = [later for later in sorted(manifest.manifests()) if later > step]
        later = [each for each in both.checkpoints if each.manifest.step > step]
        return attrs.evolve(
            both,
            rolled_back=manifest.launch,
            checkpoints=[each for each in both.checkpoints if each not in later],
            set_aside=[*both.set_aside, *later],
        )

    Lease(client, change)
    return step, moved


def _undone(manifest: RunManifest) -> RunManifest:
    """With the checkpoints that rollbacks have set aside, until a launch cuts the history."""
    history, newest = History(manifest.history), max(manifest.manifests(), default=-1)
    back = {
        each.manifest.step: each
        for each in manifest.set_aside
        if each.manifest.step > newest and history.includes(each.manifest)
    }
    return attrs.evolve(
        manifest,
        checkpoints=[*(back[step] for step in sorted(back, reverse=True)), *manifest.checkpoints],
        set_aside=[each for each in manifest.set_aside if each not in back.values()],
    )
