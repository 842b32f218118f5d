import gc
import json
import os
import random
import signal
import sys
import time
from concurrent.futures import Future

import numpy as np
import pytest
import torch

import hookloop
from hookloop._loop import batches, prefetch
from hookloop.testing._stand_in.streams import Stream
from hookloop_checkpoint import Checkpoint
from hookloop_telemetry import Telemetry, _steps
from hookloop_telemetry._durations import DurationStats
from hookloop_telemetry._spans import SpanRecorder
from processes import in_a_process, on_ranks, on_stand_in
from scarcity import Scarcity
from support import Regression, plugin, rows, scored_by, train, weights
from tagging import Tagging

EVERY_TWO = {"eval": {"every": 2, "batch_size": 4}}


def test_the_spans_of_a_resumed_run_nest_as_documented(written):
    pause = plugin(on_step_end=lambda run: run.pause("the test"))
    train(Regression(test_samples=3), Telemetry(), Checkpoint(), pause, steps=3)
    assert written.outcomes() == {"training": "paused", "application": "paused"}

    train(Regression(test_samples=3), Telemetry(), Checkpoint(), steps=3)
    assert written.outcomes(launch=2) == {}
    spans = written.spans(launch=2)
    assert spans[-1]["name"] == "application"
    names, children = {span["id"]: span["name"] for span in spans}, {}
    for span in spans[:-1]:
        children.setdefault(names[span["parent"]], set()).add(span["name"])
    children["application"].discard("checkpoint_wait")  # if the write was slower than the test
    set_up = ("distributed", "dataset", "loader", "model", "parallel", "optimizer")
    assert children == {
        "application": {f"{each}_setup" for each in set_up}
        | {"checkpoint_load", "training", "checkpoint_write", "test"},
        "training": {"step", "validation", "checkpoint_save"},
        "step": {"data_wait", "forward", "backward", "optimizer"},
        "validation": {"validation_batch"},
        "test": {"test_batch"},
    }
    assert [span["attributes"]["step"] for span in written.spans("step", launch=2)] == [2, 3]


@pytest.mark.parametrize("is_busy", [False, True])
def test_loading_ahead_is_a_data_wait_unless_the_device_is_busy(
    clock, written, monkeypatch, is_busy
):
    monkeypatch.setattr(Stream, "query", lambda _: not is_busy)
    for module in (batches, prefetch):
        monkeypatch.setattr(module, "perf_counter", time.perf_counter)
    task = hookloop.Task(
        model=lambda: torch.nn.Linear(1, 1),
        train=range(12),
        collate=lambda samples: clock.spend(5) or torch.ones(len(samples), 1),
        loss=lambda model, batch: model(batch).mean(),
    )

    def job(_waits):
        slow = clock.taking(compute_loss=2, backward=3)
        return train(task, slow, Telemetry(), steps=2, device="stand_in").data_wait

    assert on_stand_in(job) == [5 if is_busy else 10]
    step = written.spans("step")[0]
    phases = [(s["name"], *clock.interval(s)) for s in written.spans() if s["parent"] == step["id"]]
    ending = [("optimizer", 10, 15)] if is_busy else [("data_wait", 10, 15), ("optimizer", 15, 15)]
    assert phases == [("data_wait", 0, 5), ("forward", 5, 7), ("backward", 7, 10), *ending]


def test_a_step_of_two_batches_has_the_hand_worked_phases(clock, written):
    slow = clock.taking(fetch_batch=1, compute_loss=2, backward=3, optimizer_step=4)
    outside = plugin(on_step_start=lambda: clock.spend(10), on_step_end=lambda: clock.spend(9))
    train(Regression(val_samples=0), slow, outside, Telemetry(), steps=1, micro_batch_size=2)
    [step] = written.spans("step")
    phases = [(s["name"], *clock.interval(s)) for s in written.spans() if s["parent"] == step["id"]]
    assert clock.interval(step) == (10, 26)
    assert phases == [
        *[("data_wait", 10, 11), ("forward", 11, 13), ("backward", 13, 16)],
        *[("data_wait", 16, 17), ("forward", 17, 19), ("backward", 19, 22)],
        ("optimizer", 22, 26),
    ]
    assert written.summary()["durations"]["backward"]["mean_ns"] == 6e9


def test_statistics_cover_every_step_though_few_are_stored(clock, written):
    slow = clock.taking(fetch_batch=lambda run: (run.step * 7 % 200 + 1) / 1e3, backward=0.5)
    train(Regression(val_samples=0), Telemetry(keep=5), slow, steps=200)
    found = written.summary()["durations"]
    milliseconds = {"mean": 100.5, "min": 1, "p50": 100, "p90": 180, "p99": 198, "max": 200}
    for name, more in (("data_wait", 0), ("step", 500)):
        expected = {f"{key}_ns": (value + more) * 1e6 for key, value in milliseconds.items()}
        assert found[name] == {"count": 200, **expected}
    assert 5 < len(written.spans("step")) < 20


