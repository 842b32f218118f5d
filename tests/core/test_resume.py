"""Core's half of resuming, with a storage plugin of ten lines."""

import collections
import logging
import math
import random
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hookloop
from augmenting import Augmenting, Historian, JsonStore, Noisy, load_json, pause_after
from hookloop import ConfigError, hookimpl
from support import Regression, event_recorder, plugin, rows, train, weights

JOB = {"epochs": 2, "batch_size": 4, "micro_batch_size": 2, "log_every": 3, "clip_norm": 1.0}
SECTIONS = {"eval": {"every": 3}, "optimizer": {"lr": 0.05}, "schedule": {"warmup_steps": 3}}


def launch(folder, task, *plugins, sections=None, **options):
    historian = Historian()
    sections = SECTIONS | {"run": {"dir": folder}} | (sections or {})
    run = train(task, historian, JsonStore(), *plugins, sections=sections, **JOB | options)
    state = {name: value.tolist() for name, value in run.model.state_dict().items()}
    return run, (state, rows(run), repr(historian.seen))


def interrupted(folder, make_task, stops, **options):
    for stop in stops:
        run, _ = launch(folder, make_task(), pause_after(stop), **options)
        assert (run.step, run.finished) == (stop, False)
    return launch(folder, make_task(), **options)[1]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_stop_after_every_step_changes_no_bit(precision):
    options = {"precision": precision, "sections": {"schedule": {"use": "cosine"}}}
    run, unbroken = launch("whole", Augmenting(batch_norm=True), **options)
    assert run.step == 8
    for stop in range(1, 9):
        resumed = interrupted(f"at-{stop}", lambda: Augmenting(batch_norm=True), [stop], **options)
        assert resumed == unbroken


def test_two_stops_in_one_epoch_with_other_worker_counts():
    for stop, workers in ((1, 2), (3, 0), (4, 1)):
        launch("broken", Augmenting(), pause_after(stop), workers=workers)
    assert launch("broken", Augmenting(), workers=2)[1] == launch("whole", Augmenting())[1]


@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        ("stream", 0),
        ("stream", 2),
        ("stateful", 0),
        ("stateful", 2),
        ("own", 0),
        ("loader", 0),
        ("loader", 2),
        ("seeded loader", 0),
    ],
)
def test_streams_and_loaders_resume_after_every_step(kind, workers, caplog):
    options = {"workers": workers, "accumulate": 1 if kind in ("stream", "stateful") else 3}
    options["sections"] = {"eval": {"every": 7}}
    run, unbroken = launch("whole", Augmenting(kind), **options)
    assert (
        interrupted("broken", lambda: Augmenting(kind), range(1, run.step + 1), **options)
        == unbroken
    )
    assert "has not resumed" not in caplog.text


@settings(max_examples=15)
@given(
    kind=st.sampled_from(["indexed", "stream", "stateful"]),
    samples=st.integers(1, 12),
    size=st.integers(1, 5),
    every=st.sampled_from([None, 1, 4, "epoch"]),
    stops=st.sets(st.integers(1, 9), min_size=1, max_size=3),
)
def test_any_stops_change_no_bit(tmp_path_factory, kind, samples, size, every, stops):
    folder = tmp_path_factory.mktemp("resume")
    options = {
        "epochs": None,
        "steps": 9,
        "batch_size": size,
        "sections": {"eval": {"every": every}},
    }
    resumed = interrupted(
        folder / "broken", lambda: Augmenting(kind, samples), sorted(stops), **options
    )
    assert resumed == launch(folder / "whole", Augmenting(kind, samples), **options)[1]


@pytest.mark.parametrize("kind", ["indexed", "stateful"])
def test_a_resume_loads_no_skipped_sample(kind):
    launch("run", Augmenting(kind), pause_after(2), epochs=1)
    task = Augmenting(kind)
    launch("run", task, epochs=1)
    assert len(getattr(task.data, "samples", task.data).loaded) == 14 - 8


@pytest.mark.parametrize("as_loader", [False, True])
def test_saving_does_not_undo_set_epoch(as_loader):
    class Epochs(torch.utils.data.IterableDataset):
        def set_epoch(self, epoch):
            self.state = {"epoch": epoch, "at": 0}

        def __iter__(self):
            while self.state["at"] < 2:
                self.state["at"] += 1
                yield torch.tensor([self.state["epoch"]])

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    seen = []
    for stop in (1, 2, None):
        task = plugin(
            build_model=lambda: torch.nn.Linear(1, 1),
            build_dataset=lambda split: Epochs() if split == "train" else None,
            build_loader=lambda dataset: dataset if as_loader else None,
            compute_loss=lambda model, batch: seen.append(batch.item()) or model.weight.sum(),
        )
        train(task, JsonStore(), pause_after(stop), epochs=3, batch_size=1)
    assert seen == [0, 0, 1, 1, 2, 2]


