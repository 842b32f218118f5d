"""peft's other options, added tokens, and the type of the result, for hf-causal-lm."""

import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookloop_checkpoint
from hookloop import ConfigError
from hookloop._cli.main import main
from support import plugin, weights

SAVED = "plugins.checkpoint={every: 1, background: false}"
TOKENS = {"add_tokens": ["<Fox>"], "add_special_tokens": ["<|tool|>"]}


@torch.no_grad()
def logits(model, extra=()):
    if isinstance(model, str | Path):
        model = AutoModelForCausalLM.from_pretrained(model)
    return model.eval()(input_ids=torch.tensor([[*extra, *range(20)]])).logits


def dtypes(file):
    return {weight.dtype for weight in load_file(file).values()}


def recorded_dtype(folder):
    return json.loads(Path(folder, "config.json").read_text())["dtype"]


def test_dora_and_rslora_compute_what_their_papers_say(tune, base):
    lora = {"r": 4, "alpha": 6, "target_modules": ["q_proj"], "use_dora": True, "use_rslora": True}
    tune(SAVED, "train.steps=2", lora=lora)
    assert main(["export-hf", "runs/run", "out", "--merge"]) == 0
    layer = "model.layers.0.self_attn.q_proj"
    saved = load_file("runs/run/hf/adapter_model.safetensors")
    a, b, length = (
        saved[f"base_model.model.{layer}.lora_{name}"]
        for name in ("A.weight", "B.weight", "magnitude_vector.weight")
    )
    moved = load_file(base / "model.safetensors")[f"{layer}.weight"] + 6 / 4**0.5 * b @ a
    expected = length[:, None] * moved / moved.norm(dim=1, keepdim=True)
    torch.testing.assert_close(load_file("out/model.safetensors")[f"{layer}.weight"], expected)
    torch.testing.assert_close(logits("runs/run/hf"), logits("out"))
    by_peft = peft.AutoPeftModelForCausalLM.from_pretrained("runs/run/hf")
    torch.testing.assert_close(logits(by_peft), logits("out"))


@pytest.mark.parametrize(
    ("own", "options"),
    [
        ({}, {"init_lora_weights": "pissa_niter_1", "rank_pattern": {"v_proj": 3}}),
        ({"use_rslora": True}, {"init_lora_weights": "olora"}),
        ({}, {"init_lora_weights": "mica"}),  # It freezes half of each adapter.
        ({}, {"bias": "all", "layers_to_transform": [1]}),
    ],
    ids=["pissa", "olora", "mica", "bias"],
)
def test_peft_options_reach_the_result_and_every_export(tune, make_model, own, options):
    base = make_model(attention_bias=True)
    lora = {"r": 2, "target_modules": ["q_proj", "v_proj"], **own, "peft_options": options}
    expected = logits(tune(SAVED, "run.seed=5", model=str(base), lora=lora).model)
    assert not torch.allclose(expected, logits(base), atol=1e-3)
    assert main(["export-hf", "runs/run", "merged", "--merge"]) == 0
    assert not Path("runs/run/hf/model.safetensors").exists()
    for folder in ("runs/run/hf", "merged"):
        torch.testing.assert_close(logits(folder), expected)


def test_a_base_that_pissa_has_altered_is_no_reference(tune):
    run = tune(lora={"peft_options": {"init_lora_weights": "pissa"}})
    with pytest.raises(ConfigError, match="would not give the base model"):
        run.model.disable_adapter()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_bais": True}, "no option 'lora_bais' to set. Did you mean 'lora_bias'"),
        ({"lora_alpha": 3}, "set lora.alpha in place of 'lora_alpha'"),
        ({"init_lora_weights": "pisa"}, "Did you mean 'pissa'"),
        ({"init_lora_weights": "eva"}, "needs a pass over the data"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "no merged model could be written"),
        ({"bias": "some"}, r"task\.lora: .*some"),
    ],
)
def test_a_mistake_in_pefts_options(tune, options, message):
    with pytest.raises(ConfigError, match=message):
        tune(lora={"peft_options": options})


@pytest.mark.parametrize(
    ("tied", "lora"),
    [(False, None), (False, {"r": 2}), (True, {"r": 2})],
    ids=["whole", "lora", "lora, tied"],
)
def test_added_tokens_are_trained_resumed_and_written(
    tune, make_model, sources, write, tokenizer, tied, lora
):
    base, known = make_model(tie_word_embeddings=tied), len(tokenizer)
    sources.clear()
    sources["new"] = {"files": write("n.jsonl", *[{"text": "the <Fox> ran<|tool|> home"}] * 4)}
    options, seen, new = {"model": str(base), "lora": lora, **TOKENS}, [], [known, known + 1]
    look = plugin(on_batch_start=lambda batch: seen.extend(batch["input_ids"][0].tolist()))
    straight = tune(SAVED, "train.steps=2", "run.dir=straight", plugins=[look], **options)
    assert set(new) <= set(seen)
    tune(SAVED, **options)
    assert torch.equal(weights(tune(SAVED, "train.steps=2", **options)), weights(straight))

    assert main(["export-hf", "runs/run", "out", *["--merge"] * bool(lora)]) == 0
    for folder in ("runs/run/hf", "out"):
        torch.testing.assert_close(logits(folder, new), logits(straight.model, new))
        written = AutoTokenizer.from_pretrained(folder)
        assert written.decode(new, skip_special_tokens=True) == "<Fox>"
    before, after = load_file(base / "model.safetensors"), load_file("out/model.safetensors")
    assert after.keys() == before.keys()
    for name in before.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        assert (after[name][known:] - before[name].mean(0)).abs().amax(1).min() > 1e-3
        assert torch.equal(after[name][:known], before[name]) == bool(lora)
    if lora:
        saved = hookloop_checkpoint.load("runs/run")["model"]
        assert max(len(weight) for weight in saved.values()) < known


