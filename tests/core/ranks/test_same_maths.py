"""Any number of ranks, under either strategy, trains as one plain loop does."""

import itertools
from functools import partial
from pathlib import Path
from typing import ClassVar

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

import hookloop
from augmenting import Augmenting
from hookloop import ConfigError, Mean, hookimpl
from processes import hookloop_command, on_ranks, outcomes_on_ranks
from support import plugin, rows, scored_by, train, whole_weights
from tagging import SGD, Tagging, in_steps, pad, plain_loop

STRATEGIES = ["ddp", "fsdp"]
SHARDED = {"shuffle": False, "shard": ["Block"]}


def result(run):
    return whole_weights(run), dict(run.metrics)


def assert_matches(results, model, val_loss, tolerance=1e-5):
    for found, metrics in results:
        assert torch.equal(found, results[0][0])
        torch.testing.assert_close(found, whole_weights(model), atol=tolerance, rtol=0)
        assert metrics["val/loss"] == pytest.approx(val_loss, abs=tolerance)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_weights_and_validation_loss_are_a_plain_loops(ranks, strategy):
    # In the first step the last rank has no label. The last step has fewer samples than ranks.
    cases = [
        (Tagging(samples=17), {"micro_batch_size": 3, "clip_norm": 0.5}),
        (Tagging(val_samples=1, frozen=True), {"activation_checkpointing": ["Block"]}),
        (Tagging(val_samples=101, unlabelled=frozenset(range(8))), {"micro_batch_size": 1}),
        (Tagging(weight_is_tensor=False), {"meta_init": True}),
    ]
    shared = {"epochs": 2, "batch_size": 8, "strategy": strategy, "sections": SGD, **SHARDED}
    found = on_ranks(ranks, lambda: [result(train(task, **shared, **own)) for task, own in cases])
    for (task, own), results in zip(cases, zip(*found, strict=True), strict=True):
        data = task.data("train")
        assert_matches(results, *plain_loop(task, in_steps(data, 8) * 2, own.get("clip_norm")))
        tokens = sum(int((labels >= 0).sum()) for _, labels in data)
        assert (results[0][1]["count/samples"], results[0][1]["count/tokens"]) == (
            2 * len(data),
            2 * tokens,
        )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_shuffled_rows_are_those_of_one_rank(strategy):
    options = {"epochs": 2, "batch_size": 7, "log_every": 2, "workers": 1, "strategy": strategy}
    expected = rows(train(Tagging(), **options))
    on_ranks(2, lambda: train(Tagging(), **options).step)
    assert rows("runs/run") == [pytest.approx(row, abs=1e-5) for row in expected]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_bf16_and_fp16_stay_near_the_plain_loop(strategy):
    task = Tagging()
    steps = in_steps(task.data("train"), 8) * 3

    def job(precision):
        applied = []
        watcher = plugin(on_step_end=lambda run: applied.append(run.updated))
        options = {"precision": precision, "strategy": strategy, "sections": SGD, **SHARDED}
        return result(train(task, watcher, epochs=3, batch_size=8, **options)), applied

    for first, second in zip(*on_ranks(2, lambda: [job("bf16"), job("fp16")]), strict=True):
        assert first[1] == second[1]
        assert sum(first[1]) >= 6
        expected = plain_loop(task, itertools.compress(steps, first[1]))
        assert_matches([first[0], second[0]], *expected, tolerance=2e-2)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_compiled(strategy):
    task = Tagging(samples=9)

    def job():
        # Tracing is what meets the wrappers. Generating C++ would only add minutes.
        real = torch.compile
        torch.compile = lambda model: real(model, backend="aot_eager", dynamic=True)
        options = {"strategy": strategy, "micro_batch_size": 2, "sections": SGD, **SHARDED}
        return result(train(task, epochs=1, batch_size=8, compile=True, **options))

    assert_matches(on_ranks(2, job), *plain_loop(task, in_steps(task.data("train"), 8)))


