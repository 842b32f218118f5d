"""`train.compile` with options, and `train.tf32`. Nothing here generates C++, which is slow."""

import copy
import itertools
import logging
from types import SimpleNamespace

import attrs
import pytest
import torch
from torch import nn
from torch._inductor.cudagraph_trees import MarkStepBox
from torch.backends import cuda, cudnn

import hookloop
from hookloop import ConfigError
from hookloop._config.schema import TrainOptions
from hookloop._launch.tf32 import hint_at_tf32
from hookloop.kit import read_config
from processes import in_a_process, on_ranks
from support import plugin, train, whole_weights
from tagging import SGD, Block

BY_BLOCK = {"blocks": ["Block"]}


class Compiler:
    """Takes the place of inductor, and notes the modes, the graphs and how often they run."""

    def __init__(self):
        self.modes, self.graphs, self.runs = [], 0, 0
        self._compile = torch.compile

    def compile(self, function, mode=None):
        self.modes.append(mode)
        return self._compile(function, backend=self)

    def __call__(self, graph, _inputs):
        def run(*inputs):
            self.runs += 1
            return graph(*inputs)

        self.graphs += 1
        return run


@pytest.fixture
def compiler(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", (compiler := Compiler()).compile)
    yield compiler
    torch.compiler.reset()


def deep():
    """It has more blocks than torch would compile one function anew for."""
    data = torch.randn(4, 7, generator=torch.Generator().manual_seed(0))
    return hookloop.Task(
        model=lambda: nn.Sequential(nn.Linear(7, 7), *(Block() for _ in range(10))),
        train=data,
        val=data,
        loss=lambda model, batch: model(batch).tanh().mean(),
    )


def test_blocks_share_a_graph_and_neither_sampling_nor_a_copy_is_compiled(compiler):
    @torch.no_grad()
    def sample(run):
        run.model(torch.ones(run.step, 7))

    def differentiate_a_copy(run):
        copy.deepcopy(run.model)(torch.ones(9, 7)).sum().backward()

    hooks = plugin(on_step_end=sample, on_eval_end=sample, on_train_end=differentiate_a_copy)
    run = train(deep(), hooks, steps=2, compile=BY_BLOCK, sections=SGD)
    run.model(torch.ones(5, 7))
    assert (compiler.graphs, compiler.runs) == (2, 30)  # two steps, and a validation with no grad
    plain = train(deep(), steps=2, sections=SGD)
    torch.testing.assert_close(run.model.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_recomputed_blocks_on_two_ranks_train_as_uncompiled_ones_do(compiler, strategy):
    options = {"steps": 2, "precision": "bf16", "strategy": strategy, "shard": ["Block"]}
    options |= {"activation_checkpointing": ["Block"], "sections": SGD}

    def job():
        runs = [train(deep(), compile=choice, **options) for choice in (False, BY_BLOCK)]
        return *map(whole_weights, runs), compiler.graphs, compiler.runs

    for plain, compiled, graphs, runs in on_ranks(2, job):
        torch.testing.assert_close(compiled, plain)
        assert (graphs, runs) == (2, 30)


@pytest.mark.parametrize(("blocks", "calls"), [([], 1), (["Block"], 10)])
def test_the_mode_reaches_torch(compiler, blocks, calls):
    with torch.compiler.set_stance("force_eager"):
        train(deep(), steps=1, compile={"mode": "max-autotune", "blocks": blocks})
    assert compiler.modes == ["max-autotune"] * calls
    assert read_config("runs/run")["train"]["compile"] == {"mode": "max-autotune", "blocks": blocks}


class GraphMemory:
    """Takes the place of inductor, and spoils what its graphs have made as CUDA graphs do.

    It follows `can_start_new_generation` in torch's cudagraph_trees.py.
    """

    def __init__(self):
        self.made, self.iteration, self.awaits_backward = [], None, False
        self._compile = torch.compile

    def compile(self, function, mode=None):
        return self._compile(function, backend=self)

    def __call__(self, graph, _inputs):
        def run(*inputs):
            marked = MarkStepBox.mark_step_counter
            if marked != self.iteration if marked else not self.awaits_backward:
                while self.made:
                    self.made.pop().fill_(255)  # which makes NaNs
            self.iteration, self.awaits_backward = marked, torch.is_grad_enabled()
            inputs = [each.view_as(each) for each in inputs]
            for each in (each for each in inputs if each.requires_grad):
                each.register_hook(self._gradient)
            outputs = graph(*inputs)
            self.made += [output.untyped_storage() for output in outputs]
            return outputs

        return run

    def _gradient(self, gradient):
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        self.made.append(gradient.untyped_storage())
        self.awaits_backward = False
        return gradient


@pytest.mark.parametrize("blocks", [[], ["Block"]])
def test_gradients_and_outputs_outlast_the_memory_of_cuda_graphs(monkeypatch, blocks):
    def fit(choice):
        outputs = []

        def loss(model, batch):
            outputs.append(output := model(batch))
            return output.tanh().mean()

        task = attrs.evolve(deep(), model=lambda: nn.Sequential(Block(), Block()), loss=loss)
        run = train(task, steps=2, micro_batch_size=2, compile=choice, sections=SGD)
        return whole_weights(run), outputs

    torch.compiler.reset()
    monkeypatch.setattr(MarkStepBox, "mark_step_counter", 0)
    monkeypatch.setattr(torch, "compile", GraphMemory().compile)
    torch.testing.assert_close(fit({"mode": "reduce-overhead", "blocks": blocks}), fit(False))
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        ({"blocks": ["Blok"]}, r"train\.compile\.blocks: .* Did you mean 'Block'"),
        ({"mode": "max_autotun"}, r"train\.compile\.mode: .*max-autotune"),
        ({"block": ["Block"]}, "Did you mean 'blocks'"),
    ],
)
def test_a_wrong_option_is_refused(choice, words):
    with pytest.raises(ConfigError, match=words):
        train(deep(), steps=1, compile=choice)


