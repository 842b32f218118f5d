"""State that lives outside the model's state_dict, and habits that would spoil a run in silence."""

import copy
import functools
import os

import attrs
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset

import hookloop
import hookloop_checkpoint
from hookloop import Task, hookimpl
from processes import on_ranks
from support import Regression, plugin, scored_by, train, weights, whole_weights

DATA = Regression().build_dataset("train")


def launch(folder, task, *plugins, pause=None, **options):
    sections = {"run": {"dir": folder}, "plugins": {"checkpoint": {"background": False}}}
    pauser = plugin(on_step_end=lambda run: run.pause("test") if run.step == pause else None)
    return train(task, *plugins, pauser, sections=sections, **{"steps": 12, **options})


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


class Head(nn.Module):
    """A loss with a parameter and a buffer of its own."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, model, batch):
        self.calls += self.training and torch.is_grad_enabled()
        return functional.mse_loss(model(batch[0]) * self.scale, batch[1])


class WithHead(Regression):
    def __init__(self, joins_at=0):
        super().__init__()
        self.head, self.joins_at = Head().requires_grad_(not joins_at), joins_at

    @hookimpl
    def build_optimizer(self, model):
        own = [] if self.joins_at else [self.head.scale]
        return torch.optim.SGD([*model.parameters(), *own], lr=0.05, momentum=0.9)

    @hookimpl
    def on_step_end(self, run):
        if run.step == self.joins_at:
            run.optimizers[0].add_param_group({"params": self.head.requires_grad_().parameters()})

    @hookimpl
    def compute_loss(self, model, batch):
        return self.head(model, batch)


def test_a_trained_parameter_outside_the_model_is_saved_with_its_buffers(caplog):
    whole, resumed = WithHead(), WithHead()
    expected = launch("whole", whole)
    launch("run", WithHead(), pause=5)
    assert torch.equal(weights(launch("run", resumed)), weights(expected))
    assert (resumed.head.scale, resumed.head.calls) == (whole.head.scale, 12)
    assert whole.head.scale != 1
    assert not warnings_in(caplog)


def test_such_a_parameter_is_found_again_where_it_joined_in_mid_run():
    whole, resumed = WithHead(joins_at=2), WithHead(joins_at=2)
    launch("whole", whole)
    launch("run", WithHead(joins_at=2), pause=5)
    launch("run", resumed)
    assert resumed.head.scale == whole.head.scale != 1


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("model_is_frozen", [False, True])
def test_such_a_parameter_trains_on_several_ranks_as_on_one(strategy, model_is_frozen):
    def build_model():
        return (yield).requires_grad_(not model_is_frozen)

    def job():
        task, freezer = WithHead(), plugin(build_model=build_model)
        task.head.scale.data += int(
            os.environ.get("RANK", 0)
        )  # Rank 0's value is the one to train.
        run = train(
            task, freezer, steps=6, batch_size=9, micro_batch_size=2, clip_norm=1, strategy=strategy
        )
        return torch.cat([whole_weights(run), task.head.scale.detach().reshape(1)])

    first, second = on_ranks(2, job)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, job(), rtol=0, atol=1e-5)


def test_a_parameter_in_no_optimizer_is_named_wherever_it_lives(caplog):
    def in_a_closure(alpha):
        return lambda model, batch: functional.mse_loss(model(batch[0]) * alpha, batch[1])

    losses = Head(), in_a_closure(torch.ones(1, requires_grad=True))
    for loss, name in zip(losses, ["task.loss.scale", "task.loss.alpha"], strict=True):
        caplog.clear()
        train(Task(model=nn.Linear(4, 1), train=DATA, loss=loss), steps=25)
        [warning] = warnings_in(caplog)
        assert warning.startswith(f"'{name}' gets a gradient but is in no optimizer")


def test_an_input_with_a_gradient_and_a_parameter_that_a_plugin_trains_are_no_mistakes(caplog):
    head = Head()
    optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
    task = scored_by(lambda model, batch: head(model, [batch[0].requires_grad_(), batch[1]]))
    train(
        task,
        plugin(on_step_start=lambda: optimizer.zero_grad(), on_step_end=lambda: optimizer.step()),
        steps=4,
    )
    assert not warnings_in(caplog)


class Scaled(Dataset):
    factor = 1.0

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        return DATA[index][0] * self.factor, DATA[index][1]


@attrs.define
class Annealed(Regression):
    data: Dataset = attrs.field(init=False, factory=Scaled)
    beta: float = attrs.field(init=False, default=1.0)

    @hookimpl
    def build_dataset(self, split):
        return self.data if split == "train" else None

    @hookimpl
    def on_epoch_start(self, run):
        run.model[2].p, self.data.factor = 0.2 * run.epoch, 1 + run.epoch

    @hookimpl
    def on_epoch_end(self):
        self.beta *= 0.5

    @hookimpl
    def compute_loss(self, model, batch):
        return super().compute_loss(model, batch) * self.beta


def test_what_epoch_events_set_on_the_model_the_task_and_the_data_resumes_exactly(caplog):
    for pause in (5, 7, 8, 11, None):
        run = launch("run", Annealed(), pause=pause)
    assert torch.equal(weights(run), weights(launch("whole", Annealed())))
    assert not warnings_in(caplog)


@pytest.mark.parametrize(("stop", "also_at_the_start"), [(7, False), (7, True), (5, False)])
def test_what_a_checkpoint_cannot_hold_of_that_is_warned_of(stop, also_at_the_start, caplog):
    def set_mask(run):
        run.model.mask = torch.ones(2000 + run.epoch)

    hooks = {"on_epoch_start": set_mask} | (
        {"on_train_start": set_mask} if also_at_the_start else {}
    )
    for pause in (stop, None):
        launch("run", Regression(), plugin(**hooks), pause=pause)
    named = [text.partition(" ")[0] for text in warnings_in(caplog)]
    assert named == ([] if also_at_the_start or stop == 5 else ["model.mask"])


def fail_at(step, hook="on_gradients"):
    def fail(run):
        if run.step == step:
            raise KeyError("planted")

    return type("Failing", (), {hook: staticmethod(hookimpl(fail)), "observer": True})()


class CountsBatches:
    observer, count = True, 0

    @hookimpl
    def on_batch_end(self):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class ListsBatches(CountsBatches):
    """Its state is no copy, so a later change shows in an earlier `state_dict()` too."""

    def __init__(self):
        self.count = []

    @hookimpl
    def on_batch_end(self):
        self.count.append(1)


class Drifts(nn.Linear):
    """Writes to a weight in its forward pass, as a momentum encoder or a codebook does."""

    def forward(self, inputs):
        self.bias.data += 0.01
        return super().forward(inputs)


class Remembers(nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def scale_rate(run):
    run.optimizers[0].param_groups[0]["lr"] *= 0.9


@pytest.mark.parametrize(
    ("model", "meddler"),
    [
        (nn.Linear, CountsBatches),
        (nn.Linear, ListsBatches),
        (nn.Linear, lambda: plugin(on_step_start=scale_rate)),
        (nn.Linear, lambda: plugin(on_step_start=lambda run: run.model.bias.data.add_(1))),
        (nn.Linear, lambda: plugin(on_batch_end=lambda run: run.model.train(run.step < 5))),
        (Drifts, lambda: fail_at(None)),
        (Remembers, lambda: fail_at(None)),
    ],
)
def test_a_step_that_has_left_a_trace_is_not_saved(model, meddler, tmp_path):
    task = Task(model=lambda: model(4, 1), train=DATA, loss=nn.MSELoss())
    with pytest.raises(KeyError):
        launch("run", task, meddler(), fail_at(5))
    assert not list(tmp_path.glob("run/checkpoints/step-*"))


@pytest.mark.parametrize("observer", [CountsBatches, ListsBatches])
def test_a_step_that_failed_before_an_observer_saw_it_is_saved(observer):
    with pytest.raises(KeyError):
        launch("run", Regression(), fail_at(6, "on_batch_start"), observer())
    assert hookloop_checkpoint.load("run")["step"] == 6


def test_a_save_after_a_nan_is_that_of_the_step_before():
    def nan_at_6(run, model, batch):
        return Regression().compute_loss(model, batch) * (torch.nan if run.step == 6 else 1)

    launch("paused", scored_by(nan_at_6), pause=6, log_every=50)
    with pytest.raises(FloatingPointError):
        launch("failed", scored_by(nan_at_6), log_every=50)
    paused, failed = (hookloop_checkpoint.load(name)["loop"] for name in ("paused", "failed"))
    assert failed == paused


def in_eval_mode(part):
    return lambda: nn.Sequential(nn.Linear(4, 4), part().eval(), nn.Linear(4, 1))


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout())


@pytest.mark.parametrize(
    ("part", "plugins", "named"),
    [
        (block, [], True),
        (lambda: block().requires_grad_(False), [], False),
        (lambda: nn.BatchNorm1d(4), [], False),
        (block, [plugin(on_train_start=lambda run: run.model.train())], False),
    ],
)
def test_a_trainable_module_left_in_eval_mode_is_named(part, plugins, named, caplog):
    train(Task(model=in_eval_mode(part), train=DATA, loss=nn.MSELoss()), *plugins, steps=3)
    assert [text[:17] for text in warnings_in(caplog)] == ["'1' has trainable"] * named


def test_an_optimizer_that_is_stepped_by_hand_is_named_once(caplog):
    run = train(None, plugin(on_batch_end=lambda run: run.optimizers[0].step()), steps=3)
    assert [text[:36] for text in warnings_in(caplog)] == ["AdamW.step() was called outside opti"]
    caplog.clear()
    train(None, plugin(optimizer_step=lambda run: run.optimizers[0].step()), steps=3)
    run.optimizers[0].step()  # The launch is over, so the optimizer is the user's again.
    assert not warnings_in(caplog)


def test_an_observer_that_calls_compute_loss_changes_no_metric():
    def counting(run, model, batch):
        run.count("tokens", 10)
        run.log("size", len(batch[0]))
        return Regression().compute_loss(model, batch)

    class Peek:
        observer = True

        @hookimpl
        def on_batch_end(self, run, batch):
            run.hook.compute_loss(model=run.model, batch=[part[:1] for part in batch])
            run.count("peeks", 1)

    metrics = train(scored_by(counting), Peek(), steps=3).metrics
    assert (metrics["count/tokens"], metrics["size"], metrics["count/peeks"]) == (30, 4, 3)


class Block(nn.Sequential):
    def forward(self, inputs):
        if hasattr(self, "count"):
            self.count("passes", 1)
        return super().forward(inputs)


class Large(nn.Module):
    """Has a constant and a changing buffer, both too large to be copied without a reason."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(1 << 17))
        self.register_buffer("queue", torch.zeros(1 << 17))

    def forward(self, inputs):
        self.queue = self.queue + 0.1
        return (inputs * self.table[0] * self.queue[0]).sin()


