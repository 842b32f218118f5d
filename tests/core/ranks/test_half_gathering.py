"""FSDP in bf16 or fp16 frees each block's weights, and computes what autocast does under DDP."""

import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hookloop
from hookloop import ConfigError
from hookloop._model.half_weights import half_weights
from processes import on_ranks, outcomes_on_ranks
from support import plugin, train, whole_weights

WIDTH, BLOCKS = 64, 4
FSDP = {"strategy": "fsdp", "shard": ["Block"]}
SGD = {"optimizer": {"use": "sgd", "lr": 0.01}}


class Product(nn.Module):
    """A layer that torch does not know, as a mixture's experts are."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, WIDTH, WIDTH) / WIDTH)

    def forward(self, hidden):
        return hidden @ self.weight[0] + hidden @ self.weight[1].T


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.product = Product()

    def forward(self, hidden):
        return hidden + self.product(self.linear(self.norm(hidden)).tanh())


def stack():
    return nn.Sequential(*(Block() for _ in range(BLOCKS)))


def task_of(model, data=None):
    if data is None:
        data = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(0))
    return hookloop.Task(
        model=model,
        train=data,
        val=data,
        loss=lambda model, batch: model(batch).float().square().mean(),
    )


class Watch(TorchDispatchMode):
    """Sees the memory behind each operation's result, and the types that collectives carry."""

    def __init__(self):
        super().__init__()
        self.storages, self.sent = weakref.WeakSet(), set()
        self.messages = weakref.WeakSet()  # gloo's thread lets go of these in its own time.

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if any(kind is not torch.Tensor and kind is not nn.Parameter for kind in types):
            return NotImplemented  # A DTensor comes back as an operation on its shard.
        result = operation(*arguments, **(options or {}))
        is_collective = operation.namespace == "c10d"
        for tensor in tree_leaves(arguments if is_collective else result):
            if isinstance(tensor, torch.Tensor):
                (self.messages if is_collective else self.storages).add(tensor.untyped_storage())
                if is_collective and tensor.numel() >= WIDTH**2:
                    self.sent.add(("gather" in operation.__name__, tensor.dtype))
        return result

    def matrices_alive(self):
        """Nothing else in these jobs is as large as a matrix in half precision."""
        gc.collect()
        return sum(storage.nbytes() >= 2 * WIDTH**2 for storage in self.storages - self.messages)


def watched(**options):
    """The matrices alive after each forward pass, while autocast is still on, and what is sent."""
    alive, sent = [], set()

    def loss(model, batch):
        with Watch() as watch:
            output = model(batch)
        alive.append(watch.matrices_alive())
        sent.update(watch.sent)
        return output.square().mean()

    def backward():
        with Watch() as watch:
            yield
        sent.update(watch.sent)

    task = hookloop.Task(model=stack, train=torch.randn(4, WIDTH), loss=loss)
    train(task, plugin(backward=backward), steps=2, **FSDP, **options)
    return max(alive), sent


def test_no_whole_matrix_outlives_the_forward_pass_and_gradients_are_reduced_in_fp32():
    recomputed = {"activation_checkpointing": ["Block"]}
    in_fp32 = {"precision": "bf16", "gather_in_fp32": ["Block"]}
    cases = [{"precision": "bf16"}, {"precision": "fp16", **recomputed}]
    cases += [in_fp32, in_fp32 | recomputed]
    reduced = False, torch.float32
    for found in on_ranks(2, lambda: [watched(**options) for options in cases]):
        assert found == [
            (0, {(True, torch.bfloat16), reduced}),
            (0, {(True, torch.float16), reduced}),
            (3 * BLOCKS, {(True, torch.float32), reduced}),  # These are autocast's copies.
            (0, {(True, torch.float32), reduced}),
        ]


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)

    @torch.autocast("cpu", enabled=False)
    def forward(self, hidden):
        return functional.linear(hidden.float(), self.weight)