def test_a_stop_between_two_validation_sets_outlasts_a_pause():
    pauser = plugin(
        on_eval_batch_end=lambda run: run.pause("test"), on_eval_end=lambda run: run.stop("enough")
    )
    options = {"sections": {"eval": {"every": 3, "batch_size": 9}}}
    assert not launch("run", Augmenting(), pauser, **options)[0].finished
    run, _ = launch("run", Augmenting(), **options)
    assert (run.step, run.stop_reason, run.finished) == (3, "enough", True)


def test_a_failed_step_does_not_leave_its_lr_scale():
    def halve(run):
        run.lr_scale /= 2

    with pytest.raises(KeyError):
        train(None, JsonStore(), plugin(on_step_start=halve), fail_once("backward", 1), steps=2)
    assert train(None, JsonStore(), plugin(on_step_start=halve), steps=2).lr_scale == 0.25


def test_data_that_cannot_resume_is_noticed(caplog):
    def unseeded(split, dataset):
        order = random.SystemRandom().sample(range(10**6), 9)
        return torch.utils.data.DataLoader(dataset, 2, sampler=order) if split == "train" else None

    task = plugin(
        build_model=lambda: torch.nn.Linear(4, 1),
        build_dataset=lambda split: Noisy(9),
        compute_loss=lambda model, batch: model(batch[0]).mean(),
        build_loader=unseeded,
    )
    launch("run", task, pause_after(1))
    launch("run", task)
    assert "has not resumed where it stopped" in caplog.text


@pytest.mark.parametrize("split", ["val/a", "val/b", "test"])
def test_an_evaluation_that_is_cut_short_is_repeated_and_no_other(split):
    cut = plugin(on_eval_batch_start=lambda run: run.pause("test") if run.split == split else None)
    options = {"sections": {"eval": {"every": 3, "batch_size": 1}}}
    assert not launch("broken", Augmenting(), cut, **options)[0].finished
    assert (
        launch("broken", Augmenting(), **options)[1] == launch("whole", Augmenting(), **options)[1]
    )


def test_rows_past_the_checkpoint_are_set_aside_and_written_again():
    launch("broken", Augmenting(), pause_after(4))
    checkpoint = Path("broken/state.json").read_text()
    launch("broken", Augmenting(), pause_after(7))
    Path("broken/state.json").write_text(checkpoint)
    with Path("broken/metrics.jsonl").open("a") as log:
        log.write('{"step": 9, "torn')
    assert launch("broken", Augmenting())[1] == launch("whole", Augmenting())[1]
    assert Path("broken/earlier/2/metrics.jsonl").read_text().endswith('"torn')


@pytest.mark.parametrize("stop", [False, True])
def test_a_finished_run_says_so_and_does_nothing(stop, caplog):
    stopper = plugin(on_metrics=lambda run: run.stop("done") if stop else None)
    first, result = launch("run", Augmenting(), stopper)
    recorder, seen = event_recorder()
    again, (state, logged, _) = launch("run", Augmenting(), recorder, epochs=9 if stop else 2)
    assert [name for name, _ in seen] == ["on_run_start", "on_run_end"]
    assert (state, logged, again.metrics, again.finished) == (*result[:2], first.metrics, True)
    assert "is finished" in caplog.text


def test_a_longer_run_goes_ahead_and_says_what_became_of_the_schedule(caplog):
    sections = {"schedule": "linear", "optimizer": {"lr": 0.8}}
    train(None, JsonStore(), steps=4, sections=sections)
    run = train(None, JsonStore(), steps=8, log_every=1, sections=sections)
    assert [row["train/lr"] for row in rows(run)] == pytest.approx([0.2, 0.4, 0.3, 0.2, 0.1])
    assert "train.steps: 4 -> 8" in caplog.text
    assert "now has 8 steps, not 4" in caplog.text
    assert "a rate of 0.4" in caplog.text


def from_yaml(*overrides, pause=3, **keywords):
    config = {
        "task": {"use": "augmenting:Augmenting"},
        "train": {"steps": 6, "batch_size": 4, "device": "cpu", "log_every": 1},
        "plugins": {"store": {"use": "augmenting:JsonStore"}},
    }
    return hookloop.train(config, overrides=overrides, plugins=[pause_after(pause)], **keywords)


