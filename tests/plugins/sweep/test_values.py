"""What a command and a sweep file mean, and their mistakes. No trial runs here."""

import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hookloop._cli.main import main
from hookloop_sweep._arguments import split_values
from hookloop_sweep._names import grid_name
from hookloop_sweep._space import Interval
from hookloop_sweep._sweep import _outline
from support import ROOT
from sweeping import JOB, sweep


@pytest.mark.parametrize(
    "values",
    [
        ["1e-4", "3e-4"],
        ["[0.9, 0.95]", "[0.9,0.99]"],
        ["'a,b'", '"c\\",d"', "'it''s, so'", "it's", "null"],
        ["{use: sgd, groups: {a: {match: [x, ']']}}}", "adamw"],
        ["[it's, b]", "[c]"],
        ["${A:-1,2}", "a[1", "b]"],
        ["00", "01", "10"],
        [""],
    ],
)
def test_only_a_comma_outside_brackets_quotes_and_variables_splits(values):
    assert split_values("key", ",".join(values)) == values


@given(st.lists(st.recursive(st.text(",'\"[]{}\\: a#"), st.lists, max_leaves=4), min_size=1))
def test_values_that_pyyaml_has_written_come_apart_again(values):
    texts = [
        yaml.dump(value, default_flow_style=True, default_style=style, width=9999).strip()
        for value in values
        for style in "'\""
    ]
    assert split_values("key", ",".join(texts)) == texts


@pytest.mark.parametrize(
    ("key", "section", "values"),
    [
        ("optimizer.lr", "{low: 1e-4, high: 1e-2, log: true, points: 3}", "0.0001 0.001 0.01"),
        ("task.x", "{low: 0, high: 0.35, step: 0.1}", "0.0 0.1 0.2 0.3"),
        ("task.x", "{low: -1, high: 1, points: 3}", "-1.0 0.0 1.0"),
        ("optimizer.weight_decay", "{low: 0, high: 1, points: 3}", "0.0 0.5 1.0"),
        ("task.n", "{low: 1, high: 3}", "1 2 3"),
        ("task.n", "{low: 16, high: 128, log: true, points: 4}", "16 32 64 128"),
        ("run.seed", "{low: 0, high: 2}", "0 1 2"),
        ("task.label", "[1.10, no, 010]", "1.10 no 010"),
    ],
)
def test_a_range_has_the_type_of_its_option(key, section, values, capsys):
    Path("job.yaml").write_text(f"{JOB}sweep: {{options: {{{key}: {section}}}}}")
    assert sweep("--dry-run") == 0
    names = capsys.readouterr().out.splitlines()[1:]
    assert [name.partition("=")[2] for name in names] == values.split()
    assert not Path("runs").exists()


def test_no_varied_option_undoes_another():
    outline = _outline("job.yaml", ["plugins.ema=false,true", "plugins.ema.decay=0.5,0.9"])
    decays = [each.config["plugins"].get("ema", {}).get("decay") for each in outline.variants]
    assert decays == [None, 0.5, 0.9]
    outline = _outline("job.yaml", ["optimizer.lr=1,2", "optimizer={use: sgd, lr: 3},adamw"])
    assert [each.config["optimizer"]["lr"] for each in outline.variants] == [1, 1, 2, 2]


def test_points_that_make_the_same_config_are_one_trial(capsys):
    assert sweep("optimizer.lr=1e-3,0.001,1", "run.seed=0,1", "--dry-run") == 0
    description, *names = capsys.readouterr().out.split("\n  ")
    assert description.startswith("A grid of 4 trials (2 settings with 2 seeds each)")
    assert [name.partition("_")[0] for name in names] == ["lr=1e-3", "lr=1"] * 2


@pytest.mark.parametrize("command", ["train", "check"])
def test_a_command_for_one_run_points_to_the_sweep(command, capsys):
    Path("many.yaml").write_text("extends: job.yaml\nsweep: {options: {task.x: [1, 2]}}")
    assert main([command, "many.yaml"]) == main([command, "job.yaml", "task.x=1e-4,3e-4"]) == 2
    of_file, of_values = capsys.readouterr().err.splitlines()
    assert of_file.startswith("many.yaml:2: sweep: this section is for `hookloop sweep`")
    assert of_values.endswith("To try several values, use `hookloop sweep`.")


def test_the_command_line_wins_over_the_file(capsys):
    Path("job.yaml").write_text(JOB + "sweep: {options: {task.x: [1, 2], task.n: [1, 2]}}")
    assert sweep("task.x=5", "task.n=3,4", "--dry-run") == 0
    assert capsys.readouterr().out.split()[-3:] == ["runs/job.", "n=3", "n=4"]


