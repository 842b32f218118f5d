"""Whole configs: every mistake at once, and a resolved config that runs again as it is."""

import enum
import json
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import support
from hookloop import ConfigError
from hookloop._config.writer import to_yaml
from hookloop._launch.recipe import load_recipe

MINIMAL = {"task": "support:Regression", "train": {"steps": 1}}

MISTAKES = """\
run: {seed: -1}
task:
  use: mine.py:Half
  widht: 3
train:
  steps: 2.5
  steps: 3
  batch_size: 0
  precision: bf61
eval: {every: often}
optimizer: {use: adamw, lr: 0,001}
schedule: {use: cosin}
train.workers: 2
plugins:
  mine:
    use: mine.py:Mine
    optional: perhaps
    below: low
  absent:
"""
MINE = """
import attrs
from hookloop import hookimpl

@attrs.define
class Half:
    width: int = 1
    @hookimpl
    def build_model(self): ...
    @hookimpl
    def build_dataset(self, spilt): ...

@attrs.define
class Mine:
    below: float = 0.1
    @hookimpl
    def on_step_ned(self): ...
"""


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("lr", "optimizer.lr"),
        ("train.lr", "optimizer.lr"),
        ("train.seed", "run.seed"),
        ("optimizer.warmup_steps", "schedule.warmup_steps"),
        ("task.batch_size", "train.batch_size"),
    ],
)
def test_an_option_in_the_wrong_section_is_pointed_home(written, meant):
    with pytest.raises(ConfigError, match=f"did you mean '{meant}'"):
        load_recipe(MINIMAL, [f"{written}=1"])
    load_recipe(MINIMAL, [f"{meant}=1"])


def test_all_mistakes_are_reported_at_once(write):
    write("mine.py", MINE)
    with pytest.raises(ConfigError) as caught:
        load_recipe(write("c.yaml", MISTAKES), ["train.epocs=1"])
    expected = [
        ("c.yaml:1: run.seed:", ">= 0"),
        ("c.yaml:2: task: Half.build_dataset", "Did you mean 'split'?"),
        ("c.yaml:2: task:", "must implement compute_loss."),
        ("c.yaml:4: task:", "Did you mean 'width'?"),
        ("c.yaml:6: train.steps:", "whole number"),
        ("c.yaml:7: train.steps:", "lines 6 and 7"),
        ("c.yaml:8: train.batch_size:", ">= 1"),
        ("c.yaml:9: train.precision:", "Did you mean 'bf16'?"),
        ("c.yaml:10: eval.every:", "'epoch'"),
        ("c.yaml:11: optimizer.lr:", "decimal comma"),
        ("c.yaml:12: schedule.use:", "Did you mean 'cosine'?"),
        ("c.yaml:13:", "nest the keys"),
        ("c.yaml:15: plugins.mine: Mine.on_step_ned", "Did you mean 'on_step_end'?"),
        ("c.yaml:17: plugins.mine.optional:", "true or false"),
        ("c.yaml:18: plugins.mine.below:", "expected a number"),
        ("c.yaml:19: plugins.absent:", "pip install"),
        ("command line: train:", "Did you mean 'epochs'?"),
    ]
    for line, (start, fix) in zip(str(caught.value).splitlines(), expected, strict=True):
        assert line.startswith(start)
        assert fix in line


def test_an_empty_file_says_what_it_lacks(write):
    with pytest.raises(ConfigError, match=r"(?s)'epochs' or 'tokens'.*no task is named"):
        load_recipe(write("c.yaml", ""))


def test_the_run_folder_is_relative_to_the_working_directory(write):
    path = write("conf/digits.yaml", json.dumps(MINIMAL))
    assert load_recipe(path).config.run.dir == Path.cwd() / "runs/digits"
    path = write("conf/digits.yaml", json.dumps({**MINIMAL, "run": {"dir": "out"}}))
    assert load_recipe(path).config.run.dir == Path.cwd() / "out"


def test_a_section_that_a_plugin_makes_idle_is_pointed_out(caplog):
    plugin = support.plugin(build_optimizer=lambda model: None)
    assert "optimizer" not in load_recipe(MINIMAL, plugins=[plugin]).config.to_dict()
    assert not caplog.text
    load_recipe(MINIMAL, ["optimizer.lr=1"], plugins=[plugin])
    assert "ignores the 'optimizer' section" in caplog.text


def reloaded(recipe):
    """The recipe of `recipe`'s config.yaml, which must resolve to the same values."""
    text = to_yaml(recipe.config.to_dict())
    path = Path("elsewhere/config.yaml")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    again = load_recipe(path)
    first, second = (json.dumps(each.config.to_dict()) for each in (recipe, again))
    assert json.loads(first, parse_constant=str) == json.loads(second, parse_constant=str)
    return again


def task_of(recipe):
    return recipe.registry.plugins[0].instance


@attrs.define
class Anything(support.Regression):
    text: str = ""
    either: int | str | None = None
    untyped: Any = None


@pytest.fixture
def use(monkeypatch):
    """Makes a class of this file importable, and returns its name for `use`."""

    def use(cls):
        monkeypatch.setattr(support, cls.__name__, cls, raising=False)
        return f"support:{cls.__name__}"

    return use


