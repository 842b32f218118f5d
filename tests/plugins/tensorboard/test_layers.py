import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import hookloop
import processes
import support
from hookloop_tensorboard import TensorBoard
from hookloop_tensorboard._measures import histograms, norms

ALL = {"gradients_every": 2, "weights_every": 3, "sensitivity_steps": 3}


def points(board, tag):
    return {event.step: event.value for event in board.Scalars(tag)}


def train_beside_a_plain_loop(**options):
    """Trains 4 clipped steps. Returns the plain loop's norms, and its weights at step 3."""
    start = []
    copier = support.plugin(parallelize=keeping_a_copy(start))
    sections = {"optimizer": {"use": "sgd", "lr": 0.1, "fused": False}}
    options |= {"steps": 4, "shuffle": False, "clip_norm": 0.5}
    support.train(None, copier, TensorBoard(**ALL), sections=sections, **options)

    (model,), found = start, {"0": [], "3": []}
    inputs, targets = support.Regression().build_dataset("train").tensors
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, rows in enumerate(torch.arange(16).split(4), 1):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs[rows]), targets[rows]).backward()
        for name, seen in found.items():
            layer = model.get_submodule(name)
            seen.append(torch.cat([layer.weight.grad.flatten(), layer.bias.grad]).norm().item())
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        if step == 3:
            weights = {name: p.detach().numpy().copy() for name, p in model.named_parameters()}
    return found, weights


def keeping_a_copy(copies):
    def parallelize(model):
        copies.append(copy.deepcopy(model).cpu())
        return (yield)

    return parallelize


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"micro_batch_size": 3}),
        (2, {"strategy": "ddp"}),
        (3, {"strategy": "fsdp"}),  # the last layer has one row, so two ranks hold none of it
        (4, {"strategy": "fsdp", "shard_ranks": 2}),
        pytest.param(1, {"device": "cuda"}, marks=pytest.mark.cuda),
    ],
)
def test_the_figures_are_a_plain_loops(read, ranks, options):
    def train():
        return train_beside_a_plain_loop(**options)

    expected, weights = processes.on_ranks(ranks, train)[0] if ranks > 1 else train()
    board = read(purge_orphaned_data=False)
    for layer, seen in expected.items():
        assert [event.step for event in board.Scalars(f"gradients/{layer}")] == [2, 4]
        assert points(board, f"gradients/{layer}") == pytest.approx({2: seen[1], 4: seen[3]}, 1e-5)
        assert points(board, f"sensitivity/{layer}") == pytest.approx({3: np.mean(seen[:3])}, 1e-5)
    table = board.Tensors("sensitivity")[0].tensor_proto.string_val[0].decode().splitlines()
    ranked = sorted(expected, key=lambda layer: -sum(expected[layer][:3]))
    assert [line.split()[-1] for line in table[-3:-1]] == ranked
    for name, values in weights.items():
        (event,) = board.Histograms(f"weights/{name}")
        found = event.histogram_value
        assert (event.step, found.num) == (3, values.size)
        ends = values.min(), values.max(), values.sum()
        assert (found.min, found.max, found.sum) == pytest.approx(ends, abs=1e-5)
        assert found.bucket == np.histogram(values, len(found.bucket))[0].tolist()


def test_only_trainable_parameters_that_match(read):
    def freeze(run):
        run.model[0].bias.requires_grad_(run.step >= 1)

    board = TensorBoard(gradients_every=1, weights_every=1, include=["0", "*.bias"], exclude=["3"])
    support.train(None, support.plugin(on_step_start=freeze), board, steps=2)
    board = read()
    found = {tag: [e.step for e in board.Histograms(tag)] for tag in board.Tags()["histograms"]}
    assert found == {"weights/0.weight": [1, 2], "weights/0.bias": [2]}
    assert [tag for tag in board.Tags()["scalars"] if "gradients" in tag] == ["gradients/0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": ["*.q_proj"]}, r"'\*.q_proj' in include matches no parameter.* 0.weight"),
        ({"exclude": ["*"]}, "leave no parameter"),
    ],
)
def test_patterns_that_choose_nothing_are_refused(options, message):
    with pytest.raises(hookloop.ConfigError, match=message):
        support.train(None, TensorBoard(weights_every=1, **options), steps=1)


@pytest.mark.parametrize("options", [{"weights_every": 0}, {"include": "*.bias"}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match="must be"):
        TensorBoard(**options)


def poisoned_at(step):
    def compute_loss(run, model, batch):
        loss = nn.functional.mse_loss(model(batch[0]), batch[1])
        return loss * math.nan if run.step + 1 == step else loss

    return support.scored_by(compute_loss)


def test_the_norms_of_the_step_that_failed_are_written(read):
    with pytest.raises(Exception, match="finite"):
        support.train(poisoned_at(3), TensorBoard(gradients_every=1), steps=5, log_every=1)
    assert list(points(read(), "train/loss")) == [1, 2]
    assert math.isnan(points(read(), "gradients/0")[3])


def test_scores_leave_out_skipped_steps_and_come_at_the_end_of_a_short_run(read):
    board = TensorBoard(gradients_every=1, sensitivity_steps=9)
    support.train(poisoned_at(2), board, steps=3, skip_nonfinite=1)
    seen = points(read(), "gradients/0")
    assert points(read(), "sensitivity/0") == pytest.approx({3: (seen[1] + seen[3]) / 2})


def test_norms_of_half_sparse_complex_and_absent_gradients():
    sparse = torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 4.0], check_invariants=True)
    groups = [[torch.full((4,), 60000.0).half()], [sparse], [torch.tensor([3 + 4j])], []]
    assert norms(groups, torch.device("cpu"), sharded_in=None) == [120000, 5, 5, None]


class Reads(TorchFunctionMode):
    NAMES = ("tolist", "item", "cpu", "numpy", "__bool__", "__float__", "__int__", "__index__")
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.NAMES
        return function(*args, **(kwargs or {}))


def test_many_tensors_take_one_read():
    tensors = list(torch.randn(9, 5))
    with Reads() as reads:
        norms([[tensor] for tensor in tensors], torch.device("cpu"), sharded_in=None)
        assert reads.count == 1
        histograms(tensors, torch.device("cpu"), sharded_in=None)
        assert reads.count == 2


def test_an_optional_plugin_that_fails_on_rank_0_leaves_no_shard_waiting():
    def train():
        def fire(run):
            if run.step == 2 and run.rank == 0:
                run.hook.on_media(name="it", kind="text", value=None)

        sections = {"plugins": {"tensorboard": {"optional": True, **ALL}}}
        media = support.plugin(on_step_end=fire)
        return support.train(None, media, sections=sections, steps=6, strategy="fsdp").step

    assert processes.on_ranks(2, train) == [6, 6]
