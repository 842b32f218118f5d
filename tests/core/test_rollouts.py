"""Training data that the model makes."""

import attrs
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

import hookloop
from hookloop import ConfigError, hookimpl
from killing import assert_resumes_after_a_kill
from processes import on_ranks
from support import Regression, plugin, train, weights, whole_weights

SGD = {"optimizer": {"use": "sgd", "lr": 0.1}}
STEPS = 5


def states_of(step):
    """Their number varies, and in step 2 it leaves the second of two ranks with none."""
    count = [7, 4, 1, 9, 6][step]
    return torch.randn(count, 3, generator=torch.Generator().manual_seed(step))


def targets_of(model, states):
    """One call for each state, so that ranks call the model unequally often, and a part of it."""
    return [(model[0](state).sum() + model(state).sin(), state) for state in states]


@attrs.define
class Chaser:
    """Fits targets that follow from its own weights, twice a step."""

    stacked: bool = False
    rollouts: int = 0

    @hookimpl
    def build_model(self):
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    @hookimpl
    def build_rollout(self, run, model):
        assert not model.training
        assert not torch.is_grad_enabled()
        self.rollouts += 1
        samples = targets_of(model, states_of(run.step)[run.rank :: run.world_size])
        return tuple(map(torch.stack, zip(*samples, strict=True))) if self.stacked else samples

    @hookimpl
    def train_step(self, run):
        run.update()
        run.update()

    @hookimpl
    def compute_loss(self, model, batch):
        assert model.training
        return nn.functional.mse_loss(model(batch[1]), batch[0])

    def plain_loop(self):
        torch.manual_seed(0)
        model = self.build_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(STEPS):
            with torch.no_grad():
                batch = torch.utils.data.default_collate(targets_of(model, states_of(step)))
            for _ in range(2):
                optimizer.zero_grad()
                self.compute_loss(model, batch).backward()
                optimizer.step()
        return weights(model)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("size", [None, 2])
def test_a_rollout_has_its_steps_weights(stacked, size, caplog):
    task = Chaser(stacked)
    run = train(task, steps=STEPS, micro_batch_size=size, sections=SGD)
    torch.testing.assert_close(weights(run), task.plain_loop(), atol=1e-5, rtol=0)
    assert (task.rollouts, run.counters["samples"]) == (STEPS, 27)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_may_make_different_numbers_of_samples(strategy):
    options = {"steps": STEPS, "micro_batch_size": 2, "strategy": strategy, "shard": ["Linear"]}
    for found in on_ranks(2, lambda: whole_weights(train(Chaser(), sections=SGD, **options))):
        torch.testing.assert_close(found, Chaser().plain_loop(), atol=1e-5, rtol=0)


class Sampling(Chaser):
    @hookimpl
    def build_rollout(self, model, size):
        states = torch.randn(size, 3)
        return model(states) + torch.randn(size, 1), states


def test_each_step_and_rank_has_draws_and_a_share_of_its_own():
    def draws():
        seen = []
        watch = plugin(on_batch_start=lambda batch: seen.append(batch[1][:, 0].tolist()))
        train(Sampling(), watch, steps=2, batch_size=5)
        return seen[::2]

    first, second = on_ranks(2, draws)
    assert [len(batch) for batch in first + second] == [3, 3, 2, 2]
    assert len({value for batch in first + second for value in batch}) == 10


def test_a_kill_changes_no_bit():
    def launch(folder, *plugins):
        checkpoint = {"every": 3, "background": False}
        sections = {"run": {"dir": folder}, "plugins": {"checkpoint": checkpoint}}
        return train(Sampling(), *plugins, steps=8, micro_batch_size=3, sections=sections)

    assert_resumes_after_a_kill(launch, step=4)


@pytest.mark.parametrize(
    ("rollout", "message"),
    [
        (None, "returned a NoneType"),
        ([], "no sample on any rank"),
        ({"a": torch.ones(2), "b": torch.ones(3)}, "'a' has 2, 'b' has 3"),
        ({"a": torch.ones(2), "mean": 0.5}, "'mean' that has no rows"),
    ],
)
def test_a_rollout_of_another_form_is_refused(rollout, message):
    class Wrong(Chaser):
        @hookimpl
        def build_rollout(self):
            return rollout

    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        train(Wrong(), steps=1)


def test_rollouts_have_no_epochs_and_no_dataset():
    with pytest.raises(ConfigError, match=r"Set train\.steps"):
        train(Chaser(), epochs=1)
    with pytest.raises(ConfigError, match="both build_rollout and 'train' data"):
        train(Regression(), plugin(build_rollout=lambda size: [0.0] * size), steps=1)


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_stream_that_calls_the_trained_model_gets_one_warning(is_trained, caplog):
    model = nn.Sequential(nn.Linear(1, 1).requires_grad_(is_trained), nn.Linear(1, 1))

    class Labelled(IterableDataset):
        def __iter__(self):
            for _ in range(8):
                yield torch.ones(1), model[0](torch.ones(1)).detach()

    train(hookloop.Task(model=model, train=Labelled(), loss=nn.MSELoss()), epochs=2)
    assert caplog.text.count("build_rollout") == is_trained


def test_a_schedule_that_counts_epochs_is_named(caplog):
    schedule = {"use": "torch.optim.lr_scheduler:StepLR", "step_size": 1, "interval": "epoch"}
    train(Chaser(), steps=1, sections={"schedule": schedule})
    assert "the schedule will never advance" in caplog.text