@pytest.mark.parametrize(
    "change",
    [
        "optimizer.lr=0.5",
        "optimizer=sgd",
        "schedule=cosine",
        "run.seed=1",
        "train.batch_size=2",
        "train.steps=5",
        "train.clip_norm=1",
        "task.samples=15",
        "plugins.history.use=augmenting:Historian",
    ],
)
def test_changed_maths_is_refused_unless_accepted(change):
    from_yaml()
    before = Path("runs/run/config.yaml").read_text()
    key = change.partition("=")[0]
    with pytest.raises(ConfigError, match=rf"(?s){key}.*-> .*\(maths\).*--accept-changes"):
        from_yaml(change)
    assert Path("runs/run/config.yaml").read_text() == before
    assert from_yaml(change, accept_changes=True).finished


def test_an_edited_default_counts_by_the_value_in_force():
    def launch_with(options, *overrides):
        body = "".join(f"    {option}\n" for option in options)
        Path("mine.py").write_text(
            f"import attrs, augmenting\n@attrs.define\nclass Mine(augmenting.Augmenting):\n{body}"
        )
        return from_yaml("task.use=mine.py:Mine", *overrides)

    launch_with(["rate: float = 0.1"])
    with pytest.raises(ConfigError, match=r"task\.rate: 0\.1 -> 0\.5 +\(maths\)"):
        launch_with(["rate: float = 0.5"])
    assert launch_with(["rate: float = 0.5", "added: int = 1"], "task.rate=0.1").finished


def test_what_changes_only_speed_or_output_goes_ahead(caplog):
    from_yaml()
    changes = "train.workers=1", "train.micro_batch_size=1", "eval.every=2", "optimizer.fused=false"
    run = from_yaml(*changes, "optimizer.eps=1e-8", "task.width=8")
    assert run.finished
    assert run.optimizers[0].param_groups[0]["fused"] is False
    assert "train.workers: 0 -> 1" in caplog.text


@pytest.mark.parametrize(
    "schedule", ["constant", "{use: 'torch.optim.lr_scheduler:ExponentialLR', gamma: 0.5}"]
)
def test_accepted_values_really_apply_and_the_moments_stay(schedule):
    from_yaml(f"schedule={schedule}")
    changes = f"schedule={schedule}", "optimizer.lr=0.08", "optimizer.weight_decay=0.3"
    run = from_yaml(*changes, pause=4, accept_changes=True)
    [optimizer] = run.optimizers
    assert run.metrics["train/lr"] == pytest.approx(0.08 if schedule == "constant" else 0.01)
    assert optimizer.param_groups[0]["weight_decay"] == 0.3
    assert {state["step"].item() for state in optimizer.state.values()} == {4}


def test_another_batch_size_carries_on_at_the_same_sample():
    from_yaml(pause=2)
    run = from_yaml("train.batch_size=5", pause=4, accept_changes=True)
    assert [row["count/samples"] for row in rows(run)] == [4, 8, 13, 14]


@pytest.mark.parametrize("name", ["sgd", "nadam", "asgd", "lbfgs", "adafactor", "rprop"])
def test_other_optimizers_and_torchs_schedulers_resume(name):
    schedule = {"use": "torch.optim.lr_scheduler:MultiStepLR", "milestones": [2, 5]}
    options = {"sections": {"optimizer": {"use": name, "lr": 0.01}, "schedule": schedule}}
    resumed = interrupted("broken", Augmenting, [1, 4], **options)
    assert resumed == launch("whole", Augmenting(), **options)[1]


def test_what_a_plugin_does_to_the_optimizer_and_model_in_mid_run_is_kept():
    def frozen_at_first():
        model = yield
        model[0].requires_grad_(False)
        return model

    def unfreeze(run):
        if run.step == 2:
            run.optimizers[0].param_groups[0]["weight_decay"] = 0.5
            run.optimizers[0].add_param_group(
                {"params": run.model[0].requires_grad_().parameters()}
            )
            run.model[2].eval()

    def job(folder, *extra):
        return launch(
            folder, Augmenting(), plugin(build_model=frozen_at_first, on_step_end=unfreeze), *extra
        )[1]

    job("broken", pause_after(1))
    job("broken", pause_after(4))
    assert job("broken") == job("whole")


class Keeper:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_plugins_state_comes_back_in_its_own_types():
    state = {
        "python": random.getstate(),
        "keys": {1: "a", (2, 3): None, "$float": -math.inf},
        "kinds": [b"\xff", {4}, collections.deque([1], 5), collections.Counter("aa"), np.int8(3)],
        "arrays": [np.arange(3, dtype=np.uint32), torch.ones(2, dtype=torch.bfloat16)],
    }
    train(None, Keeper(state), JsonStore(), pause_after(1), steps=2)
    keeper = Keeper()
    train(None, keeper, JsonStore(), steps=2)
    assert repr(keeper.state) == repr(state)


def test_state_that_cannot_be_stored_fails_before_the_first_step():
    recorder, seen = event_recorder(["on_step_start"])
    with pytest.raises(TypeError, match=r"state_dict\(\) of 'keeper'\['when'\] is a PosixPath"):
        train(None, Keeper({"when": Path()}), JsonStore(), recorder, steps=2)
    assert not seen


