"""Damaged files, a full disk, and trouble that only looks like damage."""

import errno
import hashlib
import os
import resource
import shutil
from pathlib import Path

import pytest

import support
from hookloop import ConfigError
from hookloop_checkpoint import CheckpointError, load

FILES = [
    "SHA256SUMS",
    "checkpoint.json",
    "state.json",
    "state.safetensors",
    "rank-00000.json",
    "rank-00000.safetensors",
]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("harm", ["flipped", "truncated", "emptied", "lengthened", "deleted"])
def test_a_damaged_file_is_named_set_aside_and_passed_over(job, flip, caplog, name, harm):
    job.train(every=1, pause_at=5)
    path = job.folder(5) / name
    {
        "flipped": lambda: flip(path),
        "truncated": lambda: os.truncate(path, path.stat().st_size - 1),
        "emptied": lambda: os.truncate(path, 0),
        "lengthened": lambda: path.write_bytes(path.read_bytes() + b"\n"),
        "deleted": path.unlink,
    }[harm]()
    damaged = contents(job.folder(5))
    assert job.ends_as_if_unbroken(every=1) == 4
    warning = next(message for message in caplog.messages if "damaged checkpoint" in message)
    assert name in warning
    assert str(job.folder(5)) in warning
    assert contents(job.dir / "checkpoints/set-aside/step-00000005-damaged-1") == damaged


@pytest.mark.parametrize("name", ["SHA256SUMS", "checkpoint.json"])
def test_no_byte_of_the_files_that_describe_the_others_goes_unchecked(job, flip, name):
    job.train(pause_at=1)
    path = job.folder(1) / name
    for at in range(path.stat().st_size):
        flip(path, at)
        with pytest.raises(CheckpointError):
            load(job.dir)
        flip(path, at)
    assert load(job.dir)["step"] == 1


def test_an_empty_folder_and_a_renamed_one_are_passed_over_too(job):
    job.train(every=1, pause_at=3)
    job.folder(9).mkdir()
    job.folder(3).rename(job.folder(8))
    assert job.ends_as_if_unbroken() == 2


def test_if_all_are_bad_it_fails_every_time_and_touches_nothing(job, flip):
    job.train(every=2, pause_at=5)
    for step in (2, 4, 5):
        flip(job.folder(step) / "state.safetensors")
    before = contents(job.dir)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"(?s)00005/state.*00004/state.*00002/state"):
            job.train(init_from=Path("never looked at"))
    changed = {path.name for path, _ in contents(job.dir).items() ^ before.items()}
    assert changed == {".launch", "warnings.jsonl"}
    flip(job.folder(4) / "state.safetensors")
    assert job.ends_as_if_unbroken() == 4


def test_a_read_error_is_no_damage(job, monkeypatch):
    job.train(every=1, pause_at=3)
    real = Path.open

    def flaky(path, *args, **kwargs):
        if path == job.folder(3) / "state.json":
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(path, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", flaky)
        with pytest.raises(OSError, match="Stale"):
            job.train()
    assert job.ends_as_if_unbroken() == 3


def test_a_link_to_a_missing_disk_is_no_reason_to_start_over(job, tmp_path):
    job.train(pause_at=3)
    shutil.rmtree(job.dir / "checkpoints")
    (job.dir / "checkpoints").symlink_to(tmp_path / "not mounted")
    with pytest.raises(FileNotFoundError):
        job.train()
    assert len(support.rows(job.dir)) == 3


def test_a_newer_format_is_no_damage(job):
    job.train(every=1, pause_at=3)
    manifest = b'{"format": 2}'
    (job.folder(3) / "checkpoint.json").write_bytes(manifest)
    line = f"{hashlib.sha256(manifest).hexdigest()}  checkpoint.json\n"
    (job.folder(3) / "SHA256SUMS").write_text(line)
    with pytest.raises(ConfigError, match=r"has format 2.*Upgrade"):
        job.train()
    assert job.saved() == [1, 2, 3]


@pytest.mark.parametrize("background", [True, False])
def test_a_full_disk_fails_the_save_loudly_and_spares_the_last(job, forked, caplog, background):
    job.train(pause_at=1)
    before = contents(job.dir / "checkpoints")

    def on_a_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))  # the kernel refuses the write
        failed = []
        hear = support.plugin(on_checkpoint_failed=lambda step: failed.append(step))
        with pytest.raises(OSError, match=r"too large.*state.safetensors"):
            job.train(hear, every=2, keep=1, background=background)
        assert failed == [2, 4, 6]
        assert "the checkpoint of step 2 was not saved" in caplog.text

    assert forked(on_a_full_disk) == [0]
    assert job.entries() == [".run-id", "step-00000001"]
    assert contents(job.dir / "checkpoints") == before
    assert job.ends_as_if_unbroken() == 1


def test_no_space_at_any_sync_of_a_save_leaves_a_run_that_resumes(job, before_fsync):
    left = [None]

    def count_down(_):
        if left[0] is not None:
            left[0] -= 1
            if left[0] == -1:
                raise OSError(errno.ENOSPC, "No space left on device")

    before_fsync(count_down)
    resumed_at = set()
    for nth in range(100):
        job.dir = job.dir.with_name(f"run{nth}")
        job.train(pause_at=1)
        arm = support.plugin(on_train_start=lambda: left.__setitem__(0, nth))  # noqa: B023
        try:
            job.train(arm, pause_at=3, keep=1)
        except OSError as error:
            assert error.errno == errno.ENOSPC  # noqa: PT017
        struck, left[0] = left[0] < 0, None
        resumed_at.add(job.ends_as_if_unbroken())
        if not struck:
            break
    assert resumed_at == {1, 3}
