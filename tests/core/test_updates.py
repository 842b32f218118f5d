"""Several updates in a step, and passes that an optimizer asks for."""

import contextlib
from functools import partial

import pytest
import torch
from torch import nn

import hookloop
from algorithms import BATCH, CLIP, STEPS, Algorithm, Gan, Lbfgs, SamByClosure, SamByHook, TwoPasses
from hookloop import ConfigError, Mean, hookimpl, hookspec
from killing import assert_resumes_after_a_kill
from processes import on_ranks, outcomes_on_ranks
from support import Regression, plugin, rows, scored_by, weights, whole_weights
from support import train as train_tiny

ALGORITHMS = [Gan, SamByClosure, SamByHook, Lbfgs, TwoPasses]
train = partial(train_tiny, steps=STEPS, batch_size=BATCH, clip_norm=CLIP, shuffle=False)


def assert_plain(found, task, tolerance=1e-5):
    torch.testing.assert_close(found, weights(task.plain_loop()), atol=tolerance, rtol=0)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("size", [9, 4])
def test_on_one_rank_it_matches_a_plain_loop(algorithm, size, caplog):
    assert_plain(weights(train(algorithm(), micro_batch_size=size)), algorithm())
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("strategy", "units", "tasks"),
    [
        ("ddp", [], [algorithm() for algorithm in ALGORITHMS]),
        ("fsdp", ["Linear"], [Gan(), SamByClosure(), SamByHook(), TwoPasses()]),
        ("fsdp", [], [Gan()]),
    ],
)
def test_on_two_ranks_too(strategy, units, tasks):
    options = {"micro_batch_size": 2, "strategy": strategy, "shard": units}
    first, second = on_ranks(2, lambda: [whole_weights(train(task, **options)) for task in tasks])
    for task, one, other in zip(tasks, first, second, strict=True):
        assert torch.equal(one, other)
        assert_plain(one, task)


@pytest.mark.parametrize("algorithm", [Gan, SamByHook])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_near(algorithm, precision):
    run = train(algorithm(), micro_batch_size=4, precision=precision, steps=3 * STEPS)
    assert run.counters.get("skipped_steps", 0) < STEPS
    assert_plain(weights(train(algorithm(), precision="bf16")), algorithm(), tolerance=0.05)


class Pair(nn.ModuleDict):
    def forward(self, batch, update):
        return Gan(penalty=0).compute_loss(self, batch, update)


class GanWithForward(Gan):
    @hookimpl
    def build_model(self):
        return Pair(super().build_model())

    @hookimpl
    def compute_loss(self, model, batch, update):
        return model(batch, update)


