"""What wandb itself writes in offline mode, read with its own protocol buffers."""

import html
import json
import math
import struct
import wave
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import tracked
from hookloop import ConfigError
from hookloop._cli.main import main
from hookloop.kit import read_warnings
from processes import in_a_process, values_of
from support import plugin
from tracked import PIXELS, TEXT, before_step, curves, killed_after, launch, wait_until

BLOCK, HEADER = 32768, 7


def records_in(path):
    """The file is a LevelDB log: blocks of fragments, of which types 1 and 4 end a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(content):
        if (room := -at % BLOCK) < HEADER:
            at += room
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pending += content[at + HEADER : at + HEADER + size]
        at += HEADER + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def entries(items):
    return {item.key or "|".join(item.nested_key): json.loads(item.value_json) for item in items}


class Written:
    """One offline run."""

    def __init__(self, file):
        self.files = file.parent / "files"
        records = {}
        for record in records_in(file):
            kind = record.WhichOneof("record_type")
            records.setdefault(kind, []).append(getattr(record, kind))
        self.run, (self.exit,) = records["run"][0], records["exit"]
        self.config = entries(item for each in records["config"] for item in each.update)
        self.summary = entries(item for each in records["summary"] for item in each.update)
        self.history = [entries(each.item) for each in records.get("history", ())]
        self.artifacts = records.get("artifact", [])

    def curves(self):
        found = {}
        for row in self.history:
            for name, value in row.items():
                if name[0] != "_" and "|" not in name:
                    found.setdefault(name, []).append((row["_step"], repr(float(value))))
        return found


def written(folder="run"):
    runs = map(Written, Path(folder).glob("wandb/offline-run-*/run-*.wandb"))
    return sorted(runs, key=lambda run: run.run.start_time.ToNanoseconds())


def send(*arguments):
    """In a fork, so that wandb's service ends with it."""
    import wandb

    def command():
        try:
            return tracked.send("wandb", *arguments)
        finally:
            wandb.teardown()

    assert values_of([in_a_process(command)]) == [0]


def test_it_writes_the_config_the_environment_every_metric_the_media_and_a_checkpoint():
    options = {"project": "speech", "entity": "team", "tags": ["a b"], "checkpoints": "last"}
    launch("wandb", tracked.showing_media(), live=True, **options)
    assert read_warnings("run") == []
    (found,) = written()
    run = found.run
    assert (run.display_name, run.project, run.entity, run.tags) == (
        "run",
        "speech",
        "team",
        ["a b"],
    )
    assert (found.exit.exit_code, found.summary["hookloop/ending"]) == (0, "finished")
    assert found.curves() == curves("run") | {
        "spread/histogram/nonfinite": [(6, "1.0"), (12, "1.0")]
    }
    assert (found.config["train.steps"], found.config["hookloop.env.world_size"]) == (12, 1)
    assert (found.files / "hookloop/config.yaml").read_text() == Path("run/config.yaml").read_text()

    rows = {row["_step"]: row for row in found.history}
    assert "before training" in (found.files / rows[0]["prompt/text|path"]).read_text()
    page = (found.files / rows[6]["sample/text|path"]).read_bytes().decode()
    assert f"<pre>{html.escape(TEXT)}</pre>" in page
    with Image.open(found.files / rows[6]["-/up/image|path"]) as picture:
        assert np.array_equal(picture, PIXELS.permute(1, 2, 0))
    with wave.open(str(found.files / rows[12]["tone/audio|path"])) as sound:
        assert (sound.getframerate(), sound.getnframes()) == (8000, 3)
    assert rows[6]["spread/histogram|values"] == [2, *[0] * 62, 1]

    (artifact,) = found.artifacts
    assert "step-00000012" in artifact.aliases
    staged = {each.path: Path(each.local_path).read_bytes() for each in artifact.manifest.contents}
    assert staged == {
        f.name: f.read_bytes() for f in Path("run/checkpoints/step-00000012").iterdir()
    }