class Slices(Tagging):
    """Each rank's stream, or loader, has its own number of samples."""

    def __init__(self, lengths, loader):
        super().__init__()
        self.lengths, self.loader = lengths, loader

    def of_rank(self, split, rank):
        lengths = self.lengths if split == "train" else [0, 11, 0] if self.loader else [9, 0, 2]
        return self.data(split)[sum(lengths[:rank]) :][: lengths[rank]]

    @hookimpl
    def build_dataset(self, run, split):
        if split == "test":
            return None
        samples = self.of_rank(split, run.rank)
        if self.loader:
            return DataLoader(samples, 1, collate_fn=pad)
        return type("Stream", (IterableDataset,), {"__iter__": lambda _: iter(samples)})()


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("loader", [False, True])
def test_uneven_and_empty_streams_drop_no_sample(strategy, loader):
    task = Slices([0, 14, 7], loader)
    size = {"accumulate": 3} if loader else {"batch_size": 9, "micro_batch_size": 2}
    options = {"epochs": 2, "strategy": strategy, "sections": SGD, **SHARDED, **size}
    results = on_ranks(3, lambda: result(train(task, **options)))
    shares = (in_steps(task.of_rank("train", rank), 3) for rank in range(3))
    steps = [list(itertools.chain(*step)) for step in itertools.zip_longest(*shares, fillvalue=[])]
    assert_matches(results, *plain_loop(task, steps * 2))
    assert results[0][1]["count/samples"] == 42


def test_a_stream_that_cannot_be_shared_out_is_refused():
    for outcome in outcomes_on_ranks(
        3, lambda: train(Slices([1, 1, 1], False), steps=1, batch_size=2)
    ):
        assert isinstance(outcome.error, ConfigError)
        assert "nearest size that works is 3" in str(outcome.error)


def test_data_that_does_not_shard_itself_is_pointed_out(caplog):
    class Same(Slices):
        def of_rank(self, split, rank):
            return self.data(split)

    def job():
        for loader in (False, True):
            train(Same([], loader), steps=1)
        return caplog.text

    said = on_ranks(2, job)[0]
    assert "two ranks got the same first batch of 'train'" in said
    assert "the sampler of the 'val' loader does not shard" in said


def test_a_wrapper_of_ones_own():
    task = Tagging(samples=17)
    own = plugin(parallelize=lambda model: DistributedDataParallel(model))
    options = {"epochs": 2, "batch_size": 8, "micro_batch_size": 3, "sections": SGD, **SHARDED}
    results = on_ranks(2, lambda: result(train(task, own, **options)))
    assert_matches(results, *plain_loop(task, in_steps(task.data("train"), 8) * 2))


def test_ranks_may_use_different_parameters_under_ddp():
    class Experts(nn.ModuleList):
        def forward(self, batch):
            return torch.stack([self[int(n) % 3](n.float()[None]).square() for n in batch]).mean()

    def job():
        data = torch.tensor([1, 4, 2, 1, 3, 3, 3, 3, 1, 2, 2])
        task = hookloop.Task(
            model=lambda: Experts(nn.Linear(1, 1) for _ in range(4)),
            train=data,
            loss=lambda model, batch: model(batch),
        )
        return whole_weights(train(task, epochs=2, shuffle=False, micro_batch_size=1))

    for found in on_ranks(2, job):
        torch.testing.assert_close(found, job())


def test_under_fsdp_too_ranks_may_use_different_parameters_of_a_unit():
    class Heads(nn.ModuleList):
        def forward(self, batch):
            return self[int(batch)](torch.ones(1)).square().mean()

    def job():
        task = hookloop.Task(
            model=lambda: Heads(nn.Linear(1, 2) for _ in range(2)),
            train=range(2),
            loss=lambda model, batch: model(batch),
        )
        options = {"batch_size": 2, "micro_batch_size": 1, "sections": {"optimizer": "sgd"}}
        return whole_weights(train(task, steps=2, strategy="fsdp", **options))

    for found in on_ranks(2, job):
        torch.testing.assert_close(found, job())


