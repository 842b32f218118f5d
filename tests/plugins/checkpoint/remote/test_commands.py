"""The commands with a URL, and a place that another package adds."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hookloop
import support
from hookloop._cli.main import main
from hookloop_checkpoint import Checkpoint, load

CONFIG = """
task: {{use: tasks.py:Predicts, val_samples: 4}}
train: {{steps: 6, batch_size: 4, device: cpu}}
eval: {{every: 2}}
plugins:
  telemetry:
  checkpoint: {{remote: "{url}", every: 2, best: {{}}}}
"""

TASK = """
import hookloop, support

class Predicts(support.Regression):
    @hookloop.hookimpl
    def build_dataset(self, split):
        return super().build_dataset("val" if split == "predict" else split)
"""

SHELF = """
OBJECTS = {}

class Shelf:
    def __init__(self, url, timeout):
        self.objects = OBJECTS.setdefault(url, {})

    def get(self, key):
        if key not in self.objects:
            raise FileNotFoundError(key)
        return self.objects[key]

    def put(self, key, data):
        self.objects[key] = data

    def create(self, key, data):
        if key in self.objects:
            raise FileExistsError(key)
        self.put(key, data)

    def keys(self, folder):
        return [key for key in list(self.objects) if key.startswith(folder + "/")]

    def delete(self, keys):
        for key in keys:
            self.objects.pop(key, None)

    def close(self):
        pass
"""


def trained(url):
    Path("tasks.py").write_text(TASK)
    Path("job.yaml").write_text(CONFIG.format(url=url))
    return hookloop.train("job.yaml")


def output_of(capsys, *command, code=0):
    capsys.readouterr()
    assert main(list(command)) == code
    return capsys.readouterr().out


def test_each_command_gives_for_the_url_what_it_gives_for_the_folder(bucket, capsys):
    run = trained(bucket.url)
    before, here = bucket.contents(), str(run.dir)
    for command, *options in (["checkpoints"], ["eval", "--checkpoint", "best"]):
        assert output_of(capsys, command, bucket.url, *options) == output_of(
            capsys, command, here, *options
        )
    for place in (here, bucket.url):
        output_of(capsys, "export", place, "--checkpoint", "4")
        output_of(capsys, "predict", place)
    for name in ("model.safetensors", "predictions.jsonl"):
        assert Path(name).read_bytes() == (run.dir / name).read_bytes()
    assert load_file("model.safetensors").keys() == run.model.state_dict().keys()

    local = output_of(capsys, "report", here).splitlines()
    remote = output_of(capsys, "report", bucket.url, "--trace", "trace.json").splitlines()
    assert remote[0] == local[0].replace(here, bucket.url)
    assert bucket.url in Path("report.html").read_text()
    assert json.loads(Path("trace.json").read_text())["traceEvents"]

    config = {"train": {"steps": 1, "batch_size": 4}, "run": {"dir": "tuned"}}
    config["plugins"] = {"checkpoint": {"init_from": bucket.url}}
    starts = []
    note = support.plugin(on_train_start=lambda run: starts.append(support.weights(run)))
    hookloop.train(config, task=support.Regression(), plugins=[note])
    assert torch.equal(starts[0], support.weights(run))
    assert bucket.contents() == before


def test_the_commands_report_damage_and_a_prefix_with_no_run(folder, capsys):
    trained(folder.url)
    folder.damage("step-00000006", "state.safetensors")
    url = f"file://{folder.url}"
    assert output_of(capsys, "checkpoints", url, code=1).splitlines()[-1].split() == [
        "6",
        "damaged",
    ]
    assert load(url)["step"] == 4
    output_of(capsys, "rollback", url, "6", code=1)
    for command in ("checkpoints", "eval", "export", "report"):
        assert main([command, f"{url}-typo"]) == 2
        assert "holds no run" in capsys.readouterr().err
    assert not Path(f"{folder.url}-typo").exists()


def test_only_a_real_launch_touches_the_prefix(folder, capsys):
    run = trained(folder.url)
    config = str(run.dir / "config.yaml")
    state = load(run.dir)
    shutil.rmtree(folder.url)
    assert "smoke test passed" in output_of(capsys, "train", "job.yaml", "--smoke")
    assert "OK" in output_of(capsys, "verify-resume", "job.yaml", "--steps", "2")
    assert hookloop.evaluate(config, state)
    assert list(hookloop.predict(config, state))
    with hookloop.sandbox(config):  # `hookloop replay` is built on this.
        pass
    assert not Path(folder.url).exists()


def test_another_package_adds_a_place_and_keeps_the_policy_and_the_commands(job, wipe, capsys):
    Path("shelf.py").write_text(SHELF)
    Path("shelf-1.0.dist-info").mkdir()
    Path("shelf-1.0.dist-info/METADATA").write_text("Name: shelf\nVersion: 1.0\n")
    Path("shelf-1.0.dist-info/entry_points.txt").write_text(
        "[hookloop.storage]\nshelf = shelf:Shelf"
    )
    job.train(remote="shelf://top", pause_at=3, every=1, keep=2)
    wipe()
    assert job.ends_as_if_unbroken(remote="shelf://top", every=1, keep=2) == 3
    rows = output_of(capsys, "checkpoints", "shelf://top").splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["5", "6"]


def test_a_missing_obstore_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(hookloop.ConfigError, match="pip install obstore"):
        support.train(None, Checkpoint(remote="s3://bucket/run"), steps=1)
