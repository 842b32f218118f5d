"""The figures, on a clock that only the test moves."""

import logging
import types
from concurrent.futures import Future

import attrs
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

import hookloop
import support
from hookloop import hookimpl
from hookloop._loop import batches
from hookloop_throughput import Throughput, _stopwatch
from hookloop_throughput._meter import ThroughputMeter
from processes import on_ranks


@attrs.define
class Clock:
    now: float = 100.0

    def spend(self, seconds):
        self.now += seconds


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    for module in (_stopwatch, batches):
        monkeypatch.setattr(module, "perf_counter", lambda: clock.now)
    return clock


@attrs.define
class Samples:
    clock: Clock
    size: int

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.clock.spend(0.125)
        return torch.ones(3)


@attrs.define
class Timed:
    """A sample takes 1/8 s to load and 3/8 s to compute, so a step of four takes 2 s."""

    clock: Clock
    counts: dict = attrs.field(factory=lambda: {"tokens": 10, "flops": 1e12})
    """For each sample."""

    @hookimpl
    def build_model(self):
        return nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1))  # 20 and 6 parameters

    @hookimpl
    def build_dataset(self, split):
        return Samples(self.clock, 16 if split == "train" else 8)

    @hookimpl
    def compute_loss(self, run, model, batch):
        self.clock.spend(0.375 * len(batch))
        for name, n in self.counts.items():
            run.count(name, n * len(batch))
        return model(batch).square().mean()


def train(task, *plugins, every=None, peak=8e12, **options):
    options = {"steps": 6, "log_every": 2, "sections": {"eval": {"every": every}}, **options}
    return support.rows(support.train(task, Throughput(peak_flops=peak), *plugins, **options))


def column(rows, name):
    return [row.get(f"perf/{name}") for row in rows if "epoch" in row]


def around(seconds, clock):
    """A wrapper that takes time on both sides."""

    def wrapper():
        clock.spend(seconds)
        result = yield
        clock.spend(seconds)
        return result

    return wrapper


@pytest.mark.parametrize("micro_batch_size", [4, 3, 1])
def test_figures_are_the_hand_worked_ones_at_any_accumulation(clock, micro_batch_size):
    rows = train(Timed(clock), micro_batch_size=micro_batch_size)
    for row, eta in zip(rows[:3], (8, 4, 0), strict=True):
        perf = {name: value for name, value in row.items() if name.startswith("perf/")}
        assert perf.pop("perf/peak_memory_gib") > 0
        assert perf == {
            "perf/steps_per_sec": 0.5,
            "perf/samples_per_sec": 2,
            "perf/tokens_per_sec": 20,
            "perf/tflops_per_sec": 2,
            "perf/mfu": 0.25,
            "perf/data_wait": 0.25,
            "perf/eta_seconds": eta,
        }


@pytest.mark.parametrize(
    ("counts", "peak", "cause"),
    [
        ({"flops": 1e12}, 1e12, "the task counts too many"),
        ({"tokens": 1e12}, 156e12, "the estimate is too high"),
    ],
)
def test_an_mfu_above_1_is_kept_and_warned_of_once(clock, caplog, counts, peak, cause):
    assert column(train(Timed(clock, counts), peak=peak), "mfu") == [2, 2, 2]
    [warning] = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert warning.startswith("perf/mfu is 2, but")
    assert cause in warning
    assert "plugins.throughput.peak_flops" in warning


def test_an_mfu_of_1_is_not_warned_of(clock, caplog):
    assert column(train(Timed(clock), peak=2e12), "mfu") == [1, 1, 1]
    assert "exceed" not in caplog.text


def test_a_short_step_counts_the_samples_that_it_had(clock):
    rows = train(Timed(clock), batch_size=6, steps=3, log_every=1)  # 6, 6 and 4 samples
    assert column(rows, "samples_per_sec") == [2, 2, 2]
    assert column(rows, "steps_per_sec") == pytest.approx([1 / 3, 1 / 3, 1 / 2])