def test_sparse_gradients_under_ddp():
    def job():
        task = hookloop.Task(
            model=lambda: nn.Embedding(9, 2, sparse=True),
            train=range(5),
            loss=lambda model, batch: model(batch).square().mean(),
        )
        return whole_weights(train(task, epochs=2, sections={"optimizer": {"use": "sgd", "lr": 1}}))

    for found in on_ranks(2, job):
        torch.testing.assert_close(found, job())


def test_what_plugins_draw_outside_a_batch_is_the_same_on_every_rank():
    def job():
        drawn = []

        def draw():
            drawn.append(torch.rand(()).item())

        events = "on_train_start", "on_epoch_start", "on_gradients", "on_step_end", "on_metrics"
        train(None, plugin(**dict.fromkeys(events, draw)), steps=2)
        return drawn

    assert on_ranks(2, job) == [job()] * 2


def unfrozen_later():
    def unfreeze(run):
        if run.step == 1:
            run.optimizers[0].add_param_group({"params": run.model[0].requires_grad_().weight})
            run.model[0].bias.requires_grad_(False)

    return prepared(lambda model: model[0].requires_grad_(False), on_step_end=unfreeze)


def prepared(change, **hooks):
    def build_model():
        change(model := (yield))
        return model

    return plugin(build_model=build_model, **hooks)


def add_hooks(model):
    model[0].weight.register_hook(lambda gradient: gradient.tril())
    model[0].bias.register_post_accumulate_grad_hook(
        lambda bias: setattr(bias, "seen", bias.grad.sum())
    )


def add_complex_gain(model):
    model.gain = nn.Parameter(torch.randn(1, dtype=torch.cfloat))
    model.register_forward_hook(lambda module, _, output: (output * module.gain).real)


def tell_ddp_to_ignore(model):
    model._ddp_params_and_buffers_to_ignore = ["0.bias"]


@pytest.mark.parametrize(
    "idiom",
    [
        unfrozen_later,
        *(partial(prepared, f) for f in (add_hooks, add_complex_gain, tell_ddp_to_ignore)),
    ],
)
def test_what_plain_ddp_trains_comes_out_as_on_one_rank(idiom):
    def job():
        options = {
            "batch_size": 9,
            "micro_batch_size": 2,
            "sections": {"optimizer": {"use": "sgd", "lr": 0.1}},
        }
        return whole_weights(train(None, idiom(), steps=4, **options))

    first, second = on_ranks(2, job)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, job(), rtol=0, atol=1e-5)


def test_a_skip_that_only_one_rank_makes_outside_on_gradients_is_an_error_not_a_drift():
    skipper = plugin(on_batch_end=lambda run: run.skip_update("odd") if run.rank else None)
    outcomes = outcomes_on_ranks(2, lambda: train(None, skipper, steps=2))
    assert all("made different updates" in outcome.trace for outcome in outcomes)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_running_statistics_are_one_set(strategy):
    def job():
        run = train(Augmenting(batch_norm=True, samples=16), epochs=1, strategy=strategy)
        return run.model[1].running_mean

    first, second = on_ranks(2, job)
    assert torch.equal(first, second)
    assert first.abs().sum() > 0


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_collect_has_each_sample_once_in_order_and_ranks_may_log_different_keys(strategy):
    def compute_loss(run, model, batch):
        run.collect("targets", batch[1])
        return {"loss": model(batch[0]).mean(), f"rank{run.rank}": Mean(run.rank + 5.0, 1)}

    def job():
        got = []
        reader = plugin(on_eval_end=lambda run: got.append(run.collected["targets"]))
        for count in (2, 13):
            task = scored_by(compute_loss, val_samples=count)
            run = train(task, reader, steps=1, strategy=strategy)
            assert torch.equal(got.pop(), task.build_dataset("val").tensors[1])
        return [run.metrics[f"{split}/rank{rank}"] for split in ("train", "val") for rank in (0, 2)]

    assert on_ranks(3, job) == [[5, 7, 5, 7]] * 3


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_what_one_rank_asks_for_all_do(strategy):
    def job():
        log = []

        def at(step, action):
            return lambda run: action(run) if (run.rank, run.step) == (1, step) else None

        asker = plugin(
            on_gradients=at(1, lambda run: run.skip_update("spike")),
            on_step_end=at(3, lambda run: run.request_checkpoint()),
            on_metrics=at(4, lambda run: run.stop("enough")),
        )
        witness = plugin(
            on_step_end=lambda run: log.append(run.updated),
            save_checkpoint=lambda state: log.append(state["step"]),
        )
        run = train(None, asker, witness, steps=9, log_every=2, strategy=strategy)
        return log, run.stop_reason, run.counters["skipped_steps"], "val/loss" in run.metrics

    assert on_ranks(2, job) == [([True, False, True, 3, True, 4], "enough", 1, True)] * 2