def test_embeddings_that_are_trained_whole_stay_tied_if_asked(tune):
    with pytest.raises(ConfigError, match=r"Add model\.embed_tokens to modules_to_save"):
        tune(SAVED, lora={"modules_to_save": ["lm_head"]}, **TOKENS)
    lora = {"modules_to_save": ["embed_tokens"], "peft_options": {"ensure_weight_tying": True}}
    run = tune(SAVED, lora=lora, **TOKENS)
    assert main(["export-hf", "runs/run", "out", "--merge"]) == 0
    assert "lm_head.weight" not in load_file("out/model.safetensors")
    for folder in ("runs/run/hf", "out"):
        torch.testing.assert_close(logits(folder), logits(run.model))


def test_new_rows_are_the_mean_of_the_old_whatever_the_seed(tune, base):
    old = load_file(base / "model.safetensors")["model.embed_tokens.weight"]
    rows = tune("optimizer.lr=0", "run.seed=3", **TOKENS).model.get_input_embeddings().weight
    assert torch.equal(rows, torch.cat([old, old.mean(0).expand(2, -1)]))


def test_tokens_that_fit_in_spare_rows_need_no_new_base(tune, make_model, tokenizer):
    base = make_model(vocab_size=len(tokenizer) + 5)
    run = tune(model=str(base), lora={}, **TOKENS)
    assert not Path("runs/run/hf/model.safetensors").exists()
    new = [len(tokenizer)]
    torch.testing.assert_close(logits("runs/run/hf", new), logits(run.model, new))


def test_the_result_keeps_or_chooses_its_dtype(tune, base, tokenizer):
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained("half")
    tokenizer.save_pretrained("half")
    run = tune(SAVED, model="half", export_dtype="base")
    assert run.model.dtype == torch.float32
    for name in ("trained", "fp16"):
        assert main(["export-hf", "runs/run", name, "--dtype", name]) == 0
    assert main(["export-hf", "runs/run", "same"]) == 0
    kinds = {"runs/run/hf": "bfloat16", "same": "bfloat16", "trained": "float32", "fp16": "float16"}
    for folder, kind in kinds.items():
        assert recorded_dtype(folder) == kind
        saved = load_file(f"{folder}/model.safetensors")
        assert saved.keys() == load_file("half/model.safetensors").keys()  # still tied
        for name, weight in saved.items():
            assert weight.dtype == getattr(torch, kind)
            assert torch.equal(weight, run.model.get_parameter(name).to(weight.dtype))


def test_adapters_are_merged_into_a_bf16_base_without_rounding_if_asked(tune):
    run = tune(SAVED, "optimizer.lr=1e-5", dtype="bf16", lora={})
    assert dtypes("runs/run/hf/adapter_model.safetensors") == {torch.float32}
    assert main(["export-hf", "runs/run", "narrow", "--merge"]) == 0
    assert dtypes("narrow/model.safetensors") == {torch.bfloat16}
    assert main(["export-hf", "runs/run", "wide", "--merge", "--dtype", "fp32"]) == 0
    assert (recorded_dtype("narrow"), recorded_dtype("wide")) == ("bfloat16", "float32")
    torch.testing.assert_close(logits("wide"), logits(run.model.float()), atol=1e-6, rtol=0)


def test_a_weight_too_large_for_fp16_is_not_made_infinite(tune, caplog):
    def enlarge(run):
        run.model.model.norm.weight.data[0] = 1e5

    tune(export_dtype="fp16", plugins=[plugin(on_train_start=enlarge)])
    assert "model.norm.weight is too large for torch.float16" in caplog.text
    assert dtypes("runs/run/hf/model.safetensors") == {torch.float32}
    assert recorded_dtype("runs/run/hf") == "float32"


def test_a_config_without_the_newer_options_is_exported(tune):
    run = tune(SAVED, lora={})
    file, newer = Path("runs/run/config.yaml"), ("add_", "export_dtype", "use_", "peft_options")
    lines = file.read_text().splitlines()
    file.write_text("\n".join(line for line in lines if not line.strip().startswith(newer)))
    assert main(["export-hf", "runs/run", "out"]) == 0
    assert torch.equal(logits("out"), logits(run.model))
