"""How often the host waits for the device, and that saving the waits changes no result."""

import itertools
import math
import re

import attrs
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hookloop import Mean, Task, hookimpl
from processes import on_stand_in
from support import plugin, train, weights
from tagging import SGD, Tagging, in_steps, plain_loop

DEVICE = "stand_in"
OWN_WRAPPER = plugin(parallelize=lambda model: DistributedDataParallel(model))


def observer(**hooks):
    made = plugin(**hooks)
    type(made).observer = True
    return made


def waits_by_step(waits, task, *plugins, steps=4, **options):
    """The waits in each step but the first and the last, none of which has a row."""
    marks = []
    marker = observer(on_step_start=lambda: marks.append(len(waits)))
    options = {"batch_size": 8, "micro_batch_size": 2, "shuffle": False, **options}
    train(task, marker, *plugins, steps=steps, device=DEVICE, log_every=99, **options)
    return [waits[start:end] for start, end in itertools.pairwise(marks[1:])]


def labelled():
    return Tagging(samples=80, val_samples=1, unlabelled=frozenset())


class Routed(nn.Module):
    """No batch uses its second layer."""

    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), nn.Linear(2, 3)

    def forward(self, inputs):
        return self.used(inputs)


def classifier():
    data = [(torch.tensor([index, -1.0]), index % 3) for index in range(80)]
    return Task(model=Routed, train=data, loss=nn.CrossEntropyLoss())


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_waits_once(ranks):
    def count(waits):
        six = dict.fromkeys(["checkpoint", "progress", "telemetry", "tensorboard", "throughput"])
        with_six = {"run": {"dir": "six"}, "plugins": six | {"debug": {}}}
        cases = {
            "one batch": (labelled(), {"micro_batch_size": None}),
            "accumulation": (labelled(), {"clip_norm": 0.1, "sections": with_six}),
            "cross-entropy": (classifier(), {"precision": "bf16", "skip_nonfinite": 1}),
            "workers": (labelled(), {"workers": 1}),
            "tokens": (labelled(), {"tokens": 10**6}),
        }
        found = {
            name: waits_by_step(waits, task, **options) for name, (task, options) in cases.items()
        }
        if ranks > 1:  # torch's own DDP has waits inside the forward and backward pass.
            steps = waits_by_step(waits, labelled(), OWN_WRAPPER)
            found["lock step"] = [
                [wait for wait in step if not re.search(r"(tagging|defaults)\.py", wait)]
                for step in steps
            ]
        return found

    for found in on_stand_in(count, ranks=ranks):
        for name, steps in found.items():
            assert [len(step) for step in steps] == [1, 1], (name, steps)


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_update_waits_once_and_once_more_for_a_plugin_that_may_alter_the_gradient(ranks):
    twice = plugin(train_step=lambda run: [run.update(), run.update()])
    plugins = [twice, plugin(on_gradients=lambda: None), observer(on_gradients=lambda: None)]

    def count(waits):
        return [[len(step) for step in waits_by_step(waits, labelled(), each)] for each in plugins]

    assert on_stand_in(count, ranks=ranks) == [[[2, 2], [2, 2], [1, 1]]] * ranks


def test_steps_that_come_to_have_several_batches_wait_once_too():
    ramp = {"start_batch_size": 2, "ramp_steps": 1, "steps": 5}
    (steps,) = on_stand_in(lambda waits: waits_by_step(waits, labelled(), **ramp))
    assert [len(step) for step in steps] == [4 + 1, 1, 1]


def fit_counting_passes(task, *plugins, **options):
    """The weights, the metrics, and for each step its forward passes beyond its batch events."""
    extra = []

    def note_pass(run):
        extra[-1] += run.split == "train"
        return (yield)

    def note_batch():
        extra[-1] -= 1

    counter = observer(
        on_step_start=lambda: extra.append(0), compute_loss=note_pass, on_batch_start=note_batch
    )
    options = {"batch_size": 8, "micro_batch_size": 2, "shuffle": False, "sections": SGD, **options}
    run = train(task, counter, *plugins, log_every=99, **options)
    return weights(run), dict(run.metrics), extra


