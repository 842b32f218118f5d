import errno
import fcntl
import math
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
import torch

import support
from hookloop import ConfigError, hookimpl, kit
from hookloop.testing import on_ranks


def test_only_counting_and_media_import_torch():
    names = ", ".join(name for name in kit.__all__ if name not in ("count_samples", "plain_media"))
    code = f"import sys; from hookloop.kit import {names}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_file_changes_only_when_its_draft_is_whole_and_synced(tmp_path, monkeypatch):
    path, at_sync = tmp_path / "file", []
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", lambda fd: at_sync.append((os.read(fd, 9), path.read_text())))
    with kit.atomic_replace(path) as draft:
        draft.write_text("new")
    assert at_sync == [(b"new", "old")]
    assert (os.listdir(tmp_path), path.read_text()) == (["file"], "new")


def test_a_path_may_be_a_string(tmp_path):
    with kit.lock_run_folder(str(tmp_path)), kit.atomic_replace(f"{tmp_path}/file") as draft:
        draft.write_text("first\n")
    log = kit.LogFile(f"{tmp_path}/file", lambda: True)
    log.append(b"second\n")
    log.close()
    assert (tmp_path / "file").read_text() == "first\nsecond\n"


def test_an_interrupted_write_leaves_the_old_file_and_no_draft(tmp_path):
    def write():
        with kit.atomic_replace(path) as draft:
            draft.write_text("half")
            raise KeyboardInterrupt

    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write()
    assert (os.listdir(tmp_path), path.read_text()) == (["file"], "old")


def test_two_writers_of_one_path_do_not_meet(tmp_path):
    path = tmp_path / "file"
    with kit.atomic_replace(path) as first, kit.atomic_replace(path) as second:
        first.write_text("first")
        second.write_text("second")
    assert path.read_text() == "first"


def test_a_sole_writer_clears_the_draft_of_a_killed_one(tmp_path):
    (tmp_path / ".model.new" / "stale").mkdir(parents=True)
    with kit.atomic_replace(tmp_path / "model", sole_writer=True) as draft:
        draft.mkdir()
        (draft / "weights").write_text("new")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model", "weights"]


def test_a_locked_folder_keeps_out_a_job_until_it_is_released():
    (folder := Path("runs/run")).mkdir(parents=True)
    with kit.lock_run_folder(folder):
        with pytest.raises(ConfigError, match="in use by another job"):
            support.train(steps=1)
        with pytest.raises(ConfigError, match="in use by another job"):
            kit.lock_run_folder(folder)
    assert support.train(steps=1).finished


def test_a_forked_child_neither_keeps_the_lock_nor_releases_it(tmp_path):
    context = multiprocessing.get_context("fork")
    started, done = context.Event(), context.Event()
    child = context.Process(target=lambda: (started.set(), done.wait(60)))
    try:
        with kit.lock_run_folder(tmp_path):
            child.start()
            assert started.wait(60)
            with pytest.raises(ConfigError):
                kit.lock_run_folder(tmp_path)
        kit.lock_run_folder(tmp_path).close()
    finally:
        done.set()
        child.join()


def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, caplog):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with kit.lock_run_folder(tmp_path):
        assert "cannot be locked" in caplog.text


@attrs.define
class Odd:
    template: str = "${name} and $${name}"

    @hookimpl
    def on_step_end(self, run):
        run.log("nan", math.nan)
        run.log("low", -math.inf)


def test_a_real_run_reads_back():
    run = support.train(None, Odd(), steps=2, log_every=1)
    assert kit.read_config(run.dir) == run.config.to_dict()
    rows = [row for row in kit.read_metrics(str(run.dir)) if "train/loss" in row]
    assert [row["step"] for row in rows] == [1, 2]
    odd = [repr(x) for x in rows[-1].values() if not math.isfinite(x)]
    assert sorted(odd) == ["-inf", "nan"]


def test_a_torn_last_line_is_passed_over_and_other_damage_is_told(tmp_path, caplog):
    assert list(kit.read_metrics(tmp_path)) == []
    lines = ['{"step": 1, "a": 2, "note": "mine"}', "", "[3]", '{"step": 2}', '{"step": 3, "a']
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    assert list(kit.read_metrics(tmp_path)) == [{"step": 1, "a": 2.0}, {"step": 2}]
    assert caplog.messages == [f"{tmp_path}/metrics.jsonl:3 cannot be read, and is left out."]
    list(kit.read_metrics(tmp_path, on_unreadable=(numbers := []).append))
    assert numbers == [3, 5]


@pytest.mark.parametrize(
    ("text", "message"), [(None, "no run folder"), ("a: [", "not valid YAML"), ("", "no config")]
)
def test_a_config_that_cannot_be_read_is_explained(tmp_path, text, message):
    if text is not None:
        (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        kit.read_config(tmp_path)


def test_printable_escapes_commands_and_keeps_writing():
    assert kit.printable("a\x1b[2J\n\x9b\u202e\udc80") == r"a\x1b[2J\n\x9b\u202e\udc80"
    writing = "naïve\u00a0日本\u3000語 a\u200cb \\n"
    assert kit.printable(writing) == writing


def add_to_own_shard():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    tensor = distribute_tensor(torch.arange(3.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    shard = kit.local_shard(tensor.requires_grad_()).add_(10)
    return kit.is_sharded(tensor), kit.is_sharded(shard), shard.tolist(), tensor.to_local().tolist()


def test_a_local_shard_shares_its_memory():
    expected = [(True, False, rows, rows) for rows in ([10, 11], [12])]
    assert on_ranks(2, add_to_own_shard) == expected
    assert kit.local_shard(plain := torch.zeros(1)) is plain
