"""When it saves, what it keeps, and where it starts from."""

import math
import shutil
import types

import attrs
import pytest
import torch

import hookloop
import support
from hookloop import ConfigError
from hookloop_checkpoint import Best, Checkpoint, _timer, load


def scores(values, name="val/score"):
    """A plugin that gives the validation after step n the figure `values[n - 1]`."""

    def derive_metrics(run):
        return {name: values[run.step - 1]} if run.split == "val" else None

    return support.plugin(derive_metrics=derive_metrics)


@pytest.fixture
def clock(monkeypatch):
    """`clock(hook=seconds)` is a plugin in whose hooks alone time passes."""
    now = [0.0]
    monkeypatch.setattr(_timer, "time", types.SimpleNamespace(monotonic=lambda: now[0]))

    def passing(seconds):
        def hook(run):
            now[0] += seconds(run) if callable(seconds) else seconds

        return hook

    def make(**seconds):
        return support.plugin(**{hook: passing(amount) for hook, amount in seconds.items()})

    make.now = now
    return make


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [10]),
        ({"every": 4}, [4, 8, 10]),
        ({"every": 1}, [8, 9, 10]),
        ({"every": 1, "keep": 1}, [10]),
        ({"every": 2, "keep": "all"}, [2, 4, 6, 8, 10]),
        ({"every_epoch": True, "every": 5, "keep": 9}, [3, 5, 6, 9, 10]),
    ],
)
def test_when_it_saves_and_what_stays(job, options, expected):
    job.steps, announced = 10, {}
    hear = support.plugin(on_checkpoint_saved=lambda step, path: announced.update({step: path}))
    job.train(hear, **options)
    assert job.entries() == [".run-id", *(job.folder(step).name for step in expected)]
    assert all(announced[step] == job.folder(step) for step in expected)


def test_by_default_it_saves_ten_minutes_after_the_last_save(job, clock):
    job.steps = 12
    ask = support.plugin(
        on_step_end=lambda run: run.request_checkpoint() if run.step == 5 else None
    )
    job.train(clock(on_step_start=4 * 60), ask, keep="all")
    assert job.saved() == [3, 5, 8, 11, 12]


@pytest.mark.parametrize(
    ("mode", "values", "expected"),
    [
        ("min", [5, 1, 4, 2, 3, 9], [2, 4, 6]),
        ("max", [5, 1, 4, 2, 3, 0], [1, 3, 6]),
        ("min", [math.nan, 3, -math.inf, 3, 3, math.nan], [2, 4, 6]),
        ("max", [math.nan, math.inf, math.nan, math.nan, math.nan, 1], [6]),
    ],
)
@pytest.mark.parametrize("pause_at", [None, 3, 4])
def test_the_best_are_saved_and_spared(job, mode, values, expected, pause_at):
    job.eval_every = 1
    options = {"keep": 1, "best": Best(metric="val/score", mode=mode, keep=2)}
    job.train(scores(values), pause_at=pause_at, **options)
    job.train(scores(values), **options)
    assert job.saved() == expected


def test_a_score_belongs_to_the_step_that_earned_it(job):
    weights = {}
    note = support.plugin(
        on_eval_end=lambda run: weights.update({run.step: run.model[0].weight.clone()})
    )
    best = Best(metric="val/score", mode="min", keep=2)
    job.train(scores([0, 1, 0, 5, 0, 9]), note, every=1, keep=1, best=best)
    assert job.saved() == [2, 4, 6]  # step 3 came after the best score, but has none
    assert torch.equal(load(job.dir, "best")["model"]["0.weight"], weights[2])


@pytest.mark.parametrize("name", ["val/my_loss", "val/wer"])
def test_a_validation_that_is_not_among_the_best_costs_no_save(job, name):
    job.eval_every, saves = 1, []
    hear = support.plugin(on_checkpoint_saved=lambda step: saves.append(step))
    job.train(scores([3, 4, 2, 2, 5, 6], name), hear, best=Best(metric=name))
    assert saves == [1, 3, 6]


def test_a_misspelt_metric_fails_at_the_first_validation_and_loses_no_work(job):
    with pytest.raises(ConfigError, match=r"no 'val/lsos'. Did you mean 'val/loss'"):
        job.train(best=Best(metric="val/lsos", mode="min"))
    assert job.ends_as_if_unbroken(best=Best()) == 2


def test_a_misspelt_metric_on_a_resume_costs_no_best_checkpoint(job):
    job.eval_every, values = 3, scores([1] * 6)
    job.train(values, pause_at=4, keep=1, best=Best(metric="val/score", mode="min"))
    with pytest.raises(ConfigError, match="no 'val/scor'"):
        job.train(values, every=1, keep=1, best=Best(metric="val/scor", mode="min"))
    assert job.saved() == [3, 5, 6]  # The last was saved after the failure.


