"""A run carries on wherever the same command is given."""

import json
import os
import shutil
import signal
import threading

import attrs
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hookloop
import support
from hookloop import ConfigError
from hookloop._cli.main import main
from hookloop_checkpoint import Best, Checkpoint, load
from hookloop_checkpoint._remote import parts
from hookloop_telemetry import Telemetry
from hookloop_tensorboard import TensorBoard
from processes import in_a_process
from support import plugin

LOWEST_AT_4 = {2: 5.0, 4: 1.0, 6: 3.0, 8: 2.0, 10: 4.0}


def scored():
    def derive_metrics(run):
        return {"val/score": LOWEST_AT_4[run.step]} if run.split == "val" else None

    return plugin(derive_metrics=derive_metrics)


def uploaded_steps():
    steps = []
    return plugin(on_checkpoint_uploaded=lambda step: steps.append(step)), steps


def test_an_empty_disk_gets_the_run_with_its_logs_and_its_best(job, bucket, wipe, monkeypatch):
    monkeypatch.setattr(parts, "PART_SIZE", 2000)
    job.steps = 10
    options = {"remote": bucket.url, "keep": 1, "best": Best(metric="val/score", mode="min")}
    job.train(scored(), TensorBoard(), Telemetry(), pause_at=7, **options)
    best = (job.folder(4) / "state.safetensors").read_bytes()
    pieces = [key for key in bucket.objects() if "step-00000004" in key and "state.safe" in key]
    assert len(pieces) > 2
    assert b"".join(map(bucket.read, pieces)) == best
    wipe()

    run = job.train(scored(), TensorBoard(), Telemetry(), **options)
    unbroken = attrs.evolve(job, dir=job.dir.with_name("straight")).train(scored())
    assert torch.equal(support.weights(run), support.weights(unbroken))
    assert support.rows(run) == support.rows(unbroken)
    assert (job.folder(4) / "state.safetensors").read_bytes() == best
    assert job.saved() == bucket.steps() == [4, 10]
    assert bucket.strays() == []
    events = EventAccumulator(str(job.dir / "tensorboard")).Reload()
    assert [each.step for each in events.Scalars("train/loss")] == list(range(1, 11))
    for launch in (1, 2):
        summary = json.loads((job.dir / f"telemetry/launch-{launch}/rank-0.json").read_text())
        assert summary["outcome"]


def test_a_finished_run_is_finished_anywhere_and_its_prefix_is_left_alone(job, folder, wipe):
    def double(run):
        run.model[0].bias.data *= 2

    ended = job.train(plugin(on_train_end=double), remote=folder.url)
    before = folder.contents()
    wipe()
    again = job.train(plugin(on_train_end=double), remote=folder.url)
    assert again.ending == "already_finished"
    assert torch.equal(support.weights(again), support.weights(ended))
    assert again.metrics == ended.metrics
    assert torch.equal(load(folder.url)["model"]["0.bias"], ended.model[0].bias)
    assert folder.contents() == before


@pytest.mark.parametrize(("keep", "kept"), [(2, [5, 6]), ("all", [1, 2, 3, 4, 5, 6])])
def test_the_prefix_keeps_what_the_folder_does(job, folder, keep, kept):
    listener, told = uploaded_steps()
    job.train(listener, remote=folder.url, every=1, keep=keep)
    assert job.saved() == folder.steps() == kept
    assert set(kept) <= set(told)
    assert folder.strays() == []


def test_a_run_that_began_without_a_prefix_is_uploaded(job, folder, wipe):
    job.train(pause_at=3)
    job.train(pause_at=4, remote=folder.url)
    wipe()
    assert job.ends_as_if_unbroken(remote=folder.url) == 4


def test_a_finished_run_is_uploaded_by_the_same_command(job, folder, wipe):
    job.train()
    assert job.train(remote=folder.url).ending == "already_finished"
    wipe()
    assert job.train(remote=folder.url).ending == "already_finished"


