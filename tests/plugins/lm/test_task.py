import copy
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import support
from hookloop import ConfigError
from hookloop_lm import LanguageModel
from hookloop_lm._windows import TokenRange, TrainingWindows

TEXT = "".join(f"{n} and {n} make {2 * n}.\n" for n in range(20))


@pytest.fixture(autouse=True)
def _corpus(_in_a_folder_of_its_own):
    Path("a.txt").write_text(TEXT)


def loss_window_by_window(model, text):
    tokens, total = torch.tensor(list(text.encode())), 0.0
    for inputs, targets in zip(tokens[:-1].split(8), tokens[1:].split(8), strict=True):
        total += functional.cross_entropy(model(inputs[None])[0], targets, reduction="sum").item()
    return total / (len(tokens) - 1)


@pytest.mark.parametrize("length", [2, 9, 10, 44])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_validation_weighs_every_token_once(train_lm, length, batch_size):
    text = TEXT[: length - 1] + "\n"
    Path("val.txt").write_text(text)
    run = train_lm(files="a.txt", val_files="val.txt", eval={"batch_size": batch_size})
    assert run.metrics["val/loss"] == pytest.approx(loss_window_by_window(run.model, text), 1e-6)
    for split in ("train", "val"):
        assert run.metrics[f"{split}/perplexity"] == math.exp(run.metrics[f"{split}/loss"])


def test_files_are_joined_in_order_and_their_end_is_held_out(train_lm):
    for name, letter in {"z[1].txt": "z", "part2.txt": "q", "part1.txt": "p"}.items():
        Path(name).write_text(letter * 39)
    Path("part0.txt").touch()
    seen = []
    listener = support.plugin(on_batch_start=lambda batch: seen.extend(batch[1].flatten().tolist()))
    run = train_lm(
        listener,
        files=["z[1].txt", "part*.txt"],
        val_fraction=0.25,
        train={"steps": 3, "shuffle": False},
    )
    assert bytes(seen) == b"z" * 38 + b"\n" + b"p" * 39 + b"\nq"
    expected = loss_window_by_window(run.model, "q" * 29 + "\n")
    assert run.metrics["val/loss"] == pytest.approx(expected, 1e-6)


@given(st.integers(1, 16), st.integers(1, 100), st.integers(0, 1000))
def test_an_epoch_is_one_pass_in_whole_windows(context, extra, epoch):
    windows = TrainingWindows(TokenRange(np.arange(200), 10, 10 + context + extra), context)
    windows.set_epoch(epoch)
    inputs, targets = (torch.stack(part).flatten() for part in zip(*windows, strict=True))
    assert len(inputs) == len(windows) * context > extra - context
    assert torch.equal(targets, inputs + 1)
    assert (inputs.diff() == 1).all()
    assert 10 <= inputs[0] <= targets[-1] < 10 + context + extra


def test_epochs_cut_at_different_places(train_lm):
    cuts = []
    listener = support.plugin(on_batch_start=lambda batch: cuts.append(tuple(batch[0][0].tolist())))
    train_lm(listener, files="a.txt", train={"steps": 4, "batch_size": 99, "shuffle": False})
    assert len(set(cuts)) == 4


def test_micro_batches_change_the_weights_by_rounding_only(train_lm):
    whole, parts = (
        train_lm(files="a.txt", train={"steps": 15, "micro_batch_size": size}) for size in (4, 3)
    )
    torch.testing.assert_close(support.weights(whole), support.weights(parts), atol=1e-5, rtol=0)


def test_flops_are_those_that_torch_counts(train_lm):
    run = train_lm(files="a.txt", layers=3, bias=True, train={"micro_batch_size": 3})
    # The counter sees no operations in the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run.model(torch.zeros(2 * 4, 8, dtype=torch.long)).sum().backward()
    assert run.counters["flops"] == counter.get_total_flops()
    assert run.counters["tokens"] == 2 * 4 * 8


@pytest.mark.parametrize(("scale", "holds"), [(1e6, math.isinf), (math.nan, math.isnan)])
def test_a_diverged_model_is_still_reported_and_sampled(train_lm, scale, holds):
    texts = []
    wrecker = support.plugin(
        on_eval_start=lambda run: run.model.norm.weight.mul_(scale),
        on_media=lambda value: texts.append(value),
    )
    run = train_lm(wrecker, files="a.txt", tokens="characters", prompt="1", sample_tokens=5)
    assert holds(run.metrics["val/perplexity"])
    assert [len(text) for text in texts] == [6]


