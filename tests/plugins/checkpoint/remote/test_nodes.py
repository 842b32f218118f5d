"""Several ranks, with one folder or with a folder for each node."""

import json
import logging
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import hookloop
import support
from hookloop.kit import read_warnings
from hookloop_checkpoint import Best, Checkpoint, load, logs_of
from hookloop_checkpoint._remote.storage import FolderStorage
from hookloop_telemetry import Telemetry
from processes import finish, free_port, on_ranks, outcomes_on_ranks, start
from support import Regression, plugin


def noting_tensors(method, names):
    def spy(storage, key, *data):
        names.extend([key.split("/")[-1]] * (".safetensors" in key))
        return method(storage, key, *data)

    return spy


def launch(nodes, url, *plugins, pause_at=None, strategy="fsdp", ranks=on_ranks, **options):
    """Each letter of `nodes` is one rank's folder. Returns what each rank did."""

    def job():
        seen = {"read": [], "written": [], "uploaded": []}
        FolderStorage.get = noting_tensors(FolderStorage.get, seen["read"])
        FolderStorage.put = noting_tensors(FolderStorage.put, seen["written"])
        watch = plugin(
            on_train_start=lambda run: seen.update(start=run.step),
            on_step_end=lambda run: run.step == pause_at and run.pause("the test"),
            on_checkpoint_uploaded=lambda step: seen["uploaded"].append(step),
        )
        sections = {"run": {"dir": nodes[int(os.environ["RANK"])]}, "eval": {"every": 2}}
        checkpoint = Checkpoint(remote=url, **options)
        task = Regression(val_samples=4, test_samples=4)
        run = support.train(
            task, checkpoint, watch, *plugins, sections=sections, steps=6, strategy=strategy
        )
        return seen | {"weights": support.whole_weights(run), "metrics": dict(run.metrics)}

    return ranks(len(nodes), job)


def wipe_nodes(nodes):
    for node in set(nodes):
        shutil.rmtree(node)


def test_each_rank_moves_only_its_own_part_and_the_run_ends_bit_for_bit(folder):
    first = launch("abb", folder.url, Telemetry(), pause_at=3)
    own = [[f"rank-0000{rank}.safetensors.00000"] for rank in range(3)]
    shared = ["state.safetensors.00000"]
    assert [sorted(each["written"]) for each in first] == [own[0] + shared, own[1], own[2]]
    assert [each["uploaded"] for each in first] == [[3]] * 3
    assert not Path("a/checkpoints/step-00000003/rank-00001.json").exists()
    wipe_nodes("ab")

    second = launch("aab", folder.url, Telemetry())
    assert [each["start"] for each in second] == [3] * 3
    assert [sorted(each["read"]) for each in second] == [own[0] + shared, own[1], own[2] + shared]
    unbroken = launch("ccc", None)
    assert torch.equal(second[2]["weights"], unbroken[2]["weights"])
    assert support.rows("a") == support.rows("c")
    for launch_number in (1, 2):
        for rank in range(3):
            assert f"telemetry/launch-{launch_number}/rank-{rank}.json" in folder.manifest()["logs"]
    assert [key for key in folder.strays() if not key.endswith("/notice")] == []


@pytest.mark.parametrize(("before", "after"), [("ab", "abc"), ("abc", "ab"), ("aa", "ab")])
def test_the_number_of_ranks_may_change_on_disks_old_and_new(folder, before, after):
    saved = launch(before, folder.url, pause_at=3)[0]["weights"]

    def look(run):
        assert torch.equal(support.whole_weights(run), saved)

    outcomes = launch(after, folder.url, plugin(on_train_start=look))
    assert [each["start"] for each in outcomes] == [3] * len(after)
    assert load(folder.url)["world_size"] == len(after)


def logged_steps(node):
    return [row["step"] for row in support.rows(node)]


def test_no_log_is_lost_when_the_nodes_keep_their_disks_or_swap_their_ranks(folder):
    def warn(run):
        if run.rank == 1:
            logging.getLogger("hookloop").warning("from step %d", run.step)

    launch("ab", folder.url, plugin(on_train_start=warn), pause_at=2)
    launch("ab", folder.url, plugin(on_train_start=warn), pause_at=3)
    launch("ab", folder.url, pause_at=4)
    launch("ba", folder.url)
    assert logged_steps("b") == [2, 4, 5, 6]
    with logs_of(folder.url) as copy:
        messages = [each["message"] for each in read_warnings(copy)]
    assert messages == ["from step 0", "from step 2"]