def test_a_ddp_step_has_one_reduction_and_one_small_collective():
    def job():
        counts = []

        def note():
            backend = dist.group.WORLD._get_backend(torch.device("cpu"))
            counts.append(backend._get_sequence_number_for_group())

        watcher = plugin(on_step_start=note, on_gradients=lambda: None)
        type(watcher).observer = True
        asker = plugin(on_step_end=lambda run: run.count("n", 1))
        train(Tagging(samples=99), watcher, asker, steps=6, batch_size=8, micro_batch_size=1)
        return [later - earlier for earlier, later in itertools.pairwise(counts[1:])]

    assert on_ranks(2, job) == [[2] * 4] * 2


def test_with_meta_init_no_rank_holds_the_whole_model():
    class Layer(nn.Linear):
        held: ClassVar = []

        def reset_parameters(self):
            super().reset_parameters()
            if not self.weight.is_meta:
                self.held.append(
                    sum(type(p) is nn.Parameter and not p.is_meta for p in layers.parameters())
                )

    layers = nn.Sequential()

    def job():
        task = hookloop.Task(
            model=lambda: layers.extend([Layer(4, 4, bias=False) for _ in range(5)]),
            train=torch.randn(4, 4),
            loss=lambda model, batch: model(batch).mean(),
        )
        train(task, steps=1, strategy="fsdp", shard=["Layer"], meta_init=True)
        return list(Layer.held), [tuple(p.to_local().shape) for p in layers.parameters()]

    assert on_ranks(2, job) == [([1] * 5, [(2, 4)] * 5)] * 2


def test_meta_init_keeps_ties_and_names_what_it_cannot_fill():
    def tied():
        model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
        model[1].weight = model[0].weight
        return model

    def unfilled():
        model = tied()
        model[1].register_buffer("mask", torch.ones(2, dtype=torch.bool))
        return model

    def fit(model, **options):
        task = hookloop.Task(
            model=model, train=range(3), loss=lambda model, batch: model(batch).mean()
        )
        return train(task, steps=2, **options)

    assert torch.equal(whole_weights(fit(tied, meta_init=True)), whole_weights(fit(tied)))
    with pytest.raises(ConfigError, match=r"nothing gives Linear\.mask its values"):
        fit(unfilled, meta_init=True)
    with pytest.raises(ConfigError, match="Did you mean 'Linear'"):
        fit(tied, shard=["Liner"])


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_on_two_gpus(strategy):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    losses = []
    for extra in ([], ["--nproc", "2"]):
        Path("job.yaml").write_text("task: tagging:Tagging\ntrain: {epochs: 2, batch_size: 8}")
        command = ["train", "job.yaml", f"train.strategy={strategy}", "train.device=cuda", *extra]
        assert hookloop_command(*command).returncode == 0
        losses.append(rows("runs/job")[-1]["val/loss"])
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)