def test_validation_is_left_out_with_its_wrappers_and_its_data_wait(clock):
    swapper = support.plugin(evaluate=around(50, clock))
    run = support.train(
        Timed(clock), swapper, Throughput(), steps=6, sections={"eval": {"every": 3}}
    )
    assert column(support.rows(run), "tokens_per_sec") == [20, 20, 20]  # at steps 3, 4 and 6
    assert column(support.rows(run), "data_wait") == [0.25, 0.25, 0.25]


def test_the_eta_includes_validation_but_not_the_first_step(clock):
    compiler = support.plugin(on_step_start=lambda run: clock.spend(500 * (run.step == 0)))
    rows = train(Timed(clock), compiler, every=1, steps=4)
    # A step takes 2 s and a validation 4 s.
    assert column(rows, "eta_seconds") == [None, 12, 6, 0]


@pytest.mark.parametrize("log_every", [1, 4])
@pytest.mark.parametrize("outcome", ["saved", "background", "failed"])
def test_saves_are_left_out_with_the_gathering_and_the_waiting(clock, outcome, log_every):
    class Slow(Future):
        def exception(self, timeout=None):
            clock.spend(70)
            self.set_result(None)

    class Store:
        def state_dict(self):
            clock.spend(30)
            return {}

        def load_state_dict(self, state):
            raise AssertionError("there is nothing to load")

        @hookimpl
        def on_step_end(self, run):
            run.request_checkpoint()

        @hookimpl
        def save_checkpoint(self, run):
            clock.spend(50)
            if outcome == "failed" and run.step < 8:
                raise OSError("the disk is full")
            return Slow() if outcome == "background" else run.dir

        @hookimpl
        def on_checkpoint_saved(self):
            clock.spend(11)

    rows = train(Timed(clock), Store(), steps=8, log_every=log_every)
    assert column(rows, "tokens_per_sec") == [20] * (8 // log_every)


@pytest.mark.parametrize(
    ("event", "rates"),
    [
        ("on_train_start", [20, 20]),
        ("on_epoch_start", [10, 10]),
        ("on_step_start", [4, 4]),
        ("on_step_end", [4, 4]),
        ("on_metrics", [20, 10]),
        ("on_epoch_end", [20, 10]),
    ],
)
def test_other_plugins_time_counts_even_beside_a_save(clock, event, rates):
    busy = support.plugin(**{event: lambda: clock.spend(8)})
    store = support.plugin(
        on_step_start=lambda run: run.request_checkpoint(), save_checkpoint=lambda: clock.spend(50)
    )
    rows = train(Timed(clock), store, busy, steps=8, log_every=4)  # an epoch: 160 tokens in 8 s
    assert column(rows, "tokens_per_sec") == rates


def test_work_queued_on_a_device_falls_on_its_own_side_of_each_edge(clock, monkeypatch):
    queued = []

    def synchronized_time(_device):
        clock.spend(sum(queued))
        queued.clear()
        return clock.now

    monkeypatch.setattr(_stopwatch, "synchronized_time", synchronized_time)
    device = support.plugin(
        on_step_end=lambda run: queued.append(2) or run.request_checkpoint(),
        on_eval_end=lambda: queued.append(40),
        save_checkpoint=lambda: queued.append(60),
    )
    rows = train(Timed(clock), device, every=4, steps=8)
    assert column(rows, "tokens_per_sec") == [10] * 4


def test_a_resume_counts_only_its_own_work(clock):
    saved = {}

    def save(state):
        torch.save(state, "state.pt")
        saved["path"] = "state.pt"

    store = support.plugin(
        save_checkpoint=save, load_checkpoint=lambda: torch.load(saved["path"]) if saved else None
    )
    # The launches end between two rows, and in a validation whose row the next one writes.
    pauser = support.plugin(
        on_step_end=lambda run: run.step == 3 and run.pause("test"),
        on_eval_batch_end=lambda run: saved.setdefault("paused", run) is run and run.pause("test"),
    )
    throughput = Throughput()
    for _ in range(3):
        sections = {"eval": {"every": 5}}
        run = support.train(
            Timed(clock), throughput, store, pauser, steps=8, log_every=2, sections=sections
        )
        clock.spend(1000)
    rates = {row["step"]: row.get("perf/tokens_per_sec") for row in support.rows(run)}
    assert rates == {2: 20, 4: 20, 5: None, 6: 20, 8: 20}


def run_with(**changes):
    real = support.train(steps=1)
    view = {name: getattr(real, name) for name in dir(real) if name[0] != "_"}
    return types.SimpleNamespace(**view | changes)


def test_several_ranks_give_the_job_and_one_device(clock):
    run = run_with(world_size=4)
    meter = ThroughputMeter(run, 5e12)
    clock.spend(2)
    run.step += 1
    figures = meter.metrics({"count/samples": 4 + 16, "count/tokens": 800, "count/flops": 8e12})
    assert {
        "perf/samples_per_sec": 8,
        "perf/samples_per_sec_per_device": 2,
        "perf/tokens_per_sec": 400,
        "perf/tokens_per_sec_per_device": 100,
        "perf/tflops_per_sec": 4,
        "perf/tflops_per_sec_per_device": 1,
        "perf/mfu": 0.2,
    }.items() <= figures.items()


def test_on_several_ranks_an_epochs_first_batch_is_a_wait_too(clock):
    options = {"steps": 6, "log_every": 1, "batch_size": 8}
    on_ranks(2, lambda: support.train(Timed(clock), Throughput(), **options).step)
    assert column(support.rows("runs/run"), "data_wait") == [0.25] * 6


def notices(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "hookloop.throughput"]


def test_the_run_says_once_that_flops_are_counted(clock, caplog):
    train(Timed(clock))
    assert notices(caplog) == [
        "MFU is against a peak of 8 TFLOP/s a device, from peak_flops",
        "FLOPs come from the task's 'flops' counter",
    ]


def test_only_rank_0_says_anything(caplog):
    caplog.set_level(logging.INFO)
    ThroughputMeter(run_with(rank=1, world_size=2), None)
    assert notices(caplog) == []


def test_the_estimate_follows_freezing(clock, caplog):
    freezer = support.plugin(
        on_step_start=lambda run: run.model[0].requires_grad_(run.step < 2) and None
    )
    rows = train(Timed(clock, {"tokens": 10}), freezer, peak=1e4)
    per_token = [6 * 26, 4 * 20 + 6 * 6, 4 * 20 + 6 * 6]
    assert column(rows, "mfu") == pytest.approx([20 * n / 1e4 for n in per_token])
    assert [notice.split(":")[0] for notice in notices(caplog)[1:]] == [
        "FLOPs are estimated at 156 a token",
        "FLOPs are estimated at 116 a token",
    ]


def test_an_unknown_device_gets_no_mfu_and_one_line(clock, caplog):
    rows = train(Timed(clock), peak=None)
    assert column(rows, "mfu") == [None] * 3
    assert column(rows, "tflops_per_sec") == [2] * 3
    (line,) = [notice for notice in notices(caplog) if "MFU" in notice]
    assert "plugins.throughput.peak_flops" in line
    assert "'measure'" in line


def test_what_cannot_be_known_is_left_out(clock, caplog):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.ones(16, 3))

    def loss(model, batch):
        clock.spend(2)
        return model(batch).mean()

    task = support.plugin(
        build_model=lambda: nn.Linear(3, 1),
        build_dataset=lambda split: Stream() if split == "train" else None,
        compute_loss=loss,
    )
    first = train(task, steps=None, epochs=2)[0]
    assert {name.removeprefix("perf/") for name in first if name.startswith("perf/")} == {
        "steps_per_sec",
        "samples_per_sec",
        "data_wait",
        "peak_memory_gib",
    }
    assert notices(caplog)[1].startswith("no TFLOP/s or MFU")


def test_a_stopped_run_has_no_time_left(clock):
    stopper = support.plugin(on_step_end=lambda run: run.step == 3 and run.stop("enough"))
    assert column(train(Timed(clock), stopper), "eta_seconds") == [8, 0]


def test_evaluation_alone_gets_no_figures(clock):
    task = Timed(clock)
    state = {"model": task.build_model().state_dict()}
    config = {"train": {"steps": 1, "device": "cpu"}}
    figures = hookloop.evaluate(config, state, task=task, plugins=[Throughput()])
    assert set(figures) == {"val/loss", "test/loss"}