def test_sampling_changes_no_bit_and_takes_one_forward_pass_a_token(train_lm):
    passes = []

    def watch(run):
        passes.clear()
        run.model.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].shape))

    options = {"files": "a.txt", "dropout": 0.2, "train": {"steps": 3}}
    plain = train_lm(**options)
    watcher = support.plugin(on_train_start=watch)
    sampled = train_lm(watcher, **options, prompt="7 and", sample_tokens=6, eval={"every": 1})
    assert torch.equal(support.weights(plain), support.weights(sampled))
    assert passes[-6:] == [(1, 5), (1, 6), (1, 7), (1, 8), (1, 8), (1, 8)]


def test_sampling_compiles_nothing(train_lm, monkeypatch):
    graphs, compile_with = [], torch.compile

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model: compile_with(model, backend=backend))
    torch.compiler.reset()
    train = {"compile": True}
    train_lm(files="a.txt", prompt="7", sample_tokens=9, train=train, eval={"batch_size": 8})
    assert len(graphs) == 2  # one whole graph for training, and one for validation


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_bf16_is_close_to_fp32(train_lm, device):
    full, half = (
        train_lm(files="a.txt", sample_tokens=3, train={"precision": precision, "device": device})
        for precision in ("fp32", "bf16")
    )
    assert half.metrics["val/loss"] == pytest.approx(full.metrics["val/loss"], abs=0.01)


def test_with_no_validation_the_whole_text_trains(train_lm):
    run = train_lm(files="a.txt", val_fraction=0, train={"steps": None, "epochs": 1})
    assert "val/loss" not in run.metrics
    assert len(TEXT) - 2 * 8 < run.counters["tokens"] < len(TEXT)


def test_one_instance_serves_two_runs_and_reads_the_text_again():
    task = LanguageModel(files=[Path("a.txt")], tokens="characters", context=8, sample_tokens=2)
    first = support.train(task, steps=1)
    Path("a.txt").write_text("ab\n" * 20)
    second = support.train(task, steps=1, sections={"run": {"dir": "second"}})
    assert [run.model.embedding.num_embeddings for run in (first, second)] == [len(set(TEXT)), 3]


def test_a_resume_is_exact_and_refuses_another_alphabet(train_lm):
    saved = []
    store = support.plugin(
        save_checkpoint=lambda state: saved.append(copy.deepcopy(state)),
        load_checkpoint=lambda: saved[0] if saved else None,
        on_step_end=lambda run: run.request_checkpoint() if run.step == 13 else None,
    )
    options = {"files": "a.txt", "tokens": "characters", "dropout": 0.1, "train": {"steps": 25}}
    unbroken = train_lm(store, **options)
    resumed = train_lm(store, **options, sample_tokens=3)
    assert (saved[0]["step"], unbroken.epoch) == (13, 2)
    assert torch.equal(support.weights(unbroken), support.weights(resumed))

    Path("a.txt").write_text(TEXT.replace(".", "!"))
    with pytest.raises(ConfigError, match="alphabet differs from the checkpoint's, as in '!'"):
        train_lm(store, **options)


def test_validating_on_a_training_file_gets_a_warning(train_lm, caplog):
    train_lm(files="*.txt", val_files="a.txt")
    assert "a.txt is in task.val_files, but task.files trains on it too" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"files": "b.txt"}, "task.files: no file matches"),
        ({"val_files": "*.bin"}, "task.val_files: no file matches"),
        ({"files": "."}, "is a folder. Name its files"),
        ({"heads": 3}, "heads (3) must divide width (16)"),
        ({"encoding": "hex"}, "'hex' is no text encoding"),
        ({"vocab_size": 300}, "vocab_size is for token files"),
        ({"tokens": "uint16"}, "needs files and vocab_size"),
        ({"val_fraction": 1}, "task.val_fraction"),
        ({"val_fraction": 0.001}, "the validation corpus is a single token"),
        ({"tokens": "characters", "prompt": "and?"}, "never has the character '?'"),
        ({"tokens": "uint16", "vocab_size": 2**16, "prompt": "and"}, "take ids below 65536"),
    ],
)
def test_a_wrong_option_is_refused(train_lm, options, message):
    Path("a.txt").write_text(TEXT * 2)
    with pytest.raises(ConfigError, match=re.escape(message)):
        train_lm(**{"files": "a.txt", **options})