def test_another_runs_prefix_is_refused(job, elsewhere, folder):
    job.train(pause_at=2, remote=folder.url)
    elsewhere.train(pause_at=4)
    before = folder.contents()
    with pytest.raises(ConfigError, match=r"holds the run \w+, and .*elsewhere holds another"):
        elsewhere.train(remote=folder.url)
    assert folder.contents() == before
    assert elsewhere.saved() == [4]


def test_the_later_step_of_one_launch_wins(job, folder, elsewhere):
    job.train(pause_at=2, remote=folder.url)
    shutil.copytree(job.dir, elsewhere.dir)
    job.train(pause_at=4, remote=folder.url)
    assert elsewhere.ends_as_if_unbroken(remote=folder.url) == 4
    assert not (elsewhere.dir / "checkpoints/set-aside").exists()


def test_the_later_launch_wins_over_a_later_step_in_the_folder(job, folder, elsewhere):
    job.train(TensorBoard(), pause_at=2, remote=folder.url)
    job.train(TensorBoard(), pause_at=5)  # The prefix does not get this one.
    elsewhere.train(TensorBoard(), pause_at=3, remote=folder.url)
    assert job.ends_as_if_unbroken(remote=folder.url) == 3
    assert (job.dir / "checkpoints/set-aside/step-00000005-superseded-1").is_dir()
    (aside,) = job.dir.glob("earlier/superseded-*")
    assert support.rows(aside)[-1]["step"] == 5
    assert {*os.listdir(job.dir / "tensorboard")} == {*os.listdir(elsewhere.dir / "tensorboard")}


def test_the_later_launch_wins_over_a_later_step_in_the_prefix(job, folder, elsewhere):
    job.train(pause_at=2, remote=folder.url)
    elsewhere.train(pause_at=5, remote=folder.url)
    job.train(pause_at=3)
    assert job.ends_as_if_unbroken(remote=folder.url) == 3
    assert (folder.steps(), folder.steps("set_aside")) == ([2, 3, 6], [5])


def upload_each(job, folder, *steps):
    """A launch that pauses waits only for the upload of its last checkpoint."""
    for step in steps:
        job.train(pause_at=step, remote=folder.url)


def test_a_rollback_of_the_folder_counts_as_a_launch(job, folder, elsewhere):
    upload_each(job, folder, 2, 4, 5)
    shutil.copytree(job.dir, elsewhere.dir)
    assert main(["rollback", str(job.dir), "2"]) == 0
    assert folder.steps() == [2, 4, 5]
    job.train(plugin(on_train_start=lambda run: run.pause("no step")), remote=folder.url)
    assert folder.steps() == [2]
    assert elsewhere.ends_as_if_unbroken(remote=folder.url) == 2


def test_a_rollback_of_the_prefix_counts_as_a_launch_and_can_be_undone(job, folder):
    upload_each(job, folder, 2, 4, 5)
    assert main(["rollback", folder.url, "2"]) == 0
    assert (folder.steps(), folder.steps("set_aside")) == ([2], [4, 5])
    assert main(["rollback", folder.url, "4"]) == 0
    assert job.ends_as_if_unbroken(remote=folder.url) == 4
    assert main(["rollback", folder.url, "5"]) == 2
    assert load(folder.url, 5)["step"] == 5


def test_after_a_signal_the_upload_ends_before_the_exit(job, bucket, wipe):
    def signal_the_group(run):
        if run.step == 3:
            os.killpg(0, signal.SIGTERM)  # The process has a group of its own.

    outcome = in_a_process(
        lambda: job.train(plugin(on_step_end=signal_the_group), remote=bucket.url)
    )
    assert outcome.code == 128 + signal.SIGTERM, outcome.trace
    assert bucket.steps() == [3]


def test_the_save_after_an_exception_is_uploaded_with_the_error(job, folder, wipe):
    with pytest.raises(ZeroDivisionError):
        job.train(plugin(on_step_start=lambda run: 1 / (3 - run.step)), remote=folder.url)
    wipe()
    assert job.ends_as_if_unbroken(remote=folder.url) == 3
    assert "ZeroDivisionError" in (job.dir / "warnings.jsonl").read_text()