@pytest.mark.parametrize(
    ("lost", "nodes", "carries_on_at"), [("", "ab", 4), ("b", "ab", 2), ("", "ba", 2)]
)
def test_a_checkpoint_that_the_nodes_could_not_upload(folder, lost, nodes, carries_on_at):
    launch("ab", folder.url, pause_at=2, strategy="ddp")

    def lose_the_store(run):
        def refuse(*_):
            raise OSError("planted")

        FolderStorage.put = FolderStorage.get = refuse

    options = {"strategy": "ddp", "remote_timeout": 0.2, "ranks": outcomes_on_ranks}
    failed = launch("ab", folder.url, plugin(on_step_start=lose_the_store), pause_at=4, **options)
    assert [outcome.code for outcome in failed] == [1, 1]
    assert "Run the same command again" in failed[0].trace
    assert folder.steps() == [2]
    wipe_nodes(lost)
    again = launch(nodes, folder.url, strategy="ddp")
    assert [each["start"] for each in again] == [carries_on_at] * 2
    assert logged_steps(nodes[0]) == [2, 4, 5, 6]


def test_the_best_the_final_weights_and_init_from_need_no_shared_folder(folder, tmp_path):
    def derive_metrics(run):
        return {"val/score": abs(run.step - 2)} if run.split == "val" else None

    def zero(run):
        for parameter in run.model.parameters():
            parameter.detach().zero_()

    plugins = [plugin(derive_metrics=derive_metrics, on_train_end=zero)]
    options = {"keep": 1, "best": Best(metric="val/score", mode="min", test=True)}
    unbroken = launch("cc", None, *plugins, **options)
    launch("ab", folder.url, *plugins, pause_at=5, **options)
    wipe_nodes("ab")
    assert launch("ab", folder.url, *plugins, **options)[1]["metrics"] == unbroken[1]["metrics"]
    assert folder.steps() == [2, 6]
    wipe_nodes("ab")
    for each in launch("ab", folder.url, *plugins, **options):
        assert "start" not in each
        assert not each["weights"].any()

    def look(run):
        assert not support.whole_weights(run).any()

    tuned = str(tmp_path / "tuned")
    launch("de", tuned, plugin(on_train_start=look), pause_at=1, init_from=folder.url)
    assert not Path("e/checkpoints/.scratch-init").exists()


def test_the_report_of_a_failure_on_another_node_is_uploaded(folder):
    failing = plugin(on_step_start=lambda run: (run.rank, run.step) == (1, 2) and 1 / 0)
    outcomes = launch("ab", folder.url, failing, ranks=outcomes_on_ranks)
    assert [outcome.code for outcome in outcomes] == [1, 1]
    ((key, _),) = folder.manifest()["logs"]["ranks/failure.json"]["parts"]
    assert "rank 1 failed at step 3" in json.loads(folder.read(key))["summary"]


def test_two_torchrun_agents_with_separate_folders_and_then_one(bucket):
    Path("job.yaml").write_text(
        f"""
        task: {{use: "support:Regression"}}
        train: {{steps: 3, batch_size: 4, log_every: 1, device: cpu, strategy: fsdp}}
        plugins: {{checkpoint: {{remote: "{bucket.url}"}}}}
        """.replace("\n        ", "\n")
    )
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"
    meeting = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    agents = [
        start(
            *torchrun, *meeting, f"--node-rank={n}", "-m", "hookloop", "train", "job.yaml", folder
        )
        for n, folder in enumerate(["run.dir=a", "run.dir=b"])
    ]
    for done in list(map(finish, agents)):
        assert done.returncode == 0, done.stdout
    rows = support.rows("a")
    wipe_nodes("ab")

    run = hookloop.train("job.yaml", overrides=["train.steps=6", "run.dir=a"])
    assert support.rows(run)[:2] == rows[:2]
    overrides = ["train.steps=6", "run.dir=one", "plugins.checkpoint=false"]
    straight = hookloop.train("job.yaml", overrides=overrides)
    torch.testing.assert_close(support.weights(run), support.weights(straight))
    assert bucket.steps() == [3, 6]
