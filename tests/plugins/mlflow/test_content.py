"""What a run looks like on the server."""

import io
import json
import math
import threading
import wave
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hookloop import ConfigError
from hookloop_mlflow import MLflow
from processes import on_ranks, outcomes_on_ranks
from support import plugin
from tracked import (
    PIXELS,
    TEXT,
    before_step,
    curves,
    launch,
    logging_names,
    send,
    showing_media,
)

HUB = """
import attrs
from hookloop import hookimpl

@attrs.define
class Hub:
    api_key: str
    @hookimpl
    def on_train_start(self): pass
"""


def test_the_server_gets_the_config_the_environment_every_metric_and_the_media(server, capsys):
    launch("mlflow", showing_media(), tags={"team": "speech"})
    assert server.own_runs() == []
    assert send("mlflow", "run") == 0

    (run,) = server.own_runs()
    assert f"/runs/{run['run_id']}\n" in capsys.readouterr().out
    assert (run["run_name"], run["status"]) == ("run", "FINISHED")
    assert server.curves(run) == curves("run")
    assert "test/loss" in run["metrics"]
    expected = {"train.steps": "12", "task.use": "support:Regression", "train.shuffle": "true"}
    assert expected.items() <= run["params"].items()
    environment = json.loads(Path("run/environment.json").read_text())
    assert run["tags"]["hookloop.env.torch"] == environment["torch"]
    assert run["tags"]["team"] == "speech"
    assert server.file(run, "config.yaml") == Path("run/config.yaml").read_bytes()

    media = ["_/up/{}.png", "sample/{}.txt", "spread/{}.json", "tone/{}.wav"]
    media = [name.format(f"{step:08d}") for name in media for step in (6, 12)]
    media = [f"media/{name}" for name in sorted([*media, "prompt/00000000.txt"])]
    assert server.files(run) == ["config.yaml", "environment.json", *media]
    assert server.file(run, "media/sample/00000006.txt").decode() == TEXT
    picture = Image.open(io.BytesIO(server.file(run, "media/_/up/00000006.png")))
    assert np.array_equal(picture, PIXELS.permute(1, 2, 0))
    with wave.open(io.BytesIO(server.file(run, "media/tone/00000012.wav"))) as sound:
        levels = np.frombuffer(sound.readframes(9), np.int16).tolist()
        assert (sound.getframerate(), levels) == (8000, [0, 32767, -32767])
    histogram = json.loads(server.file(run, "media/spread/00000006.json"))
    assert histogram == {"edges": [*range(65)], "counts": [2, *[0] * 62, 1], "nonfinite": 1}


def test_names_that_mlflow_rejects_are_mapped_and_stay_apart(server):
    values = {"acc@1": 1, "a(b)": 2, "a[b]": 3, "x//y/": 4, "é" * 300: 5, "nan": math.nan}
    launch("mlflow", logging_names(**values), overrides=["train.steps=2"])
    assert send("mlflow", "run") == send("mlflow", "run") == 0
    (run,) = server.own_runs()
    prefix = "hookloop.name."
    names = {k.removeprefix(prefix): v for k, v in run["tags"].items() if k.startswith(prefix)}
    assert {names.get(k, k): points for k, points in server.curves(run).items()} == curves("run")
    assert names["acc_at_1"] == "acc@1"
    assert {names["a_b_"], names["a_b__2"]} == {"a(b)", "a[b]"}


@given(st.lists(st.sampled_from("..//@ a:(\n\0é\ud800😀")).map("".join))
def test_mlflow_accepts_any_fitted_name(name):
    from mlflow.utils.validation import _validate_metric, _validate_tag

    fitted = MLflow().fit_name(name)
    _validate_metric(f"{fitted}_2", 0.0, 0, 0)
    _validate_metric(fitted, 0.0, 0, 0)
    _validate_tag(f"hookloop.name.{fitted}", "")
    assert MLflow().fit_name(fitted) == fitted


@pytest.mark.parametrize(
    ("action", "status", "ending"),
    [
        (lambda run: run.stop("no gain"), "FINISHED", "stopped: no gain"),
        (lambda run: run.pause("the time limit"), "KILLED", "paused"),
        (lambda run: 1 / 0, "FAILED", "failed: ZeroDivisionError: division by zero"),
    ],
    ids=["stopped", "paused", "failed"],
)
def test_the_status_is_the_launchs(server, action, status, ending):
    try:
        launch("mlflow", before_step(2, action))
    except ZeroDivisionError:
        assert status == "FAILED"
    send("mlflow", "run")
    (run,) = server.own_runs()
    assert (run["status"], run["tags"]["hookloop.ending"]) == (status, ending)


def test_a_first_launch_that_fails_to_start_shows_but_one_that_is_refused_does_not(server):
    def refuse():
        raise ConfigError("no such file")

    with pytest.raises(ConfigError):
        launch("mlflow", plugin(on_run_start=refuse), folder="refused")
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            launch("mlflow", plugin(on_run_start=lambda: 1 / 0), name="mine")
    assert send("mlflow", "refused", "run") == 2
    (run,) = server.own_runs()
    assert (run["run_name"], run["status"]) == ("mine", "FAILED")

    launch("mlflow", overrides=["train.steps=2"])
    send("mlflow", "run")
    failed, mended = server.own_runs()
    assert (failed["status"], mended["tags"]["hookloop.parent"]) == ("FAILED", failed["run_id"])
    assert (mended["params"]["train.steps"], server.curves(mended)) == ("2", curves("run"))


