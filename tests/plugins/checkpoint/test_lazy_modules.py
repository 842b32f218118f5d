"""Models whose weights get their shapes from the first batch."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import hookloop
import hookloop_checkpoint
from augmenting import pause_after
from hookloop import ConfigError, Task
from processes import on_ranks
from support import plugin, rows, train, weights, whole_weights

INPUTS = torch.randn(16, 3, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(INPUTS, INPUTS.sum((1, 2))[:, None])


def network(norm=nn.LazyBatchNorm1d):
    layers = nn.LazyConv1d(2, 2), norm(), nn.Dropout(0.2), nn.Flatten(), nn.LazyLinear(1)
    return nn.Sequential(*layers)


def smooth():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(4), nn.Tanh(), nn.LazyLinear(1))


def launch(folder, *plugins, model=network, data=DATA, sections=None, **options):
    sections = {"run": {"dir": folder}, "plugins": {"checkpoint": {}}} | (sections or {})
    task = Task(model=model, train=data, val=DATA, loss=mse_loss)
    return train(task, *plugins, sections=sections, **{"steps": 4} | options)


def state_of(folder):
    return hookloop_checkpoint.load(folder)["model"]


@pytest.mark.parametrize("norm", [nn.LazyBatchNorm1d, nn.LazyInstanceNorm1d])
def test_a_resume_is_exact_and_so_is_an_evaluation(norm):
    def go(folder, *plugins):
        return launch(folder, *plugins, model=lambda: network(norm))

    straight = go("straight")
    go("run", pause_after(2))
    assert repr(go("run").model) == repr(straight.model)
    torch.testing.assert_close(state_of("run"), state_of("straight"), rtol=0, atol=0)

    task = Task(model=lambda: network(norm), train=DATA, val=DATA, loss=mse_loss)
    config = {"train": {"steps": 4, "batch_size": 4, "device": "cpu"}}
    scores = hookloop.evaluate(config, hookloop_checkpoint.load("run"), task=task)
    assert scores["val/loss"] == rows("straight")[-1]["val/loss"]


class Growing(nn.Module):
    """Its second branch is first used in step 4."""

    def __init__(self):
        super().__init__()
        self.early, self.late = network(), network()
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, inputs):
        self.passes += self.training
        return self.early(inputs) + (self.late(inputs) if self.passes > 3 else 0)


@pytest.mark.parametrize("model", [network, Growing])
def test_every_plugin_takes_lazy_modules_also_before_they_have_run(model, caplog):
    names = ("checkpoint", "debug", "ema", "progress", "telemetry", "throughput")
    board = {"gradients_every": 1, "weights_every": 1, "sensitivity_steps": 5}
    plugins = {name: {} for name in names} | {"tensorboard": board}
    options = {"model": model, "sections": {"plugins": plugins}, "steps": 6, "log_every": 1}
    straight = launch("straight", **options)
    launch("run", pause_after(2), **options)
    resumed = launch("run", **options)
    assert torch.equal(weights(resumed), weights(straight))
    assert resumed.metrics["val/loss"] == straight.metrics["val/loss"]
    assert not [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


def test_lazy_weights_decay_and_lazy_norms_do_not():
    run = launch("run", sections={"optimizer": {"decay_biases_and_norms": False}})
    decayed, others = (group["params"] for group in run.optimizers[0].param_groups)
    assert ([p.ndim for p in decayed], {p.ndim for p in others}) == ([3, 2], {1})


def test_an_optimizer_that_needs_shapes_gets_the_same_first_weights():
    def first(folder, name):
        return launch(folder, sections={"optimizer": {"use": name, "lr": 0.0}}, steps=1)

    shaped, left_lazy = first("a", "adagrad"), first("b", "sgd")
    assert torch.equal(weights(shaped), weights(left_lazy))
    torch.testing.assert_close(shaped.model.state_dict(), left_lazy.model.state_dict())


class Draws(IterableDataset):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)

    def __iter__(self):
        return (DATA[i] for i in torch.randperm(16, generator=self.generator))


@pytest.mark.parametrize(
    "make",
    [Draws, lambda: DataLoader(DATA, 4, shuffle=True, generator=torch.Generator().manual_seed(1))],
)
def test_the_dry_pass_leaves_the_datas_order(make):
    def batches(name):
        seen = []
        watcher = plugin(on_batch_start=lambda batch: seen.append(batch[1].tolist()))
        launch(name, watcher, data=make(), sections={"optimizer": {"use": name}})
        return seen

    assert batches("adagrad") == batches("sgd")


def test_recomputation_gives_the_gradient_of_the_pass_that_was_made():
    def block():
        return nn.Sequential(nn.Flatten(), nn.LazyLinear(32), nn.Dropout())

    def loss(model, batch):
        kept.append(model(batch[0]))
        return kept[-1].sum()

    kept, gradients = [], []
    watcher = plugin(on_gradients=lambda run: gradients.append(run.model[1].bias.grad.clone()))
    task = Task(model=block, train=DATA, loss=loss)
    train(task, watcher, steps=1, activation_checkpointing=["Sequential"])
    torch.testing.assert_close(gradients[0], 2.0 * (kept[-1] != 0).sum(0))


def test_meta_init_says_that_it_needs_sizes():
    with pytest.raises(ConfigError, match="meta_init: the module '0' is lazy"):
        launch("run", meta_init=True)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_several_ranks_give_one_ranks_weights_and_resume_exactly(strategy):
    def doubled():
        inputs, targets = yield
        return inputs.repeat(1, 2, 1), targets

    def on_a_rank():
        torch.distributed.init_process_group("gloo")
        plain = launch("smooth", plugin(fetch_batch=doubled), model=smooth, strategy=strategy)
        launch("straight", strategy=strategy)
        launch("run", pause_after(2), strategy=strategy)
        launch("run", strategy=strategy)
        return whole_weights(plain).tolist()

    alone = weights(launch("alone", plugin(fetch_batch=doubled), model=smooth))
    for found in on_ranks(2, on_a_rank):
        torch.testing.assert_close(torch.tensor(found), alone)
    torch.testing.assert_close(state_of("run"), state_of("straight"), rtol=0, atol=0)
    assert state_of("run")["1.num_batches_tracked"] == 4


def test_several_ranks_name_a_module_that_the_first_batch_does_not_reach():
    def with_spare():
        model = smooth()
        model[2].spare = nn.LazyLinear(1)
        return model

    def on_a_rank():
        with pytest.raises(ConfigError) as caught:
            launch("run", model=with_spare)
        return str(caught.value)

    assert all("lazy module '2.spare'" in message for message in on_ranks(2, on_a_rank))