def test_compiled(monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    for task in (GanWithForward(penalty=0), SamByHook(), TwoPasses()):
        assert_plain(weights(train(task, compile=True, micro_batch_size=5)), task)
    assert "WARNING" not in caplog.text
    train(Gan(), compile=True, steps=1)
    assert "train.compile has no effect" in caplog.text


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_kill_changes_no_bit(algorithm):
    def launch(folder, *plugins):
        sections = {"run": {"dir": folder}, "schedule": "cosine"}
        sections["plugins"] = {"checkpoint": {"every": 3, "background": False}}
        options = {"micro_batch_size": 4, "shuffle": True, "precision": "fp16", "log_every": 4}
        return train(algorithm(dropout=0.2), *plugins, sections=sections, **options)

    assert_resumes_after_a_kill(launch, step=7)


def test_what_hooks_see_of_each_update():
    seen, losses = [], []

    def note(name):
        return lambda run, update: seen.append((name, update, len(run.optimizers)))

    class Both(Gan):
        @hookimpl
        def train_step(self, run):
            losses.extend([run.update("critic"), run.loss, run.update("generator"), run.loss])

    def on_gradients(run, update):
        having = {
            name.split(".")[0] for name, p in run.model.named_parameters() if p.grad is not None
        }
        assert having == {update}
        if update == "generator":
            run.skip_update("not now")

    def on_step_end(run):
        seen.append(("on_step_end", run.updated, len(run.optimizers)))

    names = "on_batch_start", "on_batch_end"
    hooks = {name: note(name) for name in names} | {"on_step_end": on_step_end}
    run = train(Both(), plugin(on_gradients=on_gradients, **hooks), steps=1)
    updates = [(name, update, 1) for update in ("critic", "generator") for name in names]
    assert seen == [*updates, ("on_step_end", True, 2)]
    assert (
        losses == [run.metrics["train/critic/loss"]] * 2 + [run.metrics["train/generator/loss"]] * 2
    )
    torch.manual_seed(0)
    assert torch.equal(weights(run.model.generator), weights(Gan().build_model().generator))


def test_metrics_go_under_the_name_and_samples_and_counters_count_once():
    def compute_loss(run, update):
        run.count("tokens", 10)
        if update == "generator":
            run.count("fakes", 1)
        return {"loss": (yield), "one": 1.0}

    run = train(Gan(), plugin(compute_loss=compute_loss), steps=5, micro_batch_size=5)
    own = ("loss", "epoch_loss", "grad_norm", "lr", "one")
    names = {f"train/{update}/{name}" for update in ("critic", "generator") for name in own}
    assert {name for name in run.metrics if name.startswith("train/")} == names
    assert run.counters == {"samples": 45, "tokens": 100, "fakes": 2}


def test_schedules_advance_once_a_step_whatever_is_updated():
    run = train(Gan(), sections={"schedule": "linear"}, log_every=5)
    rates = [(row["train/critic/lr"], row["train/generator/lr"]) for row in rows(run)]
    assert rates == [pytest.approx((0.06, 0.06)), pytest.approx((0.01, 0.01))]
    assert train(TwoPasses(), sections={"schedule": "linear"}).metrics[
        "train/policy/lr"
    ] == pytest.approx(0.01)


def test_each_update_has_its_own_draws_and_containers_and_a_recomputation_repeats_them():
    draws = []

    def compute_loss(model, batch):
        draws.append(torch.rand(()).item())
        targets, inputs = batch.pop(), batch.pop()
        return nn.functional.mse_loss(model(inputs), targets)

    def optimizer_step(run):
        assert run.recompute() == run.loss

    twice = plugin(train_step=lambda run: (run.update(), run.update()))
    train_tiny(
        scored_by(compute_loss, val_samples=0),
        twice,
        plugin(optimizer_step=optimizer_step),
        steps=1,
    )
    train_tiny(scored_by(compute_loss, val_samples=0), steps=1)
    first, again, second, second_again, ordinary = draws
    assert first == again == ordinary != second == second_again


def test_a_step_with_no_update_still_moves_through_the_data():
    indices = []
    lazy = plugin(
        train_step=lambda run: run.update() if run.step % 2 else None,
        on_batch_start=lambda run: indices.append(list(run.batch_indices)),
    )
    run = train_tiny(None, lazy, steps=4, shuffle=False)
    assert indices == [[4, 5, 6, 7], [12, 13, 14, 15]]
    assert run.counters == {"samples": 16, "skipped_steps": 2}


def test_a_nan_is_skipped_for_one_update_and_named():
    def compute_loss(run, update):
        return (yield) * (torch.nan if update == "generator" else 1)

    spoiler = plugin(compute_loss=compute_loss)
    with pytest.raises(FloatingPointError, match=r"step 10, update 'generator'.* 2 in a row"):
        train(Gan(), spoiler, skip_nonfinite=1)


def test_an_optimizer_that_only_calls_its_closure_first_costs_no_second_pass():
    class Usual(torch.optim.SGD):
        def step(self, closure=None):
            losses.append(closure().item())
            super().step()

    losses, passes = [], []
    own = plugin(build_optimizer=lambda model: Usual(model.parameters(), lr=0.1))
    counting = scored_by(
        lambda model, batch: passes.append(1) or Regression().compute_loss(model, batch),
        val_samples=0,
    )
    run = train_tiny(counting, own, steps=4, log_every=1)
    assert (len(passes), losses) == (4, [row["train/loss"] for row in rows(run)])


def test_named_optimizers_may_share_parameters_and_step_together():
    def two(model):
        return {name: torch.optim.SGD(model.parameters(), lr=0.05) for name in "ab"}

    run = train(Algorithm(), plugin(build_optimizer=two))
    doubled = train(Algorithm(), sections={"optimizer": {"use": "sgd", "lr": 0.1}})
    torch.testing.assert_close(weights(run), weights(doubled))


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"train_step": lambda run: run.update("critc")}, "Did you mean 'critic'"),
        ({"on_step_end": lambda run: run.update()}, "only in train_step"),
        ({"on_gradients": lambda run: run.update()}, "only in train_step"),
        ({"on_gradients": lambda run: run.recompute()}, "only inside optimizer_step"),
    ],
)
def test_a_call_in_the_wrong_place_says_so(hooks, message):
    named = plugin(build_optimizer=lambda model: {"critic": torch.optim.SGD(model.parameters())})
    with pytest.raises((RuntimeError, ValueError), match=message):
        train(Algorithm(), named, plugin(**hooks))


def test_ranks_that_make_different_updates_are_told():
    class Uneven(Gan):
        @hookimpl
        def train_step(self, run):
            run.update("generator" if run.rank else "critic")

    outcomes = outcomes_on_ranks(2, lambda: train(Uneven()))
    assert all("same calls to run.update" in outcome.trace for outcome in outcomes)