def test_a_failure_that_the_plugin_did_not_see_is_found_in_the_folder(server):
    with pytest.raises(ZeroDivisionError):
        launch("mlflow", before_step(2, lambda _: 1 / 0), overrides=["plugins.mlflow=false"])
    send("mlflow", "run")
    (run,) = server.own_runs()
    assert run["tags"]["hookloop.ending"] == "failed: ZeroDivisionError: division by zero"

    def wait_for_ever(run):  # Rank 0 hears nothing of rank 1's failure, as in an NCCL collective.
        return threading.Event().wait() if run.rank == 0 else 1 / 0

    with mock.patch("hookloop._distributed.watchdog._GRACE", 0):
        outcomes_on_ranks(2, lambda: launch("mlflow", before_step(3, wait_for_ever)))
    send("mlflow", "run")
    (run,) = server.own_runs()
    assert run["status"] == "FAILED"
    assert run["tags"]["hookloop.ending"].startswith("failed: rank 1 failed at step 4")


def test_no_secret_reaches_the_server(server, monkeypatch):
    def fail(_run):
        raise PermissionError("hunter2hunter2 is refused")

    monkeypatch.setattr("sys.orig_argv", ["train", "plugins.hub={api_key: hunter2hunter2}"])
    Path("hub.py").write_text(HUB)
    hub = ["plugins.hub={use: 'hub.py:Hub', api_key: hunter2hunter2}"]
    with pytest.raises(PermissionError):
        launch("mlflow", before_step(1, fail), overrides=hub)
    send("mlflow", "run")
    (run,) = server.own_runs()
    assert run["params"]["plugins.hub.api_key"] == "***"
    assert run["tags"]["hookloop.ending"] == "failed: PermissionError: *** is refused"
    assert "hunter2" not in str([run, *(server.file(run, name) for name in server.files(run))])


@pytest.mark.parametrize(("which", "steps"), [("last", [12]), ("kept", [8, 12])])
def test_checkpoints_are_uploaded_once_the_run_has_finished(server, which, steps):
    options = {"checkpoints": which, "overrides": ["plugins.checkpoint.keep=2"]}
    launch("mlflow", before_step(1, lambda run: run.pause("for now")), **options)
    send("mlflow", "run")
    (run,) = server.own_runs()
    assert server.files(run, "checkpoints") == []

    launch("mlflow", **options)
    assert send("mlflow", "run") == 0
    files = [file for step in steps for file in Path(f"run/checkpoints/step-{step:08d}").iterdir()]
    stored = {name: server.file(run, name) for name in server.files(run, "checkpoints")}
    assert stored == {str(file.relative_to("run")): file.read_bytes() for file in files}


def test_a_sweeps_trials_are_nested_under_one_run(server):
    for sweep, trial in [("a", "lr=1"), ("a", "lr=2"), ("b", "lr=1")]:
        folder = Path(sweep, trial)
        folder.mkdir(parents=True)
        facts = {"sweep": "rates", "sweep_id": sweep, "trial": trial, "options": {}}
        (folder / "trial.json").write_text(json.dumps(facts))
        launch("mlflow", folder=str(folder), overrides=["train.steps=1"])
    assert send("mlflow", "a", "b") == send("mlflow", "a") == 0
    runs, trials = server.own_runs(), {}
    for run in runs:
        trials.setdefault(run["tags"].get("mlflow.parentRunId"), []).append(run["run_name"])
    assert trials.pop(None) == ["rates", "rates"]
    assert sorted(map(sorted, trials.values())) == [["lr=1"], ["lr=1", "lr=2"]]
    assert trials.keys() == {run["run_id"] for run in runs if run["run_name"] == "rates"}


def test_several_ranks_make_one_run_also_without_checkpoints(server):
    def long_name(run):
        run.hook.on_media(name="é" * 300, kind="text", value="text")

    options = {"live": True, "overrides": ["plugins.checkpoint=false"]}
    on_ranks(2, lambda: launch("mlflow", plugin(on_train_end=long_name), **options).step)
    (run,) = server.own_runs()
    assert (run["status"], run["tags"]["hookloop.env.world_size"]) == ("FINISHED", "2")
    assert server.files(run, "media") == [f"media/{'é' * 100}/00000012.txt"]
    assert server.curves(run) == curves("run")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"live": True}, "no server is named"),
        ({"live": True, "uri": "localhost:5000"}, "has no scheme"),
        ({"uri": "http://me:secret@127.0.0.1"}, "has a password"),
        ({"experiment": " "}, "1 to 500 characters"),
        ({"tags": {"a@b": "c"}}, "Try 'a_at_b'"),
        ({"timeout": 0}, "timeout"),
        ({"overrides": ["plugins.other={use: mlflow}"]}, "two are mlflow trackers"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_built(options, words, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with pytest.raises(ConfigError, match=words):
        launch("mlflow", plugin(on_run_start=lambda: pytest.fail("it started")), **options)
