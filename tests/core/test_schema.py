"""`hookloop schema`, judged by the jsonschema library and by what hookloop itself accepts."""

import enum
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NewType

import attrs
import pytest
import yaml
from attrs.validators import ge, gt, lt, optional
from jsonschema import Draft7Validator

import support
from hookloop import ConfigError
from hookloop._cli.main import main
from hookloop._cli.schema import config_schema
from hookloop._config import options
from hookloop._config.descriptions import attribute_docs
from hookloop._config.json_schema import options_schema, type_schema
from hookloop._config.layers import load_tree
from hookloop._config.problems import Problems
from hookloop._launch.recipe import load_recipe

SAMPLES = sorted(support.ROOT.glob("sample_configs/**/*.yaml"))
START = {"task": "task: support:Regression", "train": "train: {steps: 2}"}
BASE = """
task: {use: support:Regression}
train: {steps: 2}
optimizer: sgd
schedule: {use: wsd}
plugins: {checkpoint: , second: {use: throughput}}
"""


@pytest.fixture(scope="module")
def validator():
    return Draft7Validator(json.loads(json.dumps(config_schema(), allow_nan=False)))


@pytest.fixture(autouse=True)
def _surroundings(monkeypatch):
    Path("base.yaml").write_text(BASE)
    for name, value in {"N": "3", "ON": "true", "USE": "sgd", "KIND": "bf16"}.items():
        monkeypatch.setenv(name, value)


def test_an_editor_accepts_a_sweep_file(validator):
    assert validator.is_valid({"extends": "base.yaml", "sweep": {"options": {"task.x": [1, 2]}}})
    assert not validator.is_valid({"extends": "base.yaml", "sweep": 12})


def succeeds(function):
    try:
        function()
    except ConfigError:
        return False
    return True


def verdicts(validator, text):
    """Whether hookloop, and whether the schema, accepts `text` with what it lacks of `START`."""
    if not text.startswith("extends"):
        text = "\n".join([text, *(line for key, line in START.items() if f"{key}:" not in text)])
    Path("c.yaml").write_text(text)
    return succeeds(lambda: load_recipe("c.yaml")), validator.is_valid(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "train: {steps: 1e4, batch_size: '32', epochs: 1_000, workers: 0x2, clip_norm: inf}",
        "train: {steps: '${N}', precision: '${KIND}', shuffle: '${ON}', timeout: '1${N:-5}'}",
        "train: {steps: 2, epochs: None, clip_norm: , shuffle: 'No', compile: 0, precision: BF16}",
        "train: {steps: 2, shard: Block, activation_checkpointing: [A, B]}",
        "run: {dir: 2024}\neval: {every: epoch}",
        "run: {dir: }\neval:\noptimizer:\nschedule:\nplugins:",
        "x-shared: &shared {steps: 2}\ntrain: *shared",
        "optimizer: sgd\nschedule: Cosine",
        "optimizer: ${USE}",
        "optimizer: {use: '${USE}', momentum: 0.9}",
        "optimizer: {use: SGD, momentum: 0.9, nesterov: true}",
        "optimizer: {lr: 3e-4, betas: [0.9, 99e-2], decay_biases_and_norms: false}",
        "schedule: {use: cosine, interval: epoch, warmup_ratio: 0.1}",
        "optimizer: {use: , groups: {head: {match: 'head.*', lr: 1e-2}}}",
        "optimizer: {betas: [0.9, 0.9], groups: {hidden: {use: Muon, ndim: 2, ns_steps: 3}}}",
        "optimizer: {use: 'torch.optim:SGD', momentum: 0.9}",
        "schedule: {use: cosine-restarts, period: 5}",
        "schedule: {use: 'torch.optim.lr_scheduler:StepLR', step_size: 3}",
        "task: lm",
        "task: {use: lm, files: base.yaml, prompt: 12, tokens: characters}",
        "task: {use: support:Regression, samples: 8}",
        "plugins: {progress: , throughput: true, checkpoint: false, absent: false}",
        "plugins: {Progress: {bar: false}, throughput: '${ON}'}",
        "plugins: {checkpoint: {keep: all, best: {metric: val/loss}, optional: false}}",
        "plugins: {speed: {use: throughput, peak_flops: 312e12, optional: true}}",
        "plugins: {checkpoint: {use: progress, bar: false}}",
        "plugins: {progress: {use: 'hookloop_throughput:Throughput', peak_flops: measure}}",
        "plugins: {absent: {optional: true, any: 1}, gone: {use: gone, optional: true}}",
        "extends: base.yaml",
        "extends: [base.yaml]\ntask: {samples: 8}\nplugins: {second: {peak_flops: 1e12}}",
        "extends: base.yaml\noptimizer: {momentum: 0.9}\nschedule: {decay: sqrt}",
    ],
)
def test_what_hookloop_accepts_is_valid(validator, text):
    assert verdicts(validator, text) == (True, True)