class Mixed(nn.Module):
    """Has each kind of weight, buffer and input that half precision would change or break."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, WIDTH), nn.Linear(WIDTH, 5)
        self.head.weight = self.embedding.weight
        self.token = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.convolution = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3))
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
        self.blocks = nn.Sequential(Block(), Block())
        self.blocks[0].norm = nn.Sequential(Router(), self.blocks[0].norm)
        self.gate = nn.Sequential(nn.Linear(WIDTH, WIDTH))

    def forward(self, times):
        hidden = self.embedding(times.long() % 5) + times.sin()[..., None]
        hidden[:, :1] = self.token
        hidden = hidden + self.convolution(hidden) + self.attention(hidden, hidden, hidden)[0]
        hidden = self.blocks(hidden + self.spectral(hidden))
        with torch.autocast("cpu", enabled=False):
            hidden = self.gate(hidden) + hidden @ self.gate[0].weight
        return self.head(hidden) / WIDTH


TIMES = 1000 + 9 * torch.rand(8, 3, generator=torch.Generator().manual_seed(0))


def test_the_result_is_that_of_ddp():
    def job(options):
        run = train(task_of(Mixed, TIMES), steps=3, sections=SGD, **options)
        assert run.updated
        buffers = [buffer.float().flatten() for buffer in run.model.buffers()]
        return torch.cat([whole_weights(run), *buffers, torch.tensor([run.metrics["val/loss"]])])

    cases = [{"precision": "bf16"}, {"precision": "bf16", **FSDP}]
    cases += [{"precision": "bf16", "activation_checkpointing": ["Block"], **FSDP}]
    cases += [{"precision": "fp16"}, {"precision": "fp16", **FSDP}]
    ddp, fsdp, recomputed, *in_fp16 = on_ranks(2, lambda: list(map(job, cases)))[0]
    for found, expected in [(fsdp, ddp), (recomputed, ddp), in_fp16]:
        torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


def test_only_the_operands_of_matrix_products_are_chosen():
    model = Mixed()
    chosen = half_weights(model, list(model.blocks), exempt=[model.blocks[1].linear])
    assert {name for name, parameter in model.named_parameters() if parameter in chosen} == {
        *("convolution.0.weight", "convolution.0.bias", "head.bias", "spectral.bias"),
        *("attention.in_proj_weight", "attention.in_proj_bias"),
        *("attention.out_proj.weight", "attention.out_proj.bias"),
        *("blocks.0.linear.weight", "blocks.0.linear.bias"),
        *("blocks.0.product.weight", "blocks.1.product.weight"),
    }
    assert not half_weights(model.double(), list(model.blocks), exempt=[])


def test_blocks_can_be_unfrozen_and_the_model_called_outside_autocast():
    def job(options):
        outputs = []

        def after_step(run):
            run.model.requires_grad_()
            outputs.append(run.model(torch.ones(1, WIDTH)).detach())

        def freeze(run):
            for block in list(run.model)[:-1]:
                block.requires_grad_(False)

        hooks = plugin(on_train_start=freeze, on_step_end=after_step)
        run = train(task_of(stack), hooks, steps=3, precision="bf16", sections=SGD, **options)
        return whole_weights(run), outputs[-1], run.model(torch.ones(1, WIDTH)).detach()

    ddp, fsdp = on_ranks(2, lambda: [job({}), job(FSDP)])[0]
    torch.testing.assert_close(fsdp[0], ddp[0], atol=1e-6, rtol=0)
    torch.testing.assert_close(fsdp[1:], ddp[1:], atol=2e-2, rtol=0)


def test_all_blocks_share_one_compiled_graph():
    def job():
        graphs = []

        def backend(graph, _inputs):
            graphs.append(graph)
            return graph

        torch.compiler.reset()
        torch.compile = functools.partial(torch.compile, backend=backend)
        task = hookloop.Task(
            model=stack, train=torch.ones(2, WIDTH), loss=lambda model, batch: model(batch).mean()
        )
        train(task, steps=1, precision="bf16", compile=True, **FSDP)
        return len(graphs)

    assert on_ranks(2, job) == [2, 2]  # The first block's input has no gradient.


def full_precision():
    return torch.autocast("cpu", enabled=False)


class Hidden(Block):
    """It switches autocast off in a way that cannot be seen in its source."""

    def __init__(self, reads_weight):
        super().__init__()
        self.reads_weight = reads_weight

    def forward(self, hidden):
        with full_precision():
            return hidden @ self.linear.weight if self.reads_weight else super().forward(hidden)


def test_a_layer_still_runs_where_autocast_is_off_unforeseen_and_a_bare_weight_gets_advice():
    def job(reads_weight, **options):
        task = task_of(functools.partial(Hidden, reads_weight))
        options |= {"strategy": "fsdp", "shard": ["Hidden"], "precision": "bf16", "sections": SGD}
        return whole_weights(train(task, steps=2, **options))

    called, exempt = on_ranks(2, lambda: [job(False), job(True, gather_in_fp32=["Hidden"])])[0]
    torch.testing.assert_close(called, job(False), atol=1e-3, rtol=0)
    torch.testing.assert_close(exempt, job(True), atol=1e-6, rtol=0)
    traces = [outcome.trace for outcome in outcomes_on_ranks(2, lambda: job(True))]
    assert any("name the class of its module in train.gather_in_fp32" in each for each in traces)
    with pytest.raises(ConfigError, match=r"train\.gather_in_fp32: .* Did you mean 'Hidden'"):
        job(True, gather_in_fp32=["Hiden"])