def test_best_without_validation_data_fails_before_any_step(job):
    with pytest.raises(ConfigError, match="no validation data"):
        job.train(task=support.Regression(val_samples=0), best=Best())
    assert job.saved() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0}, "a resume needs the newest"),
        ({"every": 0}, "every"),
        ({"every_minutes": 0}, "null to switch it off"),
        ({"max_minutes": -1}, "more than 0"),
        ({"best": {"metric": "val/accuracy"}}, "Set mode"),
        ({"best": {"metric": "val/answer"}}, "Set mode"),
        ({"best": {"metric": "train/loss"}}, "earlier weights"),
        ({"best": {"metric": "test/loss"}}, "last step only"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ConfigError, match=message):
        support.train(steps=1, sections={"plugins": {"checkpoint": options}})


def test_pruning_removes_only_what_this_run_wrote(job, tmp_path):
    other = attrs.evolve(job, dir=tmp_path / "other")
    other.train(pause_at=1)
    shutil.copytree(other.folder(1), job.folder(1))
    assert job.train(every=1, keep="all", pause_at=5).step == 5
    (job.folder(2) / "notes.txt").write_text("the good one")
    (job.folder(4) / ".DS_Store").touch()
    job.folder(3).rename(tmp_path / "archived")
    job.folder(3).symlink_to(tmp_path / "archived")
    (job.dir / "checkpoints" / "step-by-step").mkdir()
    assert job.ends_as_if_unbroken(keep=1) == 5
    steps = [job.folder(step).name for step in (1, 2, 3, 6)]
    assert job.entries() == [".run-id", *steps, "step-by-step"]
    assert load(job.dir, 3)["step"] == 3


def test_the_time_limit_leaves_room_for_a_step_and_a_save(job, clock, before_fsync):
    job.steps, job.eval_every = 100, None
    passing = clock(on_run_start=50, on_step_start=lambda run: 100 if run.step == 0 else 10)

    def slow_disk(_):
        clock.now[0] += 3 * (clock.now[0] > 0)

    before_fsync(slow_disk)
    run = job.train(passing, max_minutes=10, every_minutes=None, background=False)
    assert (run.finished, job.saved()[-1]) == (False, run.step)
    assert 500 < clock.now[0] < 600


def test_the_time_limit_cuts_a_validation_short_and_yet_every_launch_gets_somewhere(job, clock):
    ends = []
    while not (run := job.train(clock(on_eval_batch_start=30), max_minutes=1)).finished:
        ends.append((run.step, "val/loss" in support.rows(run)[-1]))
        assert len(ends) < 10
    assert ends[0] == (2, False)
    job.ends_as_if_unbroken()


def test_the_time_limit_does_not_cut_hookloop_evaluate_short(clock):
    state = {"model": support.Regression().build_model().state_dict()}
    plugins = [Checkpoint(max_minutes=1), clock(on_eval_batch_start=600)]
    config = {"train": {"steps": 1, "batch_size": 2}}
    task = support.Regression(test_samples=5)
    assert set(hookloop.evaluate(config, state, task=task, plugins=plugins)) == {
        "val/loss",
        "test/loss",
    }


@pytest.mark.parametrize(("source", "step"), [(".", 6), ("checkpoints/step-00000004", 4)])
def test_a_new_run_starts_from_anothers_weights_and_then_resumes_its_own(job, source, step):
    job.train(every=2)
    weight = load(job.dir, step)["model"]["0.weight"]
    new, starts = attrs.evolve(job, dir=job.dir.with_name("new")), []

    def on_train_start(run):
        starts.append(
            (run.step, torch.equal(run.model[0].weight, weight), len(run.optimizers[0].state))
        )

    note = support.plugin(on_train_start=on_train_start)
    new.train(note, init_from=job.dir / source, pause_at=3)
    shutil.rmtree(job.dir)
    new.train(note, init_from=job.dir / source)
    assert starts == [(0, True, 0), (3, False, 6)]


def test_init_from_names_what_is_wrong(job, tmp_path):
    (tmp_path / "empty").mkdir()
    torch.save({}, "pickled.pt")
    other = support.train(None, Checkpoint(), steps=1).dir
    for source, message in [
        ("nowhere", "init_from: .*nowhere does not exist"),
        ("empty", "init_from: .*empty has no checkpoint"),
        ("pickled.pt", "init_from: .*no whole safetensors file"),
        (other, "do not fit the model"),
    ]:
        with pytest.raises(ConfigError, match=message):
            job.train(init_from=tmp_path / source)