def test_kills_leave_one_offline_run_in_which_each_step_shows_once():
    def is_open():
        return any(Path("run").glob("wandb/offline-run-*/files/hookloop"))

    killed_after(7, "wandb", before_step(7, lambda _: wait_until(is_open)), live=True)
    wait_until(lambda: any(Path("run").glob("wandb/sent/*")))
    (first,) = written()
    assert (first.exit.exit_code, first.summary["hookloop/ending"]) == (255, "killed")
    assert first.curves() == curves("run")

    killed_after(10, "wandb")
    launch("wandb", live=True)
    (found,) = written()
    assert (found.run.run_id, found.exit.exit_code) == (first.run.run_id, 0)
    assert found.curves() == curves("run")


def test_a_rollback_of_a_failed_trial_starts_a_run_in_the_same_group_that_names_its_parent():
    Path("run").mkdir()
    trial = {"sweep": "rates", "sweep_id": "1", "trial": "lr=1", "options": {}}
    Path("run/trial.json").write_text(json.dumps(trial))
    with pytest.raises(ZeroDivisionError):
        launch("wandb", before_step(9, lambda run: 1 / 0))
    before = curves("run")
    assert main(["rollback", "run", "4"]) == 0
    launch("wandb")
    send("run")

    parent, child = written()
    assert (parent.curves(), parent.exit.exit_code) == (before, 1)
    assert (child.curves(), child.exit.exit_code) == (curves("run"), 0)
    assert child.config["hookloop.parent"] == parent.run.run_id != child.run.run_id
    assert child.run.run_group == parent.run.run_group
    assert (child.run.run_group[:6], child.run.display_name) == ("rates-", "lr=1")


def test_reserved_names_are_mapped_and_values_that_are_not_finite_survive():
    values = {"_step": 100, "_runtime": 2, "Acc": 3, "acc": 4, "nan": math.nan, "inf": -math.inf}
    launch("wandb", tracked.logging_names(**values), overrides=["train.steps=2"])
    send("run")
    (found,) = written()
    prefix = "hookloop.name."
    names = {k.removeprefix(prefix): v for k, v in found.config.items() if k.startswith(prefix)}
    assert names == {"user_step": "_step", "user_runtime": "_runtime", "acc_2": "acc"}
    assert {names.get(name, name): points for name, points in found.curves().items()} == curves(
        "run"
    )


@pytest.mark.parametrize(("end", "code"), [("pause", 255), ("fail", 1)])
def test_a_resumed_run_gets_only_later_steps_and_its_last_step_stays_open(monkeypatch, end, code):
    """Only a server can resume a run, so an offline one is given the step to start from."""
    import wandb

    def on_step_end(run):
        if run.step == 6:
            run.pause("for now")

    failing = before_step(6, lambda run: 1 / 0)
    with suppress(ZeroDivisionError):
        launch("wandb", failing if end == "fail" else plugin(on_step_end=on_step_end))
    monkeypatch.setattr(wandb.Run, "step", 3)
    monkeypatch.setattr(wandb.Run, "offline", False)
    send("run")
    (found,) = written()
    assert [row["_step"] for row in found.history] == [3, 4, 5]
    assert (found.summary["count/samples"], found.exit.exit_code) == (24, code)


def test_another_try_works_after_a_failure_to_open_and_after_the_helpers_death():
    import wandb

    def end_helper(*_args, **_options):
        """As a scheduler does, which signals every process of the job."""
        helper = wandb.setup()._connection._proc._process
        helper.terminate()
        helper.wait()

    def thrice():
        codes = []
        for fault in (OSError("no room"), end_helper):
            with mock.patch.object(wandb.Run, "save", side_effect=fault):
                codes.append(tracked.send("wandb", "run"))
        codes.append(tracked.send("wandb", "run"))
        wandb.teardown()
        return codes

    launch("wandb", overrides=["train.steps=2"])
    assert values_of([in_a_process(thrice)]) == [[1, 1, 0]]
    (found,) = written()
    assert found.curves() == curves("run")


@pytest.mark.parametrize("options", [{"project": "a/b"}, {"tags": [""]}, {"tags": ["x" * 65]}])
def test_what_wandb_would_reject_is_refused_with_the_config(options):
    with pytest.raises(ConfigError, match=f"plugins.wandb.{next(iter(options))}"):
        launch("wandb", **options)
