"""Every first-party plugin passes the check that other people's plugins are offered."""

import gc
import tomllib
import weakref
from pathlib import Path

import pytest

import hookloop
from hookloop.testing import check_plugin
from support import ROOT

NAMES = sorted(
    name
    for file in ROOT.glob("plugins/*/pyproject.toml")
    for name in tomllib.loads(file.read_text())["project"]
    .get("entry-points", {})
    .get("hookloop", ())
)

# Such that each acts within the check's twelve steps.
OPTIONS = {
    "checkpoint": {"every": 5, "keep": 1, "best": {}},
    "debug": {"gradients_every": 5},
    "early-stop": {"patience": 4, "min_delta": 10},
    "ema": {"decay": 0.8, "start": 3},
    "hf": {"lora": {"r": 2, "dropout": 0.1}},
    "hf-causal-lm": {
        "model": "./model",
        "lora": {"r": 2, "dropout": 0.1},
        "sources": {"all": {"files": "text.jsonl", "val_files": "text.jsonl"}},
    },
    "lightning": {
        "module": "lit:Classifier",
        "train": {"use": "lit:loader", "count": 22, "size": 4, "shuffle": True},
        "val": {"use": "lit:loader", "count": 7, "size": 4},
    },
    "lm": {"files": "text.jsonl", "context": 8, "layers": 1, "width": 8, "sample_tokens": 2},
    "mlflow": {"live": False},
    "plateau": {"patience": 2, "min_delta": 10},
    "profiler": {"start": 6, "steps": 2},
    "progress": {},
    "sweep-trial": {},
    "telemetry": {"sample_every": 3},
    "tensorboard": {"gradients_every": 5, "weights_every": 5, "sensitivity_steps": 5},
    "throughput": {"peak_flops": 1e12},
    "wandb": {"live": False},
}
# tests/core/devices runs these on the stand-in device, all at once.
KEEP_NO_TENSOR = ("early-stop", "mlflow", "plateau", "progress", "telemetry", "throughput", "wandb")
VARIES = {"telemetry": ["state.telemetry.id", "state.telemetry.parts_ns.*"]}
PRETRAINED_TASK = """
import torch, transformers
from hookloop import hookimpl
class Task:
    @hookimpl
    def build_dataset(self, split):
        return list(torch.arange(40).view(10, 4) % 3)
    @hookimpl
    def build_model(self):
        return transformers.AutoModelForCausalLM.from_pretrained("model")
    @hookimpl
    def compute_loss(self, model, batch):
        return model(input_ids=batch, use_cache=False).logits.square().mean()
"""
TASKS = {"hf": "pretrained_task.py:Task"}  # for a plugin that needs a certain kind of model


def write_a_pretrained_model():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "a": 1, "b": 2}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.save_pretrained("model")
    sizes = {"vocab_size": 3, "n_embd": 4, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("model")


def write_inputs(name):
    Path("text.jsonl").write_text('{"text": "a b b"}\n{"text": "b a"}\n' * 4)
    if name in ("hf", "hf-causal-lm"):
        write_a_pretrained_model()
        Path("pretrained_task.py").write_text(PRETRAINED_TASK)


@pytest.mark.parametrize("name", NAMES)
def test_it_conforms(name):
    write_inputs(name)
    # Two ranks take three times as long, and each plugin's own tests have some.
    ranks = 2 if name in ("checkpoint", "ema") else 1
    like = None if name in KEEP_NO_TENSOR else "mps"
    task = [f"task.use={TASKS[name]}"] if name in TASKS else []
    varies = VARIES.get(name, ())
    check_plugin(name, OPTIONS[name], overrides=task, ranks=ranks, varies=varies, stand_in=like)


def is_model_freed(name, folder):
    """Whether a run's model goes with the run, with no help from the garbage collector."""
    config = {"run": {"dir": folder}, "train": {"steps": 8, "device": "cpu"}, "eval": {"every": 4}}
    if name in ("lm", "hf-causal-lm"):
        config["task"] = {"use": name, **OPTIONS[name]}
    else:
        task = {"use": TASKS.get(name, "support:Regression")}
        config |= {"task": task, "plugins": {name: OPTIONS[name]}}
    gc.disable()
    try:
        run = hookloop.train(config)
        references = [weakref.ref(each) for each in (run, run.model, *run.model.parameters())]
        _still_held = list(run.plugins.values())  # as by a caller who made them
        del run
        return not any(reference() is not None for reference in references)
    finally:
        gc.enable()


# A LightningModule and its Trainer refer to each other.
@pytest.mark.parametrize("name", [name for name in NAMES if name != "lightning"])
def test_it_keeps_no_model_alive(name):
    write_inputs(name)
    is_model_freed(name, "first")  # Imports keep the frames that they are made in.
    assert is_model_freed(name, "second")