@pytest.mark.parametrize(("ranks", "plugins"), [(1, ()), (2, ()), (2, (OWN_WRAPPER,))])
def test_an_empty_batch_with_a_nan_gradient_has_its_update_done_again(ranks, plugins):
    # Steps 2 to 4 each have an empty batch, and step 5 has nothing else.
    task = Tagging(samples=48, unlabelled=frozenset({8, 9, 22, 23, 24, 25, *range(32, 40)}))
    expected, _ = plain_loop(task, in_steps(task.data("train"), 8))
    _, on_cpu, _ = fit_counting_passes(task, epochs=1)

    def fit(_waits):
        return fit_counting_passes(task, *plugins, epochs=1, device=DEVICE)

    for found, metrics, extra in on_stand_in(fit, ranks=ranks):
        torch.testing.assert_close(found, weights(expected))
        assert metrics == pytest.approx(on_cpu, rel=1e-5)
        # After two repeats close together, it is cheaper to read each weight.
        assert extra == [0, 4 // ranks, 4 // ranks, 0, 0, 0]


@attrs.define
class TwoHeads:
    """The second head serves the labels that are 1, and its loss has no weight."""

    labels: tuple[int, ...]

    @hookimpl
    def build_model(self):
        return nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])

    @hookimpl
    def build_dataset(self, split):
        samples = [(torch.tensor([1.0 + n]), str(label)) for n, label in enumerate(self.labels)]
        return samples if split == "train" else None

    @hookimpl
    def compute_loss(self, model, batch):
        inputs, (label,) = batch
        weight = {"0": 1.0, "1": 0.0, "2": 0.0, "-1": -1.0, "nan": math.nan}[label]
        loss = model[label == "1"](inputs).tanh().mean()
        return Mean(loss, torch.full((), weight, device=inputs.device))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_harmless_empty_batch_costs_no_repeat_and_one_that_reaches_more_weights_does(ranks):
    task, options = TwoHeads((0, 0, 0, 2, 0, 1)), {"batch_size": 2, "micro_batch_size": 1}
    expected, _, _ = fit_counting_passes(task, epochs=1, **options)

    def fit(_waits):
        return fit_counting_passes(task, epochs=1, device=DEVICE, **options)

    for found, _, extra in on_stand_in(fit, ranks=ranks):
        torch.testing.assert_close(found, expected)  # The second head has had no weight decay.
        assert extra == [0, 0, 2 // ranks]


def test_a_weight_that_was_not_read_in_time_is_checked_all_the_same():
    def fit(_waits):
        for bad in (-1, math.nan):
            with pytest.raises(ValueError, match="weight of 'loss' must be finite and not neg"):
                fit_counting_passes(
                    TwoHeads((0,) * 14 + (bad, 0)), epochs=1, micro_batch_size=1, device=DEVICE
                )

    on_stand_in(fit)


@attrs.define
class WithHiddenState(Tagging):
    hidden: torch.Tensor | None = None

    @hookimpl
    def compute_loss(self, run, model, batch):
        self.hidden = batch[0].float().mean()
        return super().compute_loss(run, model, batch)


def test_no_pass_is_repeated_that_would_leave_a_trace():
    unlabelled = frozenset({8, 9})
    cases = [
        (WithHiddenState(unlabelled=unlabelled),),
        (Tagging(unlabelled=unlabelled), plugin(on_batch_end=lambda: None)),
    ]
    expected, _, _ = fit_counting_passes(*cases[1], epochs=1)

    def fit(_waits):
        return [fit_counting_passes(*case, epochs=1, device=DEVICE) for case in cases]

    for found, _, extra in on_stand_in(fit)[0]:
        torch.testing.assert_close(found, expected)
        assert extra == [0, 0, 0]
