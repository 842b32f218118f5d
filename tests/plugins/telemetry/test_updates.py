"""The spans of a step that makes several updates."""

from pathlib import Path

import pytest

from algorithms import BATCH, Gan, TwoPasses
from support import plugin, train


def run(task, *plugins, steps):
    sections = {"plugins": {"telemetry": {}}}
    train(task, *plugins, sections=sections, steps=steps, batch_size=BATCH, micro_batch_size=5)


@pytest.mark.parametrize(
    ("task", "names"),
    [(Gan, ["update/critic", "update/generator"]), (TwoPasses, ["update/policy"] * 2)],
)
def test_each_update_has_a_span_that_holds_its_phases(clock, written, task, names):
    run(task(), clock.taking(fetch_batch=1, compute_loss=2, backward=4, optimizer_step=8), steps=5)

    def inside(parent):
        return [span for span in written.spans() if span["parent"] == parent["id"]]

    def lengths(spans):
        return [(span["name"], (span["end_ns"] - span["start_ns"]) / 1e9) for span in spans]

    first, second = updates = inside(written.spans("step")[-1])
    assert lengths(updates) == [(names[0], 22), (names[1], 20)]
    passes = [("forward", 2), ("backward", 4)]
    assert lengths(inside(first)) == [("data_wait", 1), *passes] * 2 + [("optimizer", 8)]
    assert lengths(inside(second)) == passes * 2 + [("optimizer", 8)]
    assert written.outcomes() == {}
    summary = written.summary()
    assert summary["durations"][names[1]]["min_ns"] == 20e9
    assert [cost["ns"] for cost in summary["costs"] if cost["hook"] == "train_step"] == [0]


def test_a_failure_marks_its_own_update(written):
    with pytest.raises(ZeroDivisionError):
        run(Gan(), plugin(on_batch_start=lambda update: 1 / (update == "critic")), steps=5)
    failed = written.outcomes().keys()
    assert failed == {"application", "training", "step", "update/generator", "forward"}


def test_the_report_draws_each_updates_loss(report):
    run(Gan(), steps=10)
    report()
    page = Path("runs/run/telemetry/report.html").read_text()
    assert all(
        name in page for name in ("train/critic/loss", "train/generator/loss", "update/critic")
    )
