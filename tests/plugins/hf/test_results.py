"""Checkpoints, the folder for from_pretrained, and several ranks."""

import functools
import os
import signal
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookloop_checkpoint
from hookloop import ConfigError
from hookloop._cli.main import main
from processes import in_a_process, on_ranks
from support import plugin, rows, weights

SAVED = "plugins.checkpoint={every: 2, background: false}"
WITH_HEAD = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}


@torch.no_grad()
def logits(model):
    if isinstance(model, str):
        model = AutoModelForCausalLM.from_pretrained(model)
    return model.eval()(input_ids=torch.arange(20)[None]).logits


@pytest.mark.parametrize("lora", [None, {}], ids=["whole", "lora"])
def test_the_result_loads_with_from_pretrained(tune, base, tokenizer, lora):
    run = tune("train.steps=2", lora=lora)
    assert torch.equal(logits("runs/run/hf"), logits(run.model))
    assert not torch.allclose(logits("runs/run/hf"), logits(str(base)), atol=1e-3)
    assert AutoTokenizer.from_pretrained("runs/run/hf")("the fox") == tokenizer("the fox")


def test_a_lora_checkpoint_leaves_out_the_base(tune):
    tune(SAVED, lora={"r": 2, "target_modules": ["q_proj"]})
    saved = hookloop_checkpoint.load("runs/run")["model"]
    assert saved.pop("base_checksum").shape == (32,)
    assert [tuple(weight.shape) for weight in saved.values()] == [(2, 16), (16, 2)] * 2


def test_a_killed_lora_run_ends_as_an_unbroken_one(tune, sources):
    sources["pairs"]["weight"], sources["texts"]["weight"] = 1, 2
    job = functools.partial(tune, SAVED, "train.steps=8", "eval.every=3", lora={"dropout": 0.2})
    straight = job("run.dir=straight")

    def die(run):
        if run.step == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    killed = in_a_process(lambda: job(plugins=[plugin(on_step_end=die)]))
    assert killed.code == -signal.SIGKILL
    starts = []
    resumed = job(plugins=[plugin(on_train_start=lambda run: starts.append(run.step))])
    assert starts == [4]
    assert torch.equal(weights(resumed), weights(straight))
    assert rows(resumed) == rows(straight)
    assert torch.equal(logits("runs/run/hf"), logits("straight/hf"))


def test_adapters_are_not_resumed_on_another_base(tune, make_model):
    folder = make_model()
    tune(SAVED, model=str(folder), lora={})
    (make_model(seed=1) / "model.safetensors").replace(folder / "model.safetensors")
    with pytest.raises(ConfigError, match="trained on other base weights"):
        tune(SAVED, "train.steps=2", model=str(folder), lora={})


def test_a_base_that_is_unfrozen_is_not_lost_in_silence(tune):
    thaw = plugin(on_train_start=lambda run: run.model.requires_grad_() and None)
    with pytest.raises(ConfigError, match="has been unfrozen"):
        tune(SAVED, lora={}, plugins=[thaw])


def test_a_longer_run_keeps_the_earlier_result_and_notices_new_data(tune, caplog):
    first = tune(SAVED)
    Path("t.jsonl").write_text(Path("t.jsonl").read_text().replace("old", "new"))
    second = tune(SAVED, "train.steps=2")
    assert "texts: the training samples have changed" in caplog.text
    assert "pairs: the training" not in caplog.text
    assert torch.equal(logits("runs/run/hf-earlier-1"), logits(first.model))
    assert torch.equal(logits("runs/run/hf"), logits(second.model))


def test_another_run_starts_from_exported_adapters(tune):
    first = tune(SAVED, lora={})
    assert main(["export", "runs/run"]) == 0
    start = "plugins.checkpoint.init_from=runs/run/model.safetensors"
    second = tune(start, "run.dir=second", "run.seed=1", "optimizer.lr=0", lora={})
    assert torch.equal(weights(second), weights(first))


@pytest.mark.parametrize(
    ("lora", "flags"),
    [(None, []), ({}, []), ({}, ["--merge"]), (WITH_HEAD, []), (WITH_HEAD, ["--merge"])],
    ids=["whole", "lora", "merged", "head", "head-merged"],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings=True:UserWarning")  # peft's advice
def test_any_checkpoint_can_be_exported(tune, lora, flags):
    expected = logits(tune("train.steps=2", "run.dir=short", lora=lora).model)
    tune(SAVED, "train.steps=3", lora=lora)
    Path("p.jsonl").unlink()
    assert main(["export-hf", "runs/run", "out", "--checkpoint", "2", *flags]) == 0
    assert Path("out/adapter_config.json").exists() == (lora is not None and not flags)
    torch.testing.assert_close(logits("out"), expected)


def test_averaged_adapters_can_be_exported(tune, capsys):
    averaged = []
    look = plugin(on_eval_end=lambda run: averaged.append(logits(run.model)))
    run = tune(SAVED, "train.steps=3", "plugins.ema.decay=0.9", lora={}, plugins=[look])
    assert main(["export", "runs/run", "--weights", "ema", "-o", "ema.safetensors"]) == 0
    assert main(["export-hf", "runs/run", "out", "--checkpoint", "ema.safetensors"]) == 0
    assert torch.equal(logits("out"), averaged[0])
    assert not torch.equal(logits("out"), logits(run.model))
    assert "trained weights" not in capsys.readouterr().out
    assert main(["export-hf", "runs/run", "trained"]) == 0
    assert "These are the trained weights. For those of 'ema'" in capsys.readouterr().out


def test_an_export_that_cannot_be_made(tune, capsys):
    tune(SAVED)
    for arguments, message in [
        (["runs/run", "runs/run/hf"], "exists. Name a new folder"),
        (["runs/run", "out", "--merge"], "trained the whole model"),
        (["runs", "out"], "has no config.yaml"),
        (["runs/run", "out", "--checkpoint", "7"], "step 7"),
    ]:
        assert main(["export-hf", *arguments]) == 2
        assert message in capsys.readouterr().err
        assert not Path("out").exists()


def test_a_bf16_base_has_fp32_adapters_even_in_one_shard(tune):
    def job():
        sharded = "train={precision: bf16, strategy: fsdp, shard: LlamaDecoderLayer}"
        run = tune(sharded, dtype="bf16", lora={})
        return run.updated, {(p.requires_grad, p.dtype) for p in run.model.parameters()}

    assert on_ranks(2, job)[0] == (True, {(True, torch.float32), (False, torch.bfloat16)})


@pytest.mark.parametrize(
    ("ranks", "strategy", "lora"),
    [(2, "ddp", {}), (2, "fsdp", {}), (2, "fsdp", None), (4, "fsdp", None)],
)
def test_several_ranks_resume_and_end_as_one_does(tune, ranks, strategy, lora):
    job = functools.partial(
        tune, SAVED, "optimizer={use: sgd, lr: 0.5}", "train.batch_size=5", lora=lora, max_length=13
    )
    job("train.steps=4", "run.dir=one")
    spread = f"train={{strategy: {strategy}, shard: LlamaDecoderLayer, shard_ranks: 2, "
    spread += "activation_checkpointing: LlamaDecoderLayer}"
    for steps in (2, 4):  # the third step has one sample, so a rank has none
        on_ranks(ranks, lambda steps=steps: job(spread, f"train.steps={steps}").step)
    assert rows("runs/run")[-1] == pytest.approx(rows("one")[-1], rel=1e-5)
    torch.testing.assert_close(logits("runs/run/hf"), logits("one/hf"))
    assert rows("one")[-1]["count/texts/truncated"] > 0
