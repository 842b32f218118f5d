"""Release 0.1.0 wrote the run folders in folders/. If a test here fails, fix the code and not them.

Stored values must come back exactly. Computed ones may differ by rounding, since the folders were
written on one type of CPU and the tests run on any.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hookloop_checkpoint
import hookloop_debug
from hookloop._cli.main import main
from processes import on_ranks
from support import rows

FOLDERS = Path(__file__).parent / "folders"
RECORDED = json.loads((FOLDERS / "recorded.json").read_text())


@pytest.fixture(autouse=True)
def _copies():
    """The task goes to the working directory, and the runs to another place than they were in."""
    shutil.copytree(FOLDERS, "copy")
    shutil.move("copy/line.py", ".")


def resume(name, *overrides):
    return main(["train", f"copy/{name}.yaml", f"run.dir=copy/{name}", *overrides])


def tensors(lists):
    return {name: torch.tensor(values) for name, values in lists.items()}


def exported(name, kind):
    choice = [] if kind == "model" else ["--weights", kind]
    assert main(["export", f"copy/{name}", "-o", f"{kind}.safetensors", *choice]) == 0
    return load_file(f"{kind}.safetensors")


def assert_recorded(found, recorded):
    """A later release may add metrics."""
    assert {name: found.get(name) for name in recorded} == pytest.approx(recorded, rel=1e-5)


def assert_ends_as_the_unbroken_run(name):
    for found, recorded in zip(rows(f"copy/{name}"), RECORDED[name]["rows"], strict=True):
        assert_recorded(found, recorded)
    for kind, recorded in RECORDED[name]["at_end"].items():
        torch.testing.assert_close(exported(name, kind), tensors(recorded))


def test_a_run_with_every_plugin_resumes_with_no_flag(caplog):
    assert resume("paused", "train.save_frozen=true") == 0
    new_options = [line.strip() for line in caplog.text.splitlines() if "(none)" in line]
    assert new_options == ["train.save_frozen: (none) -> true"]  # The others have not been set.
    assert_ends_as_the_unbroken_run("paused")

    board = EventAccumulator("copy/paused/tensorboard").Reload()
    scores = {row["step"]: row["val/loss"] for row in rows("copy/paused") if "val/loss" in row}
    assert [event.step for event in board.Scalars("val/loss")] == list(scores) == [2, 4, 6, 8]
    assert main(["report", "copy/paused", "--trace", "trace.json"]) == 0
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events].count("application") == 2


@pytest.mark.parametrize("ranks", [2, 1])
def test_a_sharded_run_resumes_with_no_flag(ranks):
    assert on_ranks(ranks, lambda: resume("sharded")) == [0] * ranks
    assert_ends_as_the_unbroken_run("sharded")


@pytest.mark.parametrize(
    ("name", "statuses"),
    [("paused", {"4": "ok, best", "5": "ok, last"}), ("sharded", {"5": "ok, last"})],
)
def test_checkpoints_are_listed(name, statuses, capsys):
    assert main(["checkpoints", f"copy/{name}"]) == 0
    lines = capsys.readouterr().out.splitlines()[1:]
    assert {line.split()[0]: line.split("  ")[-1].strip() for line in lines} == statuses


@pytest.mark.parametrize("kind", ["model", "ema"])
@pytest.mark.parametrize("name", ["paused", "sharded"])
def test_weights_are_exported(name, kind):
    recorded = tensors(RECORDED[name]["at_pause"][kind])
    torch.testing.assert_close(exported(name, kind), recorded, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["paused", "sharded"])
def test_a_checkpoint_is_evaluated(name, capsys):
    assert main(["eval", f"copy/{name}", *["plugins.progress=false"] * (name == "paused")]) == 0
    assert_recorded(json.loads(capsys.readouterr().out), RECORDED[name]["scores_at_pause"])


def test_a_run_is_rolled_back_and_carries_on_from_there():
    assert main(["rollback", "copy/paused", "best"]) == 0
    assert hookloop_checkpoint.load("copy/paused")["step"] == 4
    assert [resume("paused"), resume("paused")] == [0, 0]  # the first pauses at step 5 again
    assert_ends_as_the_unbroken_run("paused")


def test_a_run_gains_a_remote_and_carries_on_from_an_empty_disk():
    remote = "plugins.checkpoint.remote=./prefix"
    assert main(["rollback", "copy/paused", "4"]) == 0
    assert resume("paused", remote) == 0  # It pauses at step 5 again.
    shutil.rmtree("copy/paused")
    assert hookloop_checkpoint.load("prefix", "best")["step"] == 4
    assert resume("paused", remote) == 0
    assert_ends_as_the_unbroken_run("paused")
    assert len(list(Path("copy/paused/telemetry").glob("launch-*"))) == 3


@pytest.mark.parametrize("name", ["paused", "sharded"])
def test_telemetry_is_reported(name, capsys):
    assert main(["report", f"copy/{name}", "-o", "report.html", "--trace", "trace.json"]) == 0
    assert "Steps kept" in capsys.readouterr().out
    assert "val/loss" in Path("report.html").read_text()
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    launches = [event for event in events if event["name"] == "application"]
    assert len(launches) == {"paused": 1, "sharded": 2}[name]  # one for each rank


def test_an_incident_is_replayed_to_its_module_and_sample(capsys):
    (finding,) = hookloop_debug.replay("copy/incident")
    assert (finding.phase, finding.module) == ("backward", "3")
    assert "sample 9 (id point-9)" in capsys.readouterr().out
    assert main(["replay", "copy/incident"]) == 0