def fail_once(hook, step):
    def fail(run):
        if run.step == step:
            raise KeyError("planted")
        return (yield)

    def fail_plainly(run):
        if run.step == step:
            raise KeyError("planted")

    return plugin(**{hook: fail_plainly if hook.startswith("on_") else fail})


@pytest.mark.parametrize(
    ("hook", "batch_norm", "saved"),
    [
        ("fetch_batch", True, True),
        ("compute_loss", False, True),
        ("on_gradients", False, True),
        ("on_eval_batch_end", True, True),
        ("on_step_end", True, True),
        ("on_metrics", True, True),
        ("backward", True, False),
        ("optimizer_step", False, False),
        ("on_eval_end", False, False),
    ],
)
def test_an_exception_saves_only_the_state_of_a_whole_step(hook, batch_norm, saved):
    with pytest.raises(KeyError):
        launch("broken", Augmenting(batch_norm=batch_norm), fail_once(hook, 6))
    assert (load_json("broken") or {}).get("step") == (6 if saved else None)
    resumed = launch("broken", Augmenting(batch_norm=batch_norm))[1]
    assert resumed == launch("whole", Augmenting(batch_norm=batch_norm))[1]


def test_an_exception_does_not_save_what_a_plugin_has_half_done():
    class Counter(Keeper):
        @hookimpl
        def on_batch_start(self):
            self.state += 1

    def shake(run):
        with torch.no_grad():
            run.model[0].weight += 1

    for folder, meddler in {"a": Counter(0), "b": plugin(on_step_start=shake)}.items():
        with pytest.raises(KeyError):
            launch(folder, Augmenting(), meddler, fail_once("backward", 2))
        assert load_json(folder) is None


def test_saves_come_after_the_steps_events_and_finish_before_the_run_ends():
    class Lazy(Future):
        def exception(self):
            self.set_result(Path("stored"))
            return super().exception()

    recorder, seen = event_recorder(["on_metrics", "on_epoch_end", "on_run_end"])
    storage = plugin(
        on_batch_start=lambda run: run.request_checkpoint() if run.step == 4 else None,
        save_checkpoint=lambda state: seen.append(("save", state["step"])) or Lazy(),
        on_checkpoint_saved=lambda step, path: seen.append((path.name, step)),
    )
    train(None, storage, recorder, steps=7)
    assert seen == [
        *[("on_metrics", 5), ("on_epoch_end", 5), ("save", 5)],
        *[("on_metrics", 7), ("stored", 5), ("save", 7), ("stored", 7), ("on_run_end", 7)],
    ]


def test_a_failed_save_is_loud_and_only_the_last_one_is_fatal(caplog):
    def full_disk():
        raise OSError(28, "No space left on device")

    failed = []
    storage = plugin(
        on_step_end=lambda run: run.request_checkpoint(),
        save_checkpoint=full_disk,
        on_checkpoint_failed=lambda step: failed.append(step),
    )
    with pytest.raises(OSError, match="No space"):
        train(None, storage, steps=3)
    assert failed == [1, 2, 3]
    assert [record.levelno for record in caplog.records] == [logging.ERROR] * 3


def test_evaluate_scores_a_state_and_leaves_the_folder_alone():
    run = train(Regression(test_samples=3), JsonStore(), steps=3)
    before = rows(run)
    config = {"train": {"steps": 3, "device": "cpu", "batch_size": 4}}
    for state in (load_json(run.dir), {"model": run.model.state_dict()}):
        scores = hookloop.evaluate(config, state, task=Regression(test_samples=3))
        assert scores == {name: run.metrics[name] for name in ("val/loss", "test/loss")}
    assert rows(run) == before


def test_weights_alone_start_a_new_run():
    first = train(steps=3)
    start = plugin(load_checkpoint=lambda: {"model": first.model.state_dict()})
    run = train(None, start, steps=1, sections={"optimizer": {"lr": 0}})
    assert run.step == 1
    assert torch.equal(weights(run), weights(first))


def test_weights_from_another_trainer_can_start_at_its_step():
    def load_checkpoint(run):
        state = {"model": run.model.state_dict(), "start": {"step": 6, "epoch": 1}}
        return (yield) or state

    seen, sections = [], {"schedule": {"use": "linear"}, "optimizer": {"lr": 1.0}}
    note = plugin(on_step_start=lambda run: seen.append(run.optimizers[0].param_groups[0]["lr"]))
    run = train(None, plugin(load_checkpoint=load_checkpoint), note, steps=8, sections=sections)
    assert (run.step, run.epoch, seen) == (8, 1, pytest.approx([2 / 8, 1 / 8]))
