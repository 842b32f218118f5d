import os
import shutil
import signal

import pytest

from hookloop_checkpoint import Checkpoint
from hookloop_telemetry import Telemetry
from processes import in_a_process, on_ranks, outcomes_on_ranks
from support import Regression, plugin, train


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise RuntimeError("a crash")


@pytest.fixture
def launch(clock):
    """Start-up takes 5 s, a step 1 s for its data and 6 s more, a validation 6 s, a save 5 s."""

    def launch(*, telemetry=True, at=None, hook=None, then=None):
        def crash(run):
            if run.step + 1 == at:
                then()

        slow = clock.taking(
            build_model=3,
            load_checkpoint=2,
            fetch_batch=1,
            compute_loss=2,
            backward=3,
            on_gradients=1,
            save_checkpoint=5,
        )
        plugins = [Checkpoint(every=4, background=False), slow]
        plugins += [Telemetry(flush_seconds=0)] * telemetry
        plugins += [plugin(**{hook: crash})] if hook else []
        train(None, *plugins, steps=10, sections={"eval": {"every": 5, "batch_size": 4}})

    return launch


def test_two_crashes_give_the_hand_worked_timeline(launch, clock, report):
    # 0-58: start-up, steps 1-6, a save at 4 and a validation at 5. Then SIGKILL, in step 7.
    killed = in_a_process(lambda: launch(at=7, hook="on_batch_end", then=kill))
    assert killed.code == -signal.SIGKILL
    # 81-139: start-up, steps 5-9, a validation at 5, a save at 8, and 7 s of step 10, which fails.
    clock.spend(81)
    with pytest.raises(RuntimeError, match="a crash"):
        launch(at=10, hook="optimizer_step", then=fail)
    # 150-180: start-up, steps 9 and 10, a validation and a save.
    clock.spend(11)
    launch()

    assert clock.ns == 180e9
    assert report()[:11] == [
        "runs/run: Goodput 33.3% of 3.00 min, to step 10 in 3 launches.",
        "",
        "Part Time Share",
        "Steps kept (goodput) 1.00 min 33.3%",
        "Start-up and exit 15.0 s 8.3%",
        "Data wait 10.0 s 5.6%",
        "Validation and test 18.0 s 10.0%",
        "Checkpointing 15.0 s 8.3%",
        "Redone after a crash 28.0 s 15.6%",  # steps 5, 6, 9 and 10
        "Between launches 34.0 s 18.9%",
        "Wall time 3.00 min 100.0%",
    ]


def test_a_step_that_fails_is_all_that_is_redone_after_a_rescue(launch, report):
    with pytest.raises(RuntimeError, match="a crash"):
        launch(at=7, hook="on_batch_end", then=fail)
    launch()
    lines = "\n".join(report())
    assert "Steps kept (goodput) 1.00 min" in lines
    assert "Redone after a crash 6.00 s" in lines
    assert "Checkpointing 20.0 s" in lines  # steps 4, 6, 8 and 10


def test_going_back_past_a_whole_launch_counts_its_steps_as_redone(launch, report):
    for step in (7, 10):
        with pytest.raises(RuntimeError, match="a crash"):
            launch(at=step, hook="optimizer_step", then=fail)
    shutil.rmtree("runs/run/checkpoints/step-00000008")
    launch()
    lines = "\n".join(report())
    assert "Steps kept (goodput) 1.00 min" in lines
    assert "Redone after a crash 1.05 min" in lines  # 5-7 and 5-10: nine steps of 7 s


def test_steps_count_by_their_own_time_and_not_by_their_number(clock, report):
    def job(*plugins):
        slow = clock.taking(backward=lambda run: run.step + 1)
        train(None, Telemetry(), Checkpoint(every=2), slow, *plugins, steps=4)

    with pytest.raises(RuntimeError, match="a crash"):
        job(plugin(optimizer_step=lambda run: fail() if run.step == 3 else None))
    job()
    lines = "\n".join(report())
    assert "Steps kept (goodput) 10.0 s" in lines
    assert "Redone after a crash 7.00 s" in lines


def test_a_launch_without_the_plugin_counts_as_time_between(launch, report):
    for step, telemetry in ((7, True), (10, False)):
        with pytest.raises(RuntimeError, match="a crash"):
            launch(at=step, hook="optimizer_step", then=fail, telemetry=telemetry)
    launch()
    lines = "\n".join(report())
    assert "Steps kept (goodput) 48.0 s" in lines  # 1-6, 9 and 10
    assert "Between launches 58.0 s" in lines


def test_running_a_finished_run_again_adds_no_time(launch, clock, report):
    launch()
    before = report()
    clock.spend(1e6)
    launch()
    assert report()[: len(before) - 1] == before[:-1]  # Its warning follows these lines.


def test_on_the_real_clock_the_parts_add_up_to_the_nanosecond(written):
    task = Regression(test_samples=3)
    train(task, Telemetry(), Checkpoint(every=3), steps=12, sections={"eval": {"every": 4}})
    parts, [whole] = written.summary()["parts_ns"], written.spans("application")
    assert sum(parts.values()) == whole["end_ns"] - whole["start_ns"]
    assert parts.pop("redone") == 0
    assert min(parts.values()) > 0


@pytest.mark.parametrize(
    ("strategy", "hook"),
    [("ddp", "compute_loss"), ("ddp", "backward"), ("ddp", "on_step_end"), ("fsdp", "fetch_batch")],
)
def test_it_names_the_slowest_rank_and_not_one_that_waits(clock, report, strategy, hook):
    def wait_for_rank_one(run):
        result = yield
        clock.spend(5 * (run.rank == 0))
        return result

    def job():
        slow = clock.taking(**{hook: lambda run: 4 * run.rank})
        train(None, Telemetry(), slow, plugin(backward=wait_for_rank_one), steps=3, **options)

    options = {"strategy": strategy}
    on_ranks(2, job)
    assert report()[1].startswith("Slowest: rank 1 on ")
    assert report()[1].endswith("4.00 s of its own work in a step. The others' median is 0.")


def test_two_killed_ranks_resume_as_one_and_their_spans_are_closed(written, report):
    def job(*plugins):
        saving = Checkpoint(every=2, background=False)
        train(None, Telemetry(flush_seconds=0), saving, *plugins, steps=6)

    killer = plugin(on_step_start=lambda run: kill() if run.step == 3 else None)
    assert [each.code for each in outcomes_on_ranks(2, lambda: job(killer))] == [-9, -9]
    job()
    for rank in (0, 1):
        assert written.outcomes(rank=rank) == {"training": "killed", "application": "killed"}
    assert (written.summary(rank=1)["last_step"], written.summary(launch=2)["first_step"]) == (3, 2)
    assert report()[0].endswith("to step 6 in 2 launches.")