@given(st.floats(1e-9, 1e6), st.floats(1.0001, 1e6), st.floats(0, 1), st.booleans())
def test_a_rounded_draw_is_close_and_in_its_range_and_is_known_again(low, ratio, share, log):
    low = float(f"{low:.6g}")
    interval = Interval(low, float(f"{low * ratio:.6g}"), log, None, is_whole=False)
    number = low + share * (interval.high - low)
    text = interval.spell(number)
    assert interval.holds(text)
    assert abs(float(text) - number) <= 0.01 * (
        min(number, interval.high) if log else interval.high
    )


@given(st.lists(st.text(max_size=100), min_size=2, max_size=2, unique=True))
def test_any_value_gives_a_folder_name_of_its_own(texts):
    one, other = (grid_name({"task.label": text}) for text in texts)
    assert one != other
    assert Path(one).name == one == one.encode("ascii").decode()[:80].lstrip(".-")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("task.x=1", "there is nothing to vary"),
        ("task.x=1, 2", "has an empty value"),
        ("task.x=0,001", "looks like one number"),
        ("task.x=1,2 oops", "'oops' is no override"),
        ("task.label=choice(a,b)", "is Hydra's syntax"),
        ("task.x=1,1", "has the value 1 twice"),
        ("task.x=1,2 task.x=3", "task.x is given twice"),
        ("run.dir=a,b", "run.dir cannot be varied"),
        ("task.y=1,2", "task: unknown option 'y'"),
        ("task.x=1,2 task.n=1,13", "13 will not do.\n  in the trial with task.x=1 task.n=13\n"),
        ("task.x=1,2 sweep.metric=val/accuracy", "Set mode to max or min"),
        ("task.x=1,2 sweep.search=random", "Set 'trials'"),
        ("task.x=1,2 sweep.search=grid sweep.trials=1", "a grid runs all its points"),
        ("task.x=1,2 sweep.trails=1", "Did you mean 'trials'?"),
        ("task.x=1,2 sweep.prune=median eval.every=null", "too late to prune"),
        ("task.x=1,2 sweep.prune=median sweep.metric=test/loss", "too late to prune"),
        ("task.n=1,2,13 sweep.trials=1", "13 will not do"),
    ],
)
def test_a_mistake_on_the_command_line_is_found_before_anything_is_written(
    arguments, message, capsys
):
    assert sweep(*arguments.split()) == 2
    assert capsys.readouterr().err.count(message) == 1
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("task.x: [1, two]", "job.yaml:8: task.x: expected a number, not 'two'"),
        ("optimizer.lrr: {low: 1, high: 2}", "job.yaml:8: optimizer: unknown option 'lrr'"),
        ("task.n: {low: 0.5, high: 2}", "job.yaml:8: task.n: expected a whole number"),
        ("task.x: {low: 2, high: 1}", "job.yaml:8: sweep.options.task.x: low (2) must be less"),
        ("task.x: {low: 0, high: 1, log: true}", "a log scale cannot reach 0"),
        ("task.x: {low: a, high: 1}", "expected a number, not a"),
        ("task.x: {low: 0, high: 1, step: 2}", "wider than the range"),
        ("task.x: {min: 0, max: 1}", "unknown option 'min'"),
        ("task.n: {low: 0, high: 4, step: 0.5}", "its step must be one too"),
        ("task.n: {low: 11, high: 14}", "13 will not do"),
        ("task: {x: [1, 2]}", "The keys under sweep.options have dots"),
        ("task.x: []", "task.x has no values"),
        ("run.seed: {low: 0, high: 1e9}", "the most is 10,000"),
    ],
)
def test_a_mistake_in_a_sweep_file_is_found_before_anything_is_written(option, message, capsys):
    Path("job.yaml").write_text(f"{JOB}sweep:\n  trials: 2\n  options:\n    {option}\n")
    assert sweep() == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def test_the_manuals_commands_are_valid():
    Path("job.yaml").unlink()
    assert main(["init"]) == 0
    page = (ROOT / "docs/sweeps.md").read_text()
    Path("search.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    commands = re.findall(r"^hookloop (sweep .*)", page, re.MULTILINE)
    assert [main([*command.split(), "--dry-run"]) for command in commands] == [0, 0]


def test_a_grid_needs_the_points_of_a_range(capsys):
    assert sweep("sweep.options={task.x: {low: 0, high: 1}}") == 2
    assert "Give the range 'points' or a 'step', or set 'trials'" in capsys.readouterr().err
