"""With every plugin that writes: a disk that fills up, and a folder that is taken away."""

import json
import logging
import os
import resource
import shutil
import sys
import threading
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hookloop
import processes
from hookloop import ConfigError
from hookloop._cli.main import main
from hookloop.kit import read_warnings
from support import plugin, rows, train

LOGS = {
    "tensorboard": {},
    "telemetry": {"flush_seconds": 0},
    "debug": {"gradients_every": 1},
    "progress": {"line_seconds": 0},
}
WRITERS = {**LOGS, "profiler": {"start": 3, "steps": 1}, "checkpoint": {"every": 2, "keep": 1}}


def at_step(step, action):
    return plugin(on_step_start=lambda run: run.step == step and action())


def limit_files_to(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_logs_catch_up_after_a_full_disk():
    def job():
        logging.root.handlers.clear()
        logging.getLogger("hookloop").handlers.clear()
        with open("out", "w") as sys.stdout, open("err", "w") as sys.stderr:
            full, free = limit_files_to(150), limit_files_to(resource.RLIM_INFINITY)
            sections = {"plugins": LOGS}
            train(
                None, at_step(0, full), at_step(9, free), sections=sections, steps=12, log_every=1
            )

    assert processes.in_a_process(job).code == 0
    steps, folder = list(range(1, 13)), Path("runs/run")
    assert [row["step"] for row in rows(folder)] == steps
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == steps
    for name, kind in ("debug/gradients.jsonl", None), ("telemetry/launch-1/rank-0.jsonl", "step"):
        records = map(json.loads, (folder / name).read_text().splitlines())
        assert len([each for each in records if each.get("name") == kind]) >= 11
    assert Path("out").read_text().count(" loss ") >= 12
    kept = [each["message"] for each in read_warnings(folder) if "cannot write" in each["message"]]
    for writer in (
        "metrics.jsonl",
        "tfevents",
        "telemetry cannot",
        "debug cannot",
        "to out",
        "to err",
    ):
        assert len([message for message in kept if writer in message]) == 1
    assert len(kept) == 6
    assert all(f"warning: {message}\n" in Path("err").read_text() for message in kept)


def test_a_disk_that_stays_full_costs_neither_the_model_nor_the_exit_code():
    Path("fill.py").write_text(
        "import resource, hookloop\n"
        "class Fill:\n"
        "    @hookloop.hookimpl\n"
        "    def on_step_end(self):\n"
        "        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
    )
    plugins = {**LOGS, "profiler": WRITERS["profiler"], "fill": {"use": "fill.py:Fill"}}
    config = {"task": {"use": "support:Regression"}, "train": {"steps": 5}, "plugins": plugins}
    Path("job.yaml").write_text(json.dumps(config))

    def job():
        with open("out", "w") as sys.stdout, open("err", "w") as sys.stderr:  # Closing flushes.
            code = main(["train", "job.yaml", "train.log_every=1"])
        os._exit(code)

    assert processes.in_a_process(job).code == 0


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def other_job():
    thread = threading.Thread(
        target=train, kwargs={"sections": {"plugins": {"checkpoint": {"every": 1}}}, "steps": 2}
    )
    thread.start()
    thread.join()


@pytest.mark.parametrize("log_every", [1, 100])
@pytest.mark.parametrize("fate", ["moved", "deleted", "taken"])
def test_a_job_that_has_lost_its_folder_stops_and_writes_nothing(fate, log_every):
    left = []

    def lose():
        os.rename("runs/run", "moved") if fate == "moved" else shutil.rmtree("runs/run")
        if fate == "taken":
            other_job()
        left.append(contents("runs"))

    sections = {"plugins": {**WRITERS, "checkpoint": {"every": 2, "keep": 1, "background": False}}}
    message = "belongs to another job" if fate == "taken" else "was moved or deleted"
    with pytest.raises(ConfigError, match=message):
        train(None, at_step(2, lose), sections=sections, steps=9, log_every=log_every)
    assert [contents("runs")] == left


def test_a_takeover_where_locks_do_not_work_is_noticed(monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    left = []
    take = at_step(1, lambda: (other_job(), left.append(contents("runs"))))
    with pytest.raises(ConfigError, match="belongs to another job"):
        train(None, take, sections={"plugins": WRITERS}, steps=9, log_every=1)
    assert [contents("runs")] == left


def test_a_background_save_neither_publishes_nor_prunes_in_a_lost_folder(monkeypatch):
    saving, taken, fsync, left = threading.Event(), threading.Event(), os.fsync, []

    def held_fsync(descriptor):
        if threading.current_thread().name == "hookloop-save" and not saving.is_set():
            saving.set()
            taken.wait()
        fsync(descriptor)

    def take_over():
        saving.wait()
        Path("runs/run/.lock").unlink()
        shutil.copytree("runs/run/checkpoints", "under-way")
        other_job()
        shutil.copytree("under-way", "runs/run/checkpoints", dirs_exist_ok=True)
        left.extend(Path("runs/run").glob("checkpoints/step-*"))
        taken.set()

    monkeypatch.setattr(os, "fsync", held_fsync)
    sections = {"plugins": {"checkpoint": {"every": 3, "keep": 1}}}
    with pytest.raises(ConfigError, match="belongs to another job"):
        train(None, at_step(3, take_over), sections=sections, steps=9)
    assert sorted(Path("runs/run").glob("checkpoints/step-*")) == sorted(left) != []


def test_every_rank_says_that_the_folder_is_lost():
    def job():
        def move(run):
            if run.step == 3 and run.rank == 0:
                os.rename("runs/run", "moved")
                Path("runs/run/ranks").mkdir(parents=True)

        sections = {"plugins": {**LOGS, "checkpoint": {"every": 2, "background": False}}}
        with pytest.raises(ConfigError, match="was moved or deleted"):
            train(None, plugin(on_step_end=move), sections=sections, steps=9, log_every=1)

    processes.on_ranks(2, job)
    assert contents("runs/run") == {Path("runs/run/ranks"): False}


@pytest.fixture
def original():
    Path("job.yaml").write_text(
        "task: {use: 'support:Regression'}\ntrain: {steps: 4, device: cpu}\nplugins: {checkpoint: }"
    )
    hookloop.train("job.yaml")
    return Path("runs/job")


@pytest.mark.parametrize("named", ["my ${copy}", "my ${copy}/config.yaml", "link.yaml"])
def test_a_copy_carries_on_where_it_is(original, named, capsys):
    copy, before = shutil.copytree(original, Path("my ${copy}")), contents(original)
    Path("link.yaml").symlink_to(copy / "config.yaml")
    assert main(["check", named]) == 0
    assert f'dir: "{Path.cwd()}/my $${{copy}}"' in capsys.readouterr().out
    assert main(["train", named, "train.steps=6"]) == 0
    assert [row["step"] for row in rows(copy)][-3:] == [4, 5, 6]
    assert main(["train", f"{copy}/earlier/1/config.yaml", "train.steps=7"]) == 0
    assert rows(copy)[-1]["step"] == 7
    assert contents(original) == before


def test_a_moved_run_carries_on_with_ranks(original):
    original.rename("moved")
    result = processes.hookloop_command("train", "moved", "train.steps=6", "--nproc", 2)
    assert (result.returncode, "resumed at step 4" in result.stdout) == (0, True), result.stdout
    assert not original.exists()


def test_a_run_dir_that_the_user_gives_still_wins(original):
    shutil.copytree(original, "copy")
    assert hookloop.train("copy", overrides=["run.dir=other"]).dir == Path("other").absolute()
    shutil.copy("copy/config.yaml", "config.yaml")
    assert hookloop.train("config.yaml").dir == original.absolute()


def test_a_finished_folder_warns_only_of_python_objects(original, caplog):
    hookloop.train("job.yaml")
    assert "nothing was trained" not in caplog.text
    for _ in range(2):
        train(sections={"plugins": {"checkpoint": {}}}, steps=1)
    [warning] = [record for record in caplog.records if record.levelname == "WARNING"]
    assert "nothing was trained" in warning.message
    assert "model now has that run's saved weights, even if it was passed in" in warning.message


def test_the_report_shows_warnings_as_text(capsys):
    warn = plugin(on_step_end=lambda: logging.getLogger("hookloop.it").warning("<b>\x1b[2J\nmore"))
    train(None, warn, steps=3)
    assert main(["report", "runs/run"]) == 0
    [line] = [line for line in capsys.readouterr().out.splitlines() if "warning:" in line]
    assert line.split()[2:] == ["1", "0", "3", "warning:", "<b>\\x1b[2J"]
    page = Path("runs/run/telemetry/report.html").read_text()
    assert "&lt;b&gt;" in page
    assert "more" in page