def precisions():
    return [operation.fp32_precision for operation in (cuda.matmul, cudnn.conv, cudnn.rnn)]


@pytest.mark.parametrize("choice", [None, True, False])
@pytest.mark.parametrize("set_by_program", [False, True])
def test_tf32_is_set_for_the_launch_alone(choice, set_by_program):
    def job():
        if set_by_program:
            cuda.matmul.fp32_precision = "tf32"
        before, during = precisions(), []
        train(None, plugin(on_step_end=lambda: during.extend(precisions())), steps=1, tf32=choice)
        assert precisions() == before
        assert set_by_program or torch.get_float32_matmul_precision() == "highest"
        return [precision == "tf32" for precision in during]

    outcome = in_a_process(job)
    expected = [set_by_program, True, True] if choice is None else [choice] * 3
    assert outcome.value == expected, outcome.trace


def test_tf32_leaves_torchs_older_setting_readable_whatever_the_program_has_set():
    """Autotuning and flex attention read it, and it raises if it disagrees with the newer ones."""

    def job():
        during, read = [], torch.get_float32_matmul_precision
        for before, choice in itertools.product(("highest", "high", "medium"), (True, False)):
            torch.set_float32_matmul_precision(before)
            train(None, plugin(on_step_end=lambda: during.append(read())), steps=1, tf32=choice)
            assert read() == before
        return during

    assert on_ranks(1, job) == [["high", "highest"] * 3]


def test_tf32_counts_as_maths_on_a_resume():
    sections = {"plugins": {"checkpoint": {}}}
    train(steps=1, sections=sections)
    with pytest.raises(ConfigError, match=r"train\.tf32: null -> true +\(maths\)"):
        train(steps=2, sections=sections, tf32=True)


@pytest.mark.parametrize(
    ("change", "hints"),
    [
        ({}, True),
        ({"capability": (7, 5)}, False),
        ({"device": "cpu"}, False),
        ({"options": {"tf32": False}}, False),
        ({"options": {"precision": "bf16"}}, False),
        ({"dtype": torch.bfloat16}, False),
        ({"matmul": "tf32"}, False),
    ],
)
def test_the_hint_is_for_fp32_on_a_gpu_whose_tf32_goes_unused(monkeypatch, caplog, change, hints):
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda _: change.get("capability", (9, 0))
    )
    monkeypatch.setattr(
        cuda, "matmul", SimpleNamespace(fp32_precision=change.get("matmul", "none"))
    )
    options, model = (
        TrainOptions(**change.get("options", {})),
        nn.Linear(1, 1, dtype=change.get("dtype")),
    )
    with caplog.at_level(logging.INFO, "hookloop"):
        hint_at_tf32(options, model, torch.device(change.get("device", "cuda")))
    assert ("train.tf32: true" in caplog.text) == hints