def stateful_blocks():
    inner = Block(
        nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.Dropout(0.2), Large()
    )
    return Block(nn.Linear(4, 8), nn.BatchNorm1d(8), inner, nn.Tanh(), nn.Linear(8, 1))


def test_recomputation_changes_no_bit_and_leaves_no_trace():
    def lend_count(run):
        run.model.count = run.count

    task = Task(model=stateful_blocks, train=DATA, val=DATA, loss=nn.MSELoss())
    copies = []
    others = plugin(on_train_start=lambda run: copies.append(copy.deepcopy(run.model)))
    plain, recomputed = (
        train(
            task, others, plugin(on_train_start=lend_count), steps=4, activation_checkpointing=names
        )
        for names in ([], ["Block"])
    )
    torch.testing.assert_close(
        recomputed.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0
    )
    assert recomputed.metrics == plain.metrics
    assert not any("forward" in vars(module) for module in recomputed.model.modules())
    assert copies[1].forward.__self__ is copies[1]


def test_recomputation_under_compile_updates_no_buffer_twice(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    task = Task(
        model=lambda: nn.Sequential(
            Block(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()), nn.Linear(4, 1)
        ),
        train=DATA,
        loss=nn.MSELoss(),
    )
    plain = train(task, steps=3)
    compiled = train(task, steps=3, compile=True, activation_checkpointing=["Block"])
    torch.testing.assert_close(compiled.model[0][1].running_var, plain.model[0][1].running_var)
    assert compiled.model[0][1].num_batches_tracked == 3


def test_the_closure_of_lbfgs_updates_no_buffer():
    task = Task(
        model=lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)),
        train=DATA,
        loss=nn.MSELoss(),
    )
    run = train(task, steps=3, sections={"optimizer": {"use": "lbfgs", "lr": 0.1, "max_iter": 3}})
    assert run.model[0].num_batches_tracked == 3


def test_evaluate_uses_a_parameter_outside_the_model():
    run = launch("run", WithHead())
    state = hookloop_checkpoint.load("run")
    scores = hookloop.evaluate({"train": {"steps": 12, "batch_size": 4}}, state, task=WithHead())
    assert scores["val/loss"] == run.metrics["val/loss"]