def test_files_that_were_in_the_folder_before_the_run_stay_there(job, folder):
    job.dir.mkdir()
    (job.dir / "secrets.txt").write_text("mine")
    job.train(plugin(on_train_start=lambda run: (run.dir / "notes").touch()), remote=folder.url)
    assert sorted(folder.manifest()["logs"]) == [
        *("config.yaml", "environment.json", "metrics.jsonl", "notes")
    ]


def test_a_run_among_other_files_that_gains_a_prefix_takes_its_earlier_logs_along(job, folder):
    job.dir.mkdir()
    (job.dir / "secrets.txt").write_text("mine")
    job.train(TensorBoard(), pause_at=3)
    job.train(TensorBoard())
    job.train(TensorBoard(), remote=folder.url)
    events = [f"tensorboard/{path.name}" for path in job.dir.glob("tensorboard/events.*")]
    wanted = {"config.yaml", "metrics.jsonl", "earlier/1/config.yaml", *events}
    assert len(events) > 1
    assert wanted <= folder.manifest()["logs"].keys()
    assert "secrets.txt" not in folder.manifest()["logs"]


def test_a_users_files_stay_in_place_when_the_logs_are_replaced(job, folder, elsewhere):
    (job.dir / "data").mkdir(parents=True)
    (job.dir / "data/train.csv").write_text("mine")
    cache = plugin(on_train_start=lambda run: (run.dir / "data/cache").touch())
    job.train(cache, pause_at=2, remote=folder.url)
    elsewhere.train(pause_at=4, remote=folder.url)
    assert job.ends_as_if_unbroken(remote=folder.url) == 4
    assert (job.dir / "data/train.csv").read_text() == "mine"


def test_a_fork_of_the_training_process_can_use_obstore(job, bucket):
    def read_in_a_fork():
        import obstore.store

        store = obstore.store.from_url(bucket.url, client_options={"allow_http": True})
        return len(store.list("manifests").collect())

    outcomes = []
    job.train(
        plugin(on_train_end=lambda: outcomes.append(in_a_process(read_in_a_fork))),
        remote=bucket.url,
    )
    assert outcomes[0].value >= 1, outcomes[0].trace
    for thread in threading.enumerate():
        if thread.name == "hookloop-upload":
            thread.join(60)
            assert not thread.is_alive()


@pytest.mark.parametrize(
    ("remote", "message"),
    [
        ("s3://key:hunter2@bucket/run", "environment variables"),
        ("az://container/run?sig=hunter2", "environment variables"),
        ("s3:///run", "names no bucket"),
        ("s3://127.0.0.1:9000/bucket/run", "AWS_ENDPOINT_URL"),
        ("s3://bucket/sweep/../run", "Write it without"),
        ("ftp://host/run", "no installed package stores at ftp://"),
        ("bucket/run", "write a URL"),
        ("./not-mounted/run", "not-mounted is no folder"),
        ("./runs/run/copy", "inside one another"),
    ],
)
@pytest.mark.usefixtures("bucket")
def test_a_wrong_place_is_refused(remote, message):
    config = {"train": {"steps": 1, "batch_size": 2}, "plugins": {"checkpoint": {"remote": remote}}}
    with pytest.raises(ConfigError, match=message) as refusal:
        hookloop.train(config, task=support.Regression())
    assert "hunter2" not in str(refusal.value)


def test_a_prefix_is_plain_text(job, bucket):
    name = "try #2/50%20é+[a]"
    job.train(pause_at=1, remote=f"{bucket.url}/{name}/")
    assert {key.partition("/manifests/")[0] for key in bucket.objects() if "manif" in key} == {name}


def test_one_plugin_object_serves_launch_after_launch(folder):
    checkpoint = Checkpoint(remote=folder.url)
    assert [support.train(None, checkpoint, steps=steps).step for steps in (2, 4)] == [2, 4]
    assert folder.steps() == [2, 4]