def test_a_failure_after_the_first_update_saves_nothing(tmp_path):
    def on_gradients(run, update):
        if update == "generator":
            raise KeyError("planted")

    with pytest.raises(KeyError):
        train(Gan(), plugin(on_gradients=on_gradients), sections={"plugins": {"checkpoint": {}}})
    assert not list(tmp_path.glob("runs/run/checkpoints/step-*"))


def test_a_plain_method_named_train_step_is_left_alone_unless_optimizers_are_named():
    class Own(Regression):
        def train_step(self, model, batch):
            return Mean(Regression().compute_loss(model, batch), 4)

        @hookimpl
        def compute_loss(self, model, batch):
            return self.train_step(model, batch)

    assert torch.equal(weights(train_tiny(Own(), steps=3)), weights(train_tiny(steps=3)))
    named = plugin(build_optimizer=lambda model: {"a": torch.optim.SGD(model.parameters())})
    with pytest.raises(ConfigError, match=r"Own\.train_step .* Mark it with @hookimpl"):
        train_tiny(Own(), named, steps=1)


@pytest.mark.parametrize("offered", [True, False])
def test_a_plugins_own_hook_named_train_step_stays_its_own(offered):
    class Offer:
        @hookspec
        def train_step(self, run, number):
            """A hook of a plugin that is older than core's."""

    heard = []

    class Listener:
        @hookimpl(optionalhook=True)
        def train_step(self, number):
            heard.append(number)

    offerer = plugin(
        add_hookspecs=lambda: Offer, on_step_end=lambda run: run.hook.train_step(number=7)
    )
    config = {"train": {"steps": 2, "batch_size": 4}}
    run = hookloop.train(config, task=Regression(), plugins=[Listener(), *[offerer] * offered])
    assert heard == [7, 7] * offered
    assert torch.equal(weights(run), weights(train_tiny(steps=2)))


def test_a_loss_can_index_the_model_under_ddp():
    class Indexing(Gan):
        @hookimpl
        def compute_loss(self, model, batch, update):
            parts = nn.ModuleDict({name: model[name] for name in model})
            return super().compute_loss(parts, batch, update)

    assert_plain(on_ranks(2, lambda: weights(train(Indexing())))[0], Gan())


def test_a_train_step_that_only_returns_a_loss_is_refused():
    returning = plugin(train_step=lambda run: {"loss": run.model(torch.ones(1, 3)).sum()})
    with pytest.raises(TypeError, match="Return the loss from compute_loss"):
        train(Algorithm(), returning)


def test_a_gradient_penalty_in_a_validation_is_explained():
    class Validated(Gan):
        @hookimpl
        def build_dataset(self, split):
            return super().build_dataset("train")

    with pytest.raises(RuntimeError, match="An evaluation runs with no grad"):
        train(Validated())


def test_a_half_done_update_does_not_reach_the_next_step():
    def train_step(run):
        with contextlib.suppress(ZeroDivisionError):
            run.update()

    with pytest.raises(RuntimeError, match="half done"):
        train(Algorithm(), plugin(train_step=train_step, on_batch_end=lambda: 1 / 0))


def test_a_forgotten_train_step_is_named(caplog):
    class Forgetful(Algorithm):
        build_model, build_optimizer = Gan.build_model, Gan.build_optimizer

        @hookimpl
        def compute_loss(self, model, batch, update):
            return model.critic(model.generator(batch[1])).mean()

    train(Forgetful())
    assert caplog.text.count("Implement train_step") == 1


def halving(algorithm, divide, first_step=0):
    class Halving(algorithm):
        @hookimpl
        def compute_loss(self, run, model, batch):
            inputs = divide(batch[0], 2) if run.step >= first_step else batch[0]
            return super().compute_loss(model, [inputs, *batch[1:]])

    return Halving()


@pytest.mark.parametrize("algorithm", [TwoPasses, SamByHook])
def test_a_batch_that_is_changed_in_place_is_whole_for_the_next_pass(algorithm, caplog):
    in_place = train(halving(algorithm, torch.Tensor.div_), micro_batch_size=4)
    expected = train(halving(algorithm, torch.div), micro_batch_size=4)
    assert torch.equal(weights(in_place), weights(expected))
    assert "in place" not in caplog.text
    train(halving(algorithm, torch.Tensor.div_, first_step=3))
    assert caplog.text.count("changed in place") == 1


def test_a_part_that_is_called_outside_a_sharded_forward_is_explained():
    class Parted(Algorithm):
        @hookimpl
        def build_model(self):
            return nn.Sequential(nn.Linear(3, 1))

        @hookimpl
        def compute_loss(self, model, batch):
            return model[0](batch[0]).mean()

    outcomes = outcomes_on_ranks(2, lambda: train(Parted(), strategy="fsdp"))
    assert any("whole only inside the model's forward" in each.trace for each in outcomes)