@pytest.mark.parametrize(
    "text",
    [
        "evl: {every: 2}",
        "train: {steps: 2, bacth_size: 4}",
        "train: {steps: 2.5}",
        "train: {steps: soon}",
        "train: {steps: 0}",
        "train: {steps: 2, precision: fp8}",
        "train: {steps: 2, shuffle: maybe}",
        "train: {steps: 2, batch_size: }",
        "eval: {every: step}",
        "optimizer: adamm",
        "optimizer: {use: adamm}",
        "optimizer: {wieght_decay: 0.1}",
        "optimizer: {momentum: 0.9}",
        "optimizer: {use: sgd, betas: [0.9, 0.99]}",
        "optimizer: {lr: fast}",
        "optimizer: {betas: [0.9]}",
        "schedule: {interval: batch}",
        "optimizer: {groups: {head: {match: head, lrr: 1}}}",
        "optimizer: {groups: {hidden: {use: muon, ndim: 2, betas: [0.9, 0.9]}}}",
        "optimizer: {groups: {hidden: {use: moun, ndim: 2}}}",
        "optimizer: {groups: {hidden: {ndim: 2, ns_steps: 3}}}",
        "schedule: {min_ratio: 0.1}",
        "schedule: {use: cosine, warmup: 5}",
        "schedule: {use: cosine, min_ratio: 2}",
        "task: ml",
        "task: {use: lm, layres: 2}",
        "task: {use: lm, optional: true}",
        "plugins: [progress]",
        "plugins: {progress: loud}",
        "plugins: {chekpoint: }",
        "plugins: {chekpoint: {every: 5}}",
        "plugins: {saver: {use: chekpoint}}",
        "plugins: {checkpoint: {evrey: 5}}",
        "plugins: {checkpoint: {evrey: 5, optional: true}}",
        "plugins: {checkpoint: {best: {metrik: val/loss}}}",
        "plugins: {saver: {use: checkpoint, evrey: 5}}",
        "plugins: {checkpoint: {use: progress, every: 5}}",
        "extends: base.yaml\ntrain: {stpes: 5}",
        "extends: base.yaml\nplugins: {checkpoint: {evrey: 5}}",
        "extends: base.yaml\noptimizer: {use: adam, momentum: 0.9}",
    ],
)
def test_what_hookloop_refuses_is_invalid(validator, text):
    assert verdicts(validator, text) == (False, False)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
def test_a_sample_config_is_valid(validator, path):
    validator.validate(yaml.safe_load(path.read_text()))


def test_a_base_that_names_no_task_is_valid(validator):
    for text in ("", "optimizer: {momentum: 0.9}", "plugins: {mine: {below: 1}}"):
        validator.validate(yaml.safe_load(text))


def test_the_config_that_a_run_leaves_is_valid(validator):
    support.train(steps=1, sections={"plugins": {"checkpoint": None}})
    validator.validate(yaml.safe_load(Path("runs/run/config.yaml").read_text()))


def test_every_optimizers_resolved_options_are_valid(validator):
    names = [key for key in validator.schema["definitions"] if key.startswith("optimizer.")]
    assert len(names) > 10
    for name in names:
        recipe = load_recipe("base.yaml", [name.replace(".", "=")])
        validator.validate(recipe.config.to_dict())


def test_the_command_prints_a_schema_with_descriptions_and_defaults(capsys):
    assert main(["schema"]) == 0
    printed = json.loads(capsys.readouterr().out)
    Draft7Validator.check_schema(printed)
    keep = printed["definitions"]["plugin.checkpoint"]["properties"]["keep"]
    assert keep["default"] == 3
    assert keep["description"].startswith("How many of the newest checkpoints")
    assert "over all ranks" in str(printed["properties"]["train"]["properties"]["batch_size"])
    assert "learning rate" in str(printed["definitions"]["optimizer.adamw"]["properties"]["lr"])
    assert "checkpoint" in printed["properties"]["plugins"]["properties"]
    assert "lm" not in printed["properties"]["plugins"]["properties"]


class Colour(enum.Enum):
    DARK_RED = "red"
    BLUE = 2


@attrs.define
class Tree:
    size: int = 1
    left: "Tree | None" = None


KINDS = [
    *(int, float, bool, str, Path, Any, Colour, Tree, NewType("Steps", int), Literal["a+b", 2]),
    *(int | None, int | Literal["red"], Callable[[], int] | None, list, dict, list[int]),
    *(Sequence[Tree], frozenset[str], tuple[int, ...], tuple[int, str], Mapping[str, list[int]]),
]
VALUES = [
    *("2", "-2", "2.0", "1e3", "true", "red", "Dark_Red", "a+b", "aab", "", "[]", "[1, 2]"),
    *("[1, a]", "[[1]]", "{}", "{size: 2}", "{sise: [2]}", "{left: {size: 2}}", "[{size: 2}]"),
]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_type_takes_the_same_values_in_both(kind):
    validator = Draft7Validator(type_schema(kind))
    for text in VALUES:
        Path("c.yaml").write_text(f"x: {text}")
        node = load_tree("c.yaml", (), Problems()).child("x")
        accepted = succeeds(lambda node=node: options.read(node, kind))
        # A parser hands over 2.0 as the number 2, which is one of the choices.
        same_number = text == "2.0" and kind in (Colour, Literal["a+b", 2])
        assert validator.is_valid(yaml.safe_load(text)) == (accepted or same_number), text


def test_descriptions_defaults_and_bounds_of_a_class_inside_a_function():
    @attrs.define
    class Base:
        _rate: float = attrs.field(default=math.inf, validator=[gt(0), lt(math.inf)])
        """Inherited, and on
        two lines."""

    @attrs.define
    class Options(Base):
        every: int | None = attrs.field(default=5, validator=optional(ge(1)))
        state: int = attrs.field(init=False)
        """No option."""

    found = json.loads(json.dumps(options_schema(Options), allow_nan=False))["properties"]
    assert list(found) == ["rate", "every"]
    assert found["rate"]["description"] == "Inherited, and on two lines."
    assert (found["rate"]["exclusiveMinimum"], found["every"]["minimum"]) == (0, 1)
    assert ("default" in found["rate"], found["every"]["default"]) == (False, 5)


def test_a_class_with_no_source_has_no_descriptions():
    assert attribute_docs(attrs.make_class("Made", ["size"])) == {}
