"""docs/from-lightning.md: its example runs, and what its tables name exists."""

import re
from pathlib import Path

import pytest

import hookloop
from hookloop import hookspecs
from hookloop._cli.schema import config_schema
from hookloop._plugins.lightning_hooks import COUNTERPARTS
from pages import follow
from support import ROOT, plugin, rows

PAGE = "docs/from-lightning.md"


def names_under(heading):
    """What the right-hand column of a section's table sets as code, less any value."""
    section = (ROOT / PAGE).read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    cells = " ".join(re.findall(r"^\|.*\|(.*)\|$", section, re.M))
    names = re.findall(r"`(\w[\w.-]*)(?:=\w+)?`", cells)
    assert len(names) > 20
    return names


def test_the_example_learns_and_clips():
    scope = follow(PAGE)
    assert rows("runs/classifier")[-1]["test/accuracy"] > 0.95
    assert Path("runs/classifier/model.safetensors").exists()
    assert scope["run"].step == 48
    assert rows("runs/signs")[-1]["val/accuracy"] > 0.9
    assert scope["Signs"].load_from_checkpoint("signs.ckpt").hparams.lr == 0.1

    largest = []

    def measure(run):
        largest.append(max(p.grad.abs().max() for p in run.model.parameters()))

    overrides = ["run.dir=again", "train.steps=1"]
    hookloop.train("classifier.yaml", overrides=overrides, plugins=[plugin(on_gradients=measure)])
    assert largest == [0.05]


def test_the_hooks_exist():
    for name in names_under("Hooks"):
        owner, _, member = name.rpartition(".")
        assert hasattr(hookloop.Run if owner else hookspecs, member), name


def test_the_page_and_the_error_give_the_same_counterparts():
    table = (ROOT / PAGE).read_text().split("## Hooks\n")[1].split("\n\n")[1]
    documented = {
        name: counterpart
        for names, counterpart in re.findall(r"^\| (`.*) \| (.*) \|$", table, re.M)
        for name in re.findall(r"\w+", names)
        if not hasattr(hookspecs, name)
    }
    assert documented == COUNTERPARTS

    config = {"task": "hookloop.testing:TinyTask", "train": {"steps": 1}}
    for name, counterpart in documented.items():
        with pytest.raises(hookloop.ConfigError, match=re.escape(f"here is {counterpart}.")):
            hookloop.train(config, plugins=[plugin(**{name: lambda: None})])


def test_the_options_exist():
    schema = config_schema()
    for name in names_under("Options"):
        keys, place = name.split("."), schema
        if keys[0] == "plugins":
            keys, place = keys[2:], schema["definitions"][f"plugin.{keys[1]}"]
        for key in keys:
            place = place.get("anyOf", [place])[0]["properties"][key]
