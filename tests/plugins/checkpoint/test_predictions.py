"""`hookloop predict`, whose files are read back by json and by safetensors."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hookloop
from hookloop import ConfigError
from hookloop.testing import TinyTask
from hookloop_checkpoint import load
from hookloop_checkpoint._commands import predict
from hookloop_checkpoint._predictions import write_predictions
from processes import on_ranks


def test_the_command_writes_the_best_checkpoints_outputs_on_any_ranks():
    config = {
        "task": "hookloop.testing:TinyTask",
        "train": {"steps": 4, "batch_size": 4, "device": "cpu"},
        "eval": {"every": 1},
        "plugins": {"checkpoint": {"best": {"mode": "max"}}, "telemetry": {}, "progress": {}},
    }
    run = hookloop.train(config)
    assert load(run.dir, "best")["step"] < 4
    run.model.load_state_dict(load(run.dir, "best")["model"])
    expected = run.model(TinyTask().build_dataset("predict").tensors[0])

    best = [str(run.dir), "--checkpoint", "best"]
    predict([*best, "-o", "out/a.safetensors", "eval.batch_size=3"])
    torch.testing.assert_close(load_file("out/a.safetensors")["predictions"], expected)
    on_ranks(2, lambda: predict(best))
    lines = (run.dir / "predictions.jsonl").read_text().splitlines()
    torch.testing.assert_close(torch.tensor([*map(json.loads, lines)]), expected)
    with pytest.raises(ConfigError, match="--force"):
        predict(best)


def test_entries_of_several_types_are_stacked():
    halves = torch.randn(3, 3).bfloat16()
    items = [{"a": row, "id": n, "ok": torch.tensor(n > 0)} for n, row in enumerate(halves)]
    assert write_predictions(items, Path("a.safetensors")) == 3
    found = {name: tensor.tolist() for name, tensor in load_file("a.safetensors").items()}
    assert found == {"a": halves.tolist(), "id": [0, 1, 2], "ok": [False, True, True]}


def test_a_line_is_strict_json():
    write_predictions([{"x": torch.tensor([1, torch.nan]), "text": "a\nb"}], Path("a.jsonl"))
    assert Path("a.jsonl").read_text() == '{"x": [1.0, "NaN"], "text": "a\\nb"}\n'


@pytest.mark.parametrize(
    ("name", "last", "message"),
    [
        ("a.safetensors", torch.ones(3), "sample 1 has"),
        ("a.safetensors", "text", "which is a str"),
        ("a.jsonl", object(), "JSON cannot hold"),
    ],
)
def test_a_failure_leaves_the_old_file(name, last, message, tmp_path):
    path = tmp_path / "out" / name
    path.parent.mkdir()
    path.write_text("old")
    with pytest.raises(ConfigError, match=message):
        write_predictions([torch.ones(2), last], path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]
