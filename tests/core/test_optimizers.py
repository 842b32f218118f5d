import copy
import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import IterableDataset

import hookloop
from hookloop import ConfigError
from support import plugin, rows, scored_by, train, weights

CLASSES = [
    name
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and name not in ("Optimizer", "SparseAdam")
]


def fit(model, inputs, sections, **options):
    task = hookloop.Task(
        model=model, train=inputs, loss=lambda model, batch: (model(batch) - 1).square().mean()
    )
    return train(task, shuffle=False, batch_size=len(inputs), sections=sections, **options)


@pytest.mark.parametrize("name", CLASSES)
def test_every_torch_optimizer_matches_a_plain_loop(name):
    torch.manual_seed(0)
    model, inputs = nn.Linear(4, 3, bias=False), torch.randn(6, 4)
    plain = copy.deepcopy(model)
    optimizer = getattr(torch.optim, name)(plain.parameters(), lr=0.05)

    def closure():
        optimizer.zero_grad()
        loss = (plain(inputs) - 1).square().mean()
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    run = fit(model, inputs, {"optimizer": {"use": name, "lr": 0.05}}, steps=3, micro_batch_size=4)
    torch.testing.assert_close(
        weights(run), weights(plain), atol=1e-3 if name in ("LBFGS", "Muon") else 1e-5, rtol=0
    )
    assert run.counters["samples"] == 18


@pytest.mark.parametrize("name", ["sparseadam", "sgd"])
def test_sparse_gradients_are_measured_clipped_and_applied(name):
    model = nn.Embedding(5, 2, sparse=True)
    dense = nn.Embedding.from_pretrained(model.weight.detach().clone(), freeze=False)
    inputs = torch.tensor([1, 1, 3])
    (dense(inputs) - 1).square().mean().backward()
    run = fit(model, inputs, {"optimizer": name}, steps=1, clip_norm=0.1, micro_batch_size=2)
    assert run.grad_norm == pytest.approx(dense.weight.grad.norm().item())
    assert (model.weight != dense.weight).any(1).tolist() == [False, True, False, True, False]


def groups_of(run):
    names = {parameter: name for name, parameter in run.model.named_parameters()}
    return {
        names[parameter]: (group["lr"], group["weight_decay"])
        for group in run.optimizers[0].param_groups
        for parameter in group["params"]
    }


def test_the_choice_of_fused_gives_way_to_a_sparse_gradient_that_no_module_announced():
    def look_up(model, batch):
        return torch.nn.functional.embedding(torch.tensor([1]), model[0].weight, sparse=True).sum()

    sections = {"optimizer": {"use": "sgd", "lr": 1.0}}
    before, after = (train(scored_by(look_up), steps=n, sections=sections).model for n in (1, 3))
    assert (before[0].weight - after[0].weight).sum(1).tolist()[:3] == pytest.approx([0, 8, 0])


def test_groups_decay_and_frozen_parameters():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm((2, 4)), nn.Linear(4, 4), nn.Linear(4, 1))
    model[2].requires_grad_(False)
    groups = {"head": {"match": "3.*", "lr": 0.5, "weight_decay": 0.3}}
    options = {"lr": 0.1, "weight_decay": 0.2, "decay_biases_and_norms": False, "groups": groups}
    run = fit(model, torch.randn(3, 2, 4), {"optimizer": options}, steps=1)
    assert groups_of(run) == {
        "0.weight": (0.1, 0.2),
        "0.bias": (0.1, 0),
        "1.weight": (0.1, 0),
        "1.bias": (0.1, 0),
        "3.weight": (0.5, 0.3),
        "3.bias": (0.5, 0),
    }
    assert (run.metrics["train/lr"], run.metrics["train/lr/head"]) == (0.1, 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lrr": 1}, "unknown option 'lrr'. Did you mean 'lr'"),
        ({"use": "sgd", "betas": [0.1, 0.2]}, "unknown option 'betas'"),
        ({"use": "adamm"}, "Did you mean 'adam"),
        ({"lr": -1}, "Invalid learning rate"),
        ({"groups": {"a": {"lr": 1}}}, "needs a pattern"),
        (
            {"groups": {"a": {"match": "3.wieght"}}},
            "matches no trainable parameter. One is '3.weight'",
        ),
        ({"groups": {"a": {"match": "*"}, "b": {"match": "3.*"}}}, "earlier groups take all"),
    ],
)
def test_mistakes_in_the_optimizer_section(options, message):
    with pytest.raises(ConfigError, match=message):
        train(steps=1, sections={"optimizer": options})


@pytest.mark.parametrize(
    ("options", "fused"),
    [({}, True), ({"fused": False}, False), ({"foreach": True}, None), ({"use": "rmsprop"}, None)],
)
def test_fused_where_the_device_has_it(options, fused):
    run = train(steps=1, sections={"optimizer": options})
    assert run.optimizers[0].defaults.get("fused") is fused


def test_momentum_copes_with_a_parameter_that_joins_late():
    def compute_loss(run, model, batch):
        hidden = model[0](batch[0])
        return (model[3](hidden) if run.step else hidden).mean()

    task = scored_by(compute_loss)
    run = train(task, steps=2, sections={"optimizer": {"use": "sgd", "momentum": 0.9}})
    assert len(run.optimizers[0].state) == 4


def test_a_parameter_that_is_unfrozen_into_no_optimizer_is_pointed_out(caplog):
    model = nn.Linear(4, 1)
    model.bias.requires_grad_(False)
    thaw = plugin(on_train_start=lambda: model.requires_grad_())
    task = hookloop.Task(model=model, train=torch.ones(4, 4), loss=lambda m, batch: m(batch).mean())
    train(task, thaw, steps=3)
    assert caplog.text.count("'bias' gets a gradient but is in no optimizer") == 1


