"""Real processes, killed at each stage of a save."""

import functools
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading

import pytest

import support
from hookloop_checkpoint import load

DISK_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def die_before(nth, applies):
    """SIGKILL before the nth call on the file system, of those at which `applies()`."""
    calls = itertools.count()

    def audit(event, _):
        if event in DISK_EVENTS and applies() and next(calls) == nth:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)


def in_a_save():
    return threading.current_thread().name == "hookloop-save"


def after_each_kill(job, forked, victim, applies=in_a_save):
    """Yields with `job` as `victim` leaves it, killed at each call in turn and at last at none."""
    start = job.dir

    def doomed(nth):
        die_before(nth, applies)
        victim()

    for nth in itertools.count():
        job.dir = shutil.copytree(start, start.with_name(f"kill-{nth}"))
        [code] = forked(functools.partial(doomed, nth))
        assert code in (0, -signal.SIGKILL)
        yield
        if code == 0:
            return


def test_killed_at_each_stage_of_writing_publishing_and_pruning(job, forked):
    job.train(pause_at=1)
    resumed_at = []
    for _ in after_each_kill(job, forked, lambda: job.train(pause_at=3, keep=1)):
        resumed_at.append(job.ends_as_if_unbroken(keep=1))
        assert job.entries() == [".run-id", "step-00000006"]
    assert resumed_at == sorted(resumed_at)
    assert min(resumed_at.count(1), resumed_at.count(3)) > 10


def test_killed_at_each_stage_of_replacing_the_only_checkpoint(job, forked):
    job.train(pause_at=2)  # before that step's validation
    pause = support.plugin(on_eval_end=lambda run: run.pause("after it"))
    validated, between_renames = [], False
    for _ in after_each_kill(job, forked, lambda: job.train(pause, keep=1)):
        between_renames |= not job.folder(2).exists()
        validated.append("val/loss" in load(job.dir)["metrics"])
        assert job.ends_as_if_unbroken(keep=2) == 2
        assert job.entries() == [".run-id", "step-00000002", "step-00000006"]
    assert between_renames
    assert validated == sorted(validated)
    assert set(validated) == {False, True}


def test_killed_at_each_stage_of_setting_a_damaged_one_aside(job, forked, flip):
    job.train(every=3, pause_at=5)
    flip(job.folder(5) / "state.json")
    loading = []

    def load_checkpoint():
        loading.append(True)
        state = yield
        loading.clear()
        return state

    watch = support.plugin(
        load_checkpoint=load_checkpoint, on_train_start=lambda run: run.pause("")
    )
    for _ in after_each_kill(job, forked, lambda: job.train(watch), lambda: loading):
        assert job.ends_as_if_unbroken() == 3


@pytest.mark.parametrize("background", [True, False])
def test_killed_in_the_middle_of_a_file(job, forked, background):
    job.train(pause_at=1)

    def victim():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        job.train(every=3, background=background)

    assert forked(victim) == [-signal.SIGXFSZ]
    [torn] = job.dir.glob("checkpoints/.scratch-*/state.safetensors")
    assert torn.stat().st_size == 4096
    assert job.ends_as_if_unbroken() == 1
    assert not torn.parent.exists()


def test_all_is_synced_before_it_is_published_and_published_before_any_pruning(job, before_fsync):
    """A kill leaves the page cache, so it cannot show what a loss of power would."""
    job.train(pause_at=1)
    syncs = []
    before_fsync(lambda inode: in_a_save() and syncs.append((inode, job.saved())))
    job.train(pause_at=3, keep=1)
    for path in (*job.folder(3).iterdir(), job.folder(3), job.dir / "metrics.jsonl"):
        assert (path.stat().st_ino, [1]) in syncs, path
    assert (job.folder(3).parent.stat().st_ino, [1, 3]) in syncs
    assert job.saved() == [3]


STUCK_DISK = """
import os, signal, threading
import support
from hookloop_checkpoint import Checkpoint

def fsync(descriptor):
    if threading.current_thread() is not threading.main_thread():
        os.write(1, b"stuck\\n")  # print would hold a lock that the interpreter wants as it exits.
        threading.Event().wait()

os.fsync = fsync
first = support.plugin(on_step_end=lambda: signal.raise_signal(signal.SIGINT))
support.train(None, Checkpoint(), first, steps=9)
"""


def test_a_second_ctrl_c_ends_the_process_even_if_the_disk_hangs():
    env = os.environ | {"PYTHONPATH": str(support.ROOT / "tests")}
    command = [sys.executable, "-c", STUCK_DISK]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "stuck\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()


def test_a_save_that_outlives_its_launch_publishes_nothing(job, before_fsync):
    released = threading.Event()
    before_fsync(lambda _: in_a_save() and released.wait(60))

    def quit_at_once(run):
        if run.step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        job.train(support.plugin(on_step_end=quit_at_once), every=2)
    released.set()
    for thread in threading.enumerate():
        if thread.name == "hookloop-save":
            thread.join()
    assert job.entries() == []