AWKWARD = [
    *(
        "",
        " ",
        "~",
        "null",
        "None",
        "no",
        "True",
        "inf",
        ".nan",
        "1e-4",
        "010",
        "0x1f",
        "0,5",
        "<<",
    ),
    *("${A}", "$${A}", "${", "}", "a: b", " #", "- ", "\n", "\t", "\xa0", "\x85", "\ufeff", "'"),
    *('"', "\\", "*a", "&a", "!a", "[", "x-a", "---", "word " * 30),
]
# The reader keeps six of Unicode's noncharacters for itself.
letters = st.characters(exclude_characters="\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4\ufdd5")
texts = st.lists(st.sampled_from(AWKWARD) | st.text(letters, max_size=3), max_size=3).map("".join)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150)
@given(texts, st.none() | st.integers() | texts, json_values)
def test_any_value_survives_the_resolved_config(use, text, either, untyped):
    options = {"text": text, "either": either, "untyped": untyped}
    recipe = load_recipe({**MINIMAL, "task": {"use": use(Anything), **options}})
    assert repr(task_of(reloaded(recipe))) == repr(Anything(**options))


class Mode(enum.Enum):
    FAST = 1


@attrs.define
class Source:
    path: Path = attrs.field(converter=Path)
    label: str = attrs.field(default="a", converter=str.upper)
    repeat: int = attrs.field(default=1, converter=lambda n: n * 2)


@attrs.define
class Awkward(support.Regression):
    sources: list[Source] = attrs.field(factory=list)
    named: dict[int, Source] = attrs.field(factory=dict)
    percent: float = 100
    every: int = None
    scale: float = np.float64(0.5)
    mode: Mode = Mode.FAST
    tags: frozenset[str] = frozenset("ba")
    dtype: torch.dtype = torch.float32
    worst: float = attrs.field(default=float("nan"), eq=False)

    def __attrs_post_init__(self):
        self.percent /= 100


def test_options_that_a_class_alters_are_not_altered_twice(use, write):
    text = f"""
    train: {{steps: 1}}
    task:
      use: {use(Awkward)}
      sources: [{{path: a.txt, label: 010}}]
      named: {{1: {{path: b.txt, repeat: 3}}}}
      percent: 50
    """
    recipe = load_recipe(write("conf/c.yaml", text))
    folder = Path.cwd() / "conf"
    assert task_of(reloaded(recipe)) == Awkward(
        sources=[Source(folder / "a.txt", "010")],
        named={1: Source(folder / "b.txt", repeat=3)},
        percent=50,
    )


OPTIMIZERS = [
    name
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and torch.optim.Optimizer in cls.__mro__[1:]
]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_torch_optimizer_resolves_to_a_config_that_reads_back(name):
    recipe = load_recipe({**MINIMAL, "optimizer": {"use": name, "lr": 0.25}, "schedule": "wsd"})
    assert reloaded(recipe).config.to_dict()["optimizer"]["lr"] == 0.25


VALID = b"""\
x-size: &size 8
run: {dir: ${NOT_SET:-out}, seed: 1}
task: {use: "support:Regression", samples: *size, dropout: 0.5}
train:
  steps: 10
  precision: bf16
eval: {every: epoch}
optimizer:
  use: sgd
  groups:
    head: {match: ["3.*"], lr: 1e-2}
schedule: {use: cosine, warmup_steps: 2}
plugins: {off: false}
"""
SLIPS = [
    *(bytes([byte]) for byte in b"\n\t\r :,-#&*!|>'\"[]{}?%.=/\\~0\0\xff"),
    *(b"", b"${", b"<<: ", b"extends: ", b"use: ", b"null", b"1e999", b"[[]]", b"{a: 1}", b".py:"),
]


def test_the_config_to_be_mutated_is_valid(write):
    reloaded(load_recipe(write("c.yaml", VALID)))


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.sampled_from(range(len(VALID))), st.integers(0, 6), st.sampled_from(SLIPS)),
        min_size=1,
        max_size=3,
    )
)
def test_a_mutated_config_loads_or_is_refused(write, edits):
    data = VALID
    for at, length, slip in edits:
        data = data[:at] + slip + data[at + length :]
    try:
        recipe = load_recipe(write("c.yaml", data))
    except ConfigError as error:
        assert str(error).startswith("c.yaml:")  # noqa: PT017
    else:
        reloaded(recipe)


@settings(max_examples=100)
@given(st.binary() | st.lists(st.sampled_from(SLIPS)).map(b"".join))
def test_random_bytes_are_refused(write, data):
    with pytest.raises(ConfigError):
        load_recipe(write("c.yaml", data))


KEYS = ["run", "run.dir", "task", "task.use", "train", "train.steps", "eval.every", "optimizer"]
KEYS += ["optimizer.lr", "optimizer.groups", "optimizer.groups.g", "schedule.use", "plugins"]
KEYS += ["plugins.p", "plugins.p.use", "plugins.p.optional"]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(KEYS), texts | json_values.map(json.dumps)), max_size=3))
def test_any_override_loads_or_is_refused(overrides):
    try:
        recipe = load_recipe(MINIMAL, [f"{key}={text}" for key, text in overrides])
    except ConfigError as error:
        assert str(error).startswith(("command line: ", "config: "))  # noqa: PT017
    else:
        reloaded(recipe)