def test_several_optimizers_step_together():
    def two(model):
        return [torch.optim.SGD(model[index].parameters(), lr=0.1) for index in (0, 3)]

    split = train(
        None, plugin(build_optimizer=two), steps=4, clip_norm=0.1, sections={"schedule": "cosine"}
    )
    sections = {"schedule": "cosine", "optimizer": {"use": "sgd", "lr": 0.1}}
    whole = train(steps=4, clip_norm=0.1, sections=sections)
    torch.testing.assert_close(weights(split), weights(whole))
    assert split.metrics["train/lr/1"] == whole.metrics["train/lr"]


def test_two_optimizers_may_not_share_a_parameter():
    twice = plugin(
        build_optimizer=lambda model: [torch.optim.SGD(model.parameters()) for _ in "ab"]
    )
    with pytest.raises(ConfigError, match="one parameter to two optimizers"):
        train(None, twice, steps=1)


def test_a_replacement_that_returns_nothing_is_the_only_step():
    own = plugin(optimizer_step=lambda run: run.optimizers[0].step())
    assert torch.equal(weights(train(None, own, steps=3)), weights(train(steps=3)))


def rates(schedule, steps, *plugins):
    """What was logged, having checked that it is what the optimizer saw."""
    used = []

    def spy(run):
        used.append(run.optimizers[0].param_groups[0]["lr"])
        yield

    sections = {"optimizer": {"use": "sgd", "lr": 0.01}, "schedule": schedule}
    run = train(
        None, plugin(optimizer_step=spy), *plugins, steps=steps, log_every=1, sections=sections
    )
    assert [row["train/lr"] for row in rows(run)] == used
    return [rate / 0.01 for rate in used]


HIGH, LOW = (2 + math.sqrt(2)) / 4, (2 - math.sqrt(2)) / 4


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({}, [1, 1, 1]),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1]),
        ({"use": "linear", "warmup_steps": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"use": "linear", "min_ratio": 0.2}, [1, 0.8, 0.6, 0.4]),
        ({"use": "cosine", "warmup_steps": 2}, [0.5, 1, 1, HIGH, 0.5, LOW]),
        ({"use": "cosine", "warmup_steps": 4}, [0.25, 0.5]),
        ({"use": "cosine_restarts", "period": 2, "warmup_steps": 1}, [1, 1, 0.5, 1, 0.5]),
        ({"use": "wsd", "warmup_steps": 2, "decay_steps": 4}, [0.5, 1, 1, 1, 0.75, 0.5, 0.25]),
        ({"use": "wsd", "decay_steps": 4, "decay": "cosine"}, [1, 1, HIGH, 0.5, LOW]),
        ({"use": "wsd", "decay_steps": 2, "decay": "sqrt"}, [1, 1, 1 - math.sqrt(0.5)]),
        ({"use": "torch.optim.lr_scheduler:StepLR", "step_size": 2, "gamma": 0.5}, [1, 1, 0.5]),
    ],
)
def test_schedules_against_hand_worked_rates(schedule, expected):
    assert rates(schedule, len(expected)) == pytest.approx(expected)


def test_restarts_match_torchs():
    ours = rates({"use": "cosine_restarts", "period": 3, "growth": 2, "min_ratio": 0.1}, 25)
    name = "torch.optim.lr_scheduler:CosineAnnealingWarmRestarts"
    assert ours == pytest.approx(rates({"use": name, "T_0": 3, "T_mult": 2, "eta_min": 1e-3}, 25))


def test_a_schedule_of_ones_own():
    Path("mine.py").write_text("def halve(step, total_steps, by: float = 2): return by**-step")
    assert rates({"use": "mine.py:halve", "by": 4}, 3) == pytest.approx([1, 1 / 4, 1 / 16])


def test_lr_scale_does_not_compound_in_a_scheduler_that_builds_on_the_last_rate():
    def halve(run):
        run.lr_scale = 0.5

    schedule = {"use": "torch.optim.lr_scheduler:ExponentialLR", "gamma": 0.1}
    assert rates(schedule, 3, plugin(on_step_end=halve)) == pytest.approx([1, 0.05, 0.005])


def test_a_decay_needs_a_length_and_says_so_before_the_model_is_built():
    class Endless(IterableDataset):
        def __iter__(self):
            return iter(int, 1)

    task = hookloop.Task(model=lambda: pytest.fail("built"), train=Endless(), loss=nn.MSELoss())
    with pytest.raises(ConfigError, match=r"Set train\.steps"):
        train(task, epochs=1, sections={"schedule": "cosine"})


ONE_CYCLE = {"use": "torch.optim.lr_scheduler:OneCycleLR", "max_lr": 0.1}


def test_a_scheduler_that_takes_total_steps_gets_the_runs():
    assert rates(ONE_CYCLE, 9) == rates(ONE_CYCLE | {"total_steps": 9}, 9)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (ONE_CYCLE | {"total_steps": 8}, "ends after 8 steps, but the run has 9"),
        (ONE_CYCLE | {"max_lr": [0.1, 0.2]}, "refuses these options: .*max_lr"),
        ({"use": "OneCycleLR"}, "write torch.optim.lr_scheduler:OneCycleLR"),
    ],
)
def test_a_scheduler_that_would_fail_is_refused_before_the_first_step(schedule, message):
    with pytest.raises(ConfigError, match=message):
        rates(schedule, 9, plugin(on_step_start=lambda: pytest.fail("a step")))


def test_a_plateau_scheduler_from_a_hook_is_refused():
    own = plugin(build_scheduler=lambda optimizer: ReduceLROnPlateau(optimizer))
    with pytest.raises(ConfigError, match="plateau plugin"):
        train(None, own, steps=1)