def test_a_million_durations_take_bounded_room_and_keep_their_percentiles():
    values = np.random.default_rng(0).lognormal(15, 1, 10**6).astype(np.int64)
    durations = DurationStats()
    for value in values.tolist():
        durations.add(value)
    assert len(durations._rounded) + len(durations._waiting) < 5000
    found = durations.statistics()
    assert (found["mean_ns"], found["max_ns"]) == (pytest.approx(values.mean()), values.max())
    for percent in (50, 90, 99):
        assert found[f"p{percent}_ns"] == pytest.approx(np.percentile(values, percent), rel=0.005)
    spans = SpanRecorder(keep=100)
    assert 900 < sum(spans.should_store("step") for _ in range(10**6)) < 1100


def test_steps_leave_nothing_behind_even_with_no_flush(clock):
    blocks = {}

    def measure(run):
        if run.step in (1030, 2054):
            gc.collect()
            blocks[run.step] = sys.getallocatedblocks()

    train(None, Telemetry(keep=1), plugin(on_step_end=measure), steps=2054)
    assert blocks[2054] - blocks[1030] < 500


def test_spans_carry_the_counters_of_the_last_row_and_read_none_between(written, monkeypatch):
    def compute_loss(run, model, batch):
        run.count("tokens", torch.tensor(10))
        return model(batch[0]).square().mean()

    asked, counters = [], hookloop.Run.counters.fget
    spy = property(lambda run: (asked.append(run.step), counters(run))[1])
    monkeypatch.setattr(hookloop.Run, "counters", spy)
    train(scored_by(compute_loss), Telemetry(), steps=4, log_every=2)
    assert set(asked) == {0, 4}  # at the start, and for the validation
    third, [validation] = written.spans("step")[2], written.spans("validation")
    assert third["attributes"] == {"step": 3, "samples": 8, "tokens": 20, "counted_at": 2}
    totals = {"step": 4, "samples": 16, "tokens": 40, "counted_at": 4}
    assert validation["attributes"] == totals | {"split": "val"}


@pytest.mark.parametrize(
    ("hook", "inner"),
    [
        ("on_run_start", ""),
        ("build_dataset", "dataset_setup"),
        ("build_model", "model_setup"),
        ("build_optimizer", "optimizer_setup"),
        ("load_checkpoint", "checkpoint_load"),
        ("on_step_start", "training"),
        ("fetch_batch", "training step data_wait"),
        ("compute_loss", "training step forward"),
        ("backward", "training step backward"),
        ("optimizer_step", "training step optimizer"),
        ("on_step_end", "training"),
        ("on_eval_batch_end", "training validation validation_batch"),
        ("save_checkpoint", "training checkpoint_save"),
        ("on_train_end", ""),
    ],
)
@pytest.mark.parametrize(
    ("kind", "outcome"), [(ValueError, "error"), (KeyboardInterrupt, "interrupted")]
)
def test_whatever_fails_every_span_is_closed_with_its_outcome(written, hook, inner, kind, outcome):
    def fail():
        raise kind("no good")

    def fail_inside():
        yield
        return fail()

    saving = Checkpoint(every=2, background=False)
    failing = plugin(**{hook: fail if hook.startswith("on_") else fail_inside})
    with pytest.raises(kind, match="no good"):
        train(None, failing, Telemetry(), saving, steps=4, sections=EVERY_TWO)
    assert written.outcomes() == dict.fromkeys(["application", *inner.split()], outcome)
    assert written.spans("application")[0]["error"] == f"{kind.__name__}: no good"
    assert (written.summary()["outcome"], written.summary()["open"]) == (outcome, [])


def test_a_signal_in_a_validation_pauses_its_spans(written):
    stop = plugin(on_eval_batch_end=lambda: os.kill(os.getpid(), signal.SIGTERM))
    job = in_a_process(lambda: train(None, Telemetry(), stop, steps=4, sections=EVERY_TWO))
    assert job.code == 128 + signal.SIGTERM
    assert written.outcomes() == dict.fromkeys(["validation", "training", "application"], "paused")


