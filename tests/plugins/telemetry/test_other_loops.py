import contextlib
import types
from pathlib import Path

import torch

from hookloop_telemetry import LaunchTracker


def launch(clock, first, last, *, error=None):
    """A loop that is not hookloop's. A step takes 1 + 4 s, and the save at step 2 takes 5 s."""
    job = types.SimpleNamespace(
        dir=Path("runs/run"),
        rank=0,
        world_size=1,
        device=torch.device("cpu"),
        step=first,
        broadcast=lambda number: number,
        holds_dir=lambda: True,
        replicated_parameters=tuple,
        timed=lambda add: contextlib.nullcontext(),
    )
    tracker = LaunchTracker(job, sample_every=1, keep=100, synchronize=False, flush_seconds=5)
    tracker.open_folder(otlp=None)
    with tracker.closing(tracker.open("model_setup")):
        clock.spend(5)
    tracker.begin_training()
    while job.step < last:
        tracker.begin_step()
        clock.spend(1)
        tracker.phases.switch_to("forward")
        clock.spend(4)
        job.step += 1
        tracker.count(samples=8 * job.step)
        tracker.end_step()
        if job.step == 2:
            with tracker.saving():
                clock.spend(5)
    if error is None:
        tracker.end_training()
    tracker.end(error)


def test_any_loop_gets_spans_and_goodput_through_the_tracker(clock, written, report):
    launch(clock, 0, 3, error=MemoryError())
    launch(clock, 2, 5)
    assert written.outcomes() == {"training": "error", "application": "error"}
    assert [span["attributes"]["samples"] for span in written.spans("step", launch=2)] == [
        24,
        32,
        40,
    ]
    lines = report()
    assert lines[0] == "runs/run: Goodput 44.4% of 45.0 s, to step 5 in 2 launches."
    assert {"Redone after a crash 5.00 s 11.1%", "Checkpointing 5.00 s 11.1%"} < set(lines)
    page = Path("runs/run/telemetry/report.html").read_text()
    assert "<th>Launch</th>" in page
    assert "Config" not in page


def test_a_rank_that_was_taken_for_killed_has_the_last_word(clock, written, report):
    launch(clock, 0, 1)
    log = written.folder() / "rank-0.jsonl"
    *others, root = log.read_text().splitlines(keepends=True)
    log.write_text("".join([*others, root.replace('"ok"', '"killed"'), root]))
    report("runs/run", "--trace", "trace.json")
    assert Path("trace.json").read_text().count('"application"') == 1
    assert "killed" not in Path("trace.json").read_text()
