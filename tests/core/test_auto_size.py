"""`train.micro_batch_size: auto` on one rank, against runs that have the found size throughout."""

import gc
import itertools
import re
import resource
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate
from torchmetrics import SumMetric

import hookloop
from hookloop import ConfigError, hookimpl
from hookloop._cli.main import main
from hookloop.testing import differences, snapshot
from hookloop_checkpoint import load
from processes import in_a_process, on_stand_in, values_of
from scarcity import Scarcity
from support import plugin, rows, train, weights
from tagging import SGD, Tagging, in_steps, plain_loop

INPUTS = torch.linspace(-1, 1, 20 * 3).reshape(20, 3).sin()


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each retry collects garbage, which would go through all that the test runner holds."""
    gc.freeze()
    yield
    gc.unfreeze()


class Noisy:
    """Has all that a failed pass could leave a trace in: draws, buffers, metrics and counters."""

    def __init__(self, data=None, norm=lambda: nn.BatchNorm1d(4)):
        self.data, self.norm = data, norm
        self.total = SumMetric()

    @hookimpl
    def build_model(self):
        return nn.Sequential(nn.Linear(3, 4), self.norm(), nn.Dropout(0.3), nn.Linear(4, 1))

    @hookimpl
    def build_dataset(self, split):
        if split == "train" and self.data is not None:
            return self.data
        return None if split == "test" else TensorDataset(INPUTS)

    @hookimpl
    def compute_loss(self, run, model, batch):
        inputs = batch.pop().mul_(2)
        batch.append(inputs)
        self.total.update(inputs.abs().sum())
        run.count("rows", len(inputs))
        run.collect("first", inputs[:, 0])
        output = model(inputs)
        return {"loss": output.square().mean(), "mean": output.mean(), "total": self.total}


def fit(folder, size, *plugins, task=None, sections=None, **options):
    options = {"steps": 5, "batch_size": 8, "log_every": 1, "micro_batch_size": size} | options
    sections = {"run": {"dir": folder}} | (sections or {})
    return train(task or Noisy(), *plugins, sections=sections, **options)


def trained(run):
    """All that the run has left behind, but for the size itself."""
    logged = [{k: v for k, v in row.items() if k.startswith(("tr", "count"))} for row in rows(run)]
    for row in logged:
        row.pop("train/micro_batch_size", None)
    return snapshot({"model": run.model.state_dict(), "rows": logged})


@pytest.mark.parametrize("place", ["fetch", "midway", "forward", "backward"])
def test_a_retry_leaves_no_trace(place):
    scarcity = Scarcity(3, place, lambda run: run.split == "train")
    logs = plugin(on_step_start=lambda run: run.log("train/before", run.step))
    found, expected = fit("auto", "auto", scarcity, logs), fit("fixed", 2, logs)
    assert not differences(trained(found), trained(expected))
    assert scarcity.retries == [(0, "train", 4), (0, "train", 2)]
    assert {row["train/micro_batch_size"] for row in rows(found)} == {2}


def test_with_enough_memory_it_is_the_whole_step():
    found = fit("auto", "auto")
    assert not differences(trained(found), trained(fit("whole", None)))
    assert found.metrics["train/micro_batch_size"] == 8


def test_a_later_batch_of_a_later_step_fails_and_the_plain_loop_is_matched(caplog):
    task, heard = Tagging(), []
    due = [(1, 8), (3, 4)]  # the step, and the first sample of the batch

    def on_batch_end(run):
        heard.append(list(run.batch_indices))
        if due[:1] == [(run.step, run.batch_indices[0])]:
            del due[0]
            raise MemoryError

    listener = plugin(
        on_batch_end=on_batch_end, on_retry=lambda batch_size: heard.append(f"to {batch_size}")
    )
    run = fit("auto", "auto", listener, task=task, steps=6, shuffle=False, sections=SGD)
    expected, _ = plain_loop(task, in_steps(task.data("train"), 8) * 2)
    torch.testing.assert_close(weights(run), weights(expected))
    assert heard[1:5] == [[*range(8, 16)], "to 4", [8, 9, 10, 11], [12, 13, 14, 15]]
    assert heard[7:11] == [[0, 1, 2, 3], [4, 5, 6, 7], "to 2", [0, 1]]
    assert [row["train/micro_batch_size"] for row in rows(run)] == [8, 4, 4, 2, 2, 2]
    assert run.counters["samples"] == 42
    assert "out of memory at step 2, with 8 samples in a batch. Trying again with 4" in caplog.text


class OnePass(IterableDataset):
    """Gives each sample once, and cannot be started again."""

    def __init__(self):
        self.left = iter(torch.cat([INPUTS, INPUTS.cos()]))

    def __iter__(self):
        return ([row.clone()] for row in self.left)


class Rows(IterableDataset):
    def __iter__(self):
        return ([row.clone()] for row in torch.cat([INPUTS, INPUTS.cos()]))


def popping(samples):
    return default_collate([[sample.pop().add_(1)] for sample in samples])


@pytest.mark.parametrize("step", [0, 2, 4])
@pytest.mark.parametrize(("stream", "workers"), [(OnePass, 0), (Rows, 1)])
def test_a_stream_gives_the_same_samples_again(stream, workers, step):
    def job(folder, size, *plugins):
        task = Noisy(stream(), nn.Identity)
        gentle = {"optimizer": {"use": "sgd", "lr": 0.01}}
        quiet = plugin(on_train_start=lambda run: setattr(run.model[2], "p", 0.0))
        collate = plugin(build_collate=lambda split: popping if split == "train" else None)
        return fit(
            folder, size, quiet, collate, *plugins, task=task, workers=workers, sections=gentle
        )

    scarcity = Scarcity(3, "backward", lambda run: run.step >= step)
    found, expected = job("auto", "auto", scarcity), job("whole", None)
    torch.testing.assert_close(weights(found), weights(expected))
    assert scarcity.retries == [(step, "train", 4), (step, "train", 2)]
    assert found.counters == expected.counters == {"samples": 40, "rows": 40}


def test_a_stream_that_itself_runs_out_is_not_taken_to_have_ended():
    class Failing(IterableDataset):
        def __iter__(self):
            yield from itertools.islice(Rows(), 20)
            raise MemoryError

    with pytest.raises(MemoryError):
        fit("auto", "auto", task=Noisy(Failing()))


def test_a_rollout_is_cut_again_and_not_made_again():
    def job(folder, size, *plugins):
        made = []

        def build_rollout(size):
            made.append(size)
            return [[torch.randn(3)] for _ in range(2 * size)]

        task = Noisy()
        task.build_dataset = hookimpl(lambda: None)
        run = fit(folder, size, plugin(build_rollout=build_rollout), *plugins, task=task)
        assert made == [8] * 5
        return trained(run)

    assert not differences(job("auto", "auto", Scarcity(5, "backward")), job("fixed", 4))


def test_only_the_update_that_ran_out_is_made_again():
    def job(folder, size, *plugins):
        def build_optimizer(model):
            parts = {"first": model[0], "last": model[3]}
            return {name: torch.optim.SGD(part.parameters(), 0.1) for name, part in parts.items()}

        def train_step(run):
            run.update("first")
            run.update("last")

        def fetch_batch(run):
            batch = yield
            run.count("fetched", len(batch[0]))
            return batch

        turns = plugin(
            build_optimizer=build_optimizer,
            train_step=train_step,
            fetch_batch=fetch_batch,
            on_train_start=lambda run: setattr(run.model[2], "p", 0.0),
        )
        return fit(folder, size, turns, *plugins, task=Noisy(norm=nn.Identity))

    heard, updates = [], []
    scarcity = Scarcity(3, "backward", lambda _: updates[-1] == "last")
    notes = plugin(
        on_batch_start=lambda update: updates.append(update),
        on_retry=lambda update: heard.append(update),
    )
    found, expected = job("auto", "auto", scarcity, notes), job("whole", None)
    torch.testing.assert_close(weights(found), weights(expected))
    assert heard == ["last", "last"]
    assert found.counters == expected.counters
    for name in ("train/first/total", "train/last/total", "train/last/loss"):
        assert rows(found)[0][name] == pytest.approx(rows(expected)[0][name], rel=1e-5)


def test_a_gradient_from_before_the_update_is_kept():
    penalty = plugin(on_step_start=lambda run: run.model[0].weight.square().sum().backward())
    found = fit("auto", "auto", penalty, Scarcity(4, "backward"))
    assert not differences(trained(found), trained(fit("fixed", 4, penalty)))


def test_a_lazy_modules_statistics_get_no_trace():
    def job(folder, size, *plugins):
        return trained(fit(folder, size, *plugins, task=Noisy(norm=nn.LazyBatchNorm1d)))

    assert not differences(job("auto", "auto", Scarcity(4, "backward")), job("fixed", 4))


def test_an_evaluation_shrinks_by_itself_and_counts_each_sample_once():
    def job(folder, *plugins):
        kept, seeds = [], []
        keeping = plugin(
            on_eval_end=lambda run: kept.append(run.collected["first"]),
            on_eval_batch_end=lambda run: seeds.append(run.batch_seed),
        )
        return fit(folder, "auto", keeping, *plugins), kept, seeds

    scarcity = Scarcity(3, when=lambda run: run.split == "val" and run.batch_indices[0] >= 8)
    (found, kept, seeds), (expected, _, _) = job("auto", scarcity), job("whole")
    assert scarcity.retries == [(5, "val", 4), (5, "val", 2)]
    assert dict(found.metrics) == pytest.approx(dict(expected.metrics), rel=1e-5)
    assert torch.equal(kept[0], 2 * INPUTS[:, 0])
    assert len(seeds) == len(set(seeds)) == 7


def test_a_prediction_shrinks_and_keeps_its_order():
    run = fit("run", "auto", sections={"plugins": {"checkpoint": {}}})
    config = {"train": {"device": "cpu", "batch_size": 8, "micro_batch_size": "auto"}}
    scarcity = Scarcity(3, when=lambda run: run.batch_indices[0] >= 8)
    items = hookloop.predict(config, load("run"), task=Noisy(), plugins=[scarcity])
    torch.testing.assert_close(torch.stack(list(items)), run.model.eval()(INPUTS).detach())
    assert [size for _, _, size in scarcity.retries] == [4, 2]


def from_step_one(run):
    return run.step >= 1


SAVING = {"plugins": {"checkpoint": {}}, "eval": {"every": 2}}
PAUSE = plugin(on_step_end=lambda run: run.step == 3 and run.pause("a test"))


@pytest.mark.parametrize("data", [None, Rows])
def test_a_resumed_run_has_the_size_and_ends_as_an_unbroken_one(data):
    def job(folder, *plugins):
        scarcity, task = Scarcity(3, when=from_step_one), Noisy(data and data())
        jitter = plugin(build_collate=lambda: lambda s: [default_collate(s)[0] + torch.rand(())])
        run = fit(folder, "auto", scarcity, jitter, *plugins, task=task, sections=SAVING)
        return run, scarcity.retries

    straight, _ = job("straight")
    job("resumed", PAUSE)
    resumed, retries = job("resumed")
    assert retries == []
    assert not differences(trained(resumed), trained(straight))
    assert resumed.metrics["val/loss"] == straight.metrics["val/loss"]


def test_the_search_begins_again_after_a_change_that_frees_memory():
    fit("run", "auto", Scarcity(3), PAUSE, sections=SAVING)
    run = fit("run", "auto", activation_checkpointing=["Linear"], sections=SAVING)
    assert run.metrics["train/micro_batch_size"] == 8


def test_when_nothing_fits_it_says_so_and_saves_no_size():
    with pytest.raises(torch.OutOfMemoryError, match="not even one sample fits"):
        fit("run", "auto", Scarcity(0, when=from_step_one), task=Tagging(), sections=SAVING)
    assert load("run")["step"] == 1
    assert (
        fit("run", "auto", task=Tagging(), sections=SAVING).metrics["train/micro_batch_size"] == 8
    )


def test_a_recomputation_that_runs_out_names_a_size_to_set():
    def optimizer_step(run):
        scarcity.fits = 2
        run.recompute()

    scarcity = Scarcity(4)
    with pytest.raises(torch.OutOfMemoryError, match=r"up to 4 samples\. Set it to 2\."):
        fit("run", "auto", scarcity, plugin(optimizer_step=optimizer_step))


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("shapes do not match"),
        torch.distributed.DistBackendError("NCCL: out of memory"),
    ],
)
def test_other_errors_are_not_retried(error):
    def fail():
        raise error

    with pytest.raises(RuntimeError, match=str(error)):
        fit("run", "auto", plugin(on_batch_end=fail), scarcity := Scarcity(8))
    assert not scarcity.retries


def test_an_error_that_the_small_size_causes_names_it():
    with pytest.raises(
        ValueError, match=r"(?s)more than 1 value.*micro_batch_size has shrunk to 1"
    ):
        fit("run", "auto", Scarcity(1))


def test_a_failed_pass_is_freed_before_the_next():
    references, alive = [], []

    def compute_loss():
        alive.append(sum(reference() is not None for reference in references))
        result = yield
        references[:] = [weakref.ref(result["loss"])] if len(alive) == 1 else []
        return result

    fit("run", "auto", Scarcity(4, "backward"), plugin(compute_loss=compute_loss), steps=1)
    assert alive[:2] == [0, 0]


def test_a_loader_is_refused_for_training_and_left_alone_in_an_evaluation():
    loader = DataLoader(TensorDataset(INPUTS), batch_size=10)
    with pytest.raises(ConfigError, match="'auto' cannot resize the batches of a loader"):
        fit("train", "auto", task=Noisy(loader))
    loads = plugin(build_loader=lambda split: loader if split == "val" else None)
    assert "val/loss" in fit("val", "auto", loads).metrics
    with pytest.raises(torch.OutOfMemoryError, match="cannot resize the batches of a loader"):
        fit("failing", "auto", loads, Scarcity(8))


def test_manual_optimization_is_refused():
    task = type("Manual", (Noisy,), {"manual_optimization": True})()
    with pytest.raises(ConfigError, match="cannot repeat a pass of manual optimization"):
        fit("run", "auto", task=task)


@pytest.mark.parametrize(("value", "message"), [("atuo", "'auto'"), ("0", "not 0")])
def test_a_bad_size_is_refused(value, message, capsys):
    Path("job.yaml").write_text("task: tagging:Tagging\ntrain: {steps: 1}")
    assert main(["check", "job.yaml", f"train.micro_batch_size={value}"]) == 2
    assert message in capsys.readouterr().err


def test_progress_shows_the_size_as_a_whole_number(capsys):
    fit("run", "auto", Scarcity(4), steps=1, sections={"plugins": {"progress": {}}})
    assert "| micro_batch_size 4 |" in "".join(capsys.readouterr())


def test_the_smoke_test_takes_it():
    Path("job.yaml").write_text("task: tagging:Tagging\ntrain: {steps: 9, micro_batch_size: auto}")
    assert main(["train", "job.yaml", "train.device=cpu", "--smoke"]) == 0


@pytest.mark.parametrize("streams", [False, True])
def test_on_a_device_that_loads_ahead_and_defers_the_weights(streams):
    samples = Tagging().data("train")

    class Samples(IterableDataset):
        def __iter__(self):
            return iter(samples)

    class Streaming(Tagging):
        def data(self, split):
            return Samples() if streams and split == "train" else super().data(split)

    def compute_loss(run, batch):
        """`Scarcity` wraps `fetch_batch`, which would keep the feed from loading ahead."""
        result = yield
        if len(batch[0]) > {1: 4, 4: 2}.get(run.step, 8):
            raise torch.OutOfMemoryError
        return result

    def job(_waits):
        options = {"steps": 6, "shuffle": False, "device": "stand_in", "sections": SGD}
        run = fit("auto", "auto", plugin(compute_loss=compute_loss), task=Streaming(), **options)
        return weights(run), run.metrics["train/micro_batch_size"]

    [(found, size)] = on_stand_in(job, "cuda", 1)
    torch.testing.assert_close(found, weights(plain_loop(Tagging(), in_steps(samples, 8) * 2)[0]))
    assert size == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_under_a_real_limit_on_memory():
    """A sample takes 256 MiB of addresses, and there are 3 GiB to spare for the step's 32."""

    def compute_loss(batch):
        ballast = torch.empty(len(batch[0]), 256 << 20, dtype=torch.uint8)
        result = yield
        del ballast
        return result

    def job():
        used = int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        resource.setrlimit(resource.RLIMIT_AS, (used + (3 << 30),) * 2)
        task, hungry = Tagging(samples=64), plugin(compute_loss=compute_loss)
        run = fit("auto", "auto", hungry, task=task, batch_size=32, steps=2)
        return weights(run), int(run.metrics["train/micro_batch_size"])

    [(found, size)] = values_of([in_a_process(job)])
    assert size <= 8
    assert torch.equal(found, weights(fit("fixed", size, task=Tagging(64), batch_size=32, steps=2)))