def test_a_save_has_its_stall_its_write_and_the_wait_for_it_apart(clock, written):
    class Slow(Future):
        def exception(self):  # which is how the loop waits
            if not self.done():
                clock.spend(7)
                self.set_result(None)
            return super().exception()

    writes = []

    def save_checkpoint():
        clock.spend(2)
        writes.append(Slow())
        return writes[-1]

    def on_step_end(run):
        if run.step == 1:
            run.request_checkpoint()

    def on_gradients(run):
        if run.step == 2:
            writes[0].set_exception(OSError("the disk is full"))

    store = plugin(
        save_checkpoint=save_checkpoint, on_step_end=on_step_end, on_gradients=on_gradients
    )
    train(Regression(val_samples=0), Telemetry(), store, clock.taking(backward=10), steps=4)
    saves = [span for span in written.spans() if span["name"].startswith("checkpoint_")]
    assert [(span["name"], *clock.interval(span), span.get("error")) for span in saves] == [
        ("checkpoint_load", 0, 0, None),
        ("checkpoint_save", 10, 12, None),
        ("checkpoint_write", 12, 32, "OSError: the disk is full"),
        ("checkpoint_save", 42, 44, None),
        ("checkpoint_write", 44, 51, None),
        ("checkpoint_wait", 44, 51, None),
    ]
    assert written.summary()["parts_ns"]["checkpoint"] == 11e9


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_changes_no_bit(ranks):
    def job(*plugins):
        draws = plugin(on_step_end=lambda run: run.log("drawn", random.random()))
        sections = EVERY_TWO | {"run": {"dir": f"runs/{len(plugins)}"}}
        options = {"steps": 14, "micro_batch_size": 1, "sections": sections}
        run = train(Regression(dropout=0.5), draws, *plugins, **options)
        return weights(run).tolist(), rows(run) if run.rank == 0 else None

    def compare():
        return job(Telemetry(flush_seconds=0, synchronize=True)) == job()

    assert on_ranks(ranks, compare) == [True] * ranks


def test_the_device_is_awaited_in_sampled_steps_only(monkeypatch):
    waits, steps = [], []
    monkeypatch.setattr(_steps, "_waiter", lambda _device: lambda: waits.append(len(steps)))
    count = plugin(on_step_start=lambda: steps.append(None))
    train(None, Telemetry(), count, steps=2)
    assert waits == []
    steps.clear()
    train(None, Telemetry(synchronize=True), count, steps=16)
    assert sorted(set(waits)) == [*range(1, 12), 13, 15]


def test_training_goes_on_where_nothing_can_be_written(written, caplog):
    def spoil():
        log = written.folder() / "rank-0.jsonl"
        log.unlink()
        log.mkdir()

    assert train(None, Telemetry(flush_seconds=0), plugin(on_train_start=spoil), steps=3).finished
    assert caplog.text.count("telemetry cannot write") == 1


def test_it_is_declared_by_name_and_refuses_a_bad_option():
    with pytest.raises(hookloop.ConfigError, match=r"plugins\.telemetry\.sample_every"):
        train(steps=1, sections={"plugins": {"telemetry": {"sample_every": 0}}})


def test_an_evaluation_alone_works():
    state = {"model": train(steps=1).model.state_dict()}
    config = {"train": {"steps": 1, "batch_size": 4, "device": "cpu"}}
    figures = hookloop.evaluate(config, state, task=Regression(), plugins=[Telemetry()])
    assert figures == hookloop.evaluate(config, state, task=Regression())


def test_the_trace_has_a_process_for_each_rank_and_slices_that_nest(written):
    on_ranks(2, lambda: train(None, Telemetry(), Checkpoint(every=1), steps=3).step)
    events = json.loads((written.folder() / "trace.json").read_text())["traceEvents"]
    names = {event["args"]["name"] for event in events if event["ph"] == "M"}
    assert names == {"rank 0", "rank 1", "loop", "background writes"}
    slices = [event for event in events if event["ph"] == "X"]
    assert len(slices) == len(written.spans()) + len(written.spans(rank=1))
    stacks = {}
    for event in slices:
        ends, end = stacks.setdefault(event["tid"], []), event["ts"] + event["dur"]
        while ends and ends[-1] <= event["ts"]:
            ends.pop()
        assert end <= min(ends, default=end), f"{event} overlaps a slice that does not hold it"
        ends.append(end)


def test_a_batch_that_is_tried_again_leaves_no_span_open(written):
    scarcity = Scarcity(2, "backward"), Scarcity(2, when=lambda run: run.split == "val")
    config = {"train": {"steps": 2, "batch_size": 4, "micro_batch_size": "auto", "device": "cpu"}}
    plugins = {"telemetry": Telemetry(sample_every=1), "train": scarcity[0], "val": scarcity[1]}
    hookloop.train(config, task=Tagging(), plugins=plugins)
    assert written.outcomes() == {"validation_batch": "error"}
    assert len(written.spans("step")) == 2
