import json
import math
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import hookloop
from hookloop import ConfigError
from support import plugin, rows

INPUTS = ("input_ids", "attention_mask", "labels")


def test_each_source_has_its_own_loss_and_tokens(tune, base, tokenizer):
    run = tune("train={batch_size: 11, micro_batch_size: 3}", "optimizer.lr=0")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)

    def alone(file):
        """The summed loss, the targets and the tokens, by one sample at a time."""
        total = np.zeros(3)
        for record in map(json.loads, Path(file).read_text().splitlines()):
            prompt = tokenizer(record.get("prompt", "")).input_ids
            answer = [*tokenizer(record.get("completion") or record["text"]).input_ids[1:], 1]
            ids, labels = torch.tensor([[prompt + answer], [[-100] * len(prompt) + answer]])
            loss = model(ids, labels=labels).loss.item()
            total += loss * len(answer), len(answer), ids.numel()
        return total

    [row] = rows(run)
    files = {"train": ("p.jsonl", "t.jsonl"), "val": ("pv", "tv")}
    for split, counts in {"train": "count", "val": "val"}.items():
        pairs, texts = map(alone, files[split])
        for name, (loss, targets, _) in ("pairs/", pairs), ("texts/", texts), ("", pairs + texts):
            assert row[f"{split}/{name}loss"] == pytest.approx(loss / targets, rel=1e-6)
        assert row[f"{counts}/pairs/tokens"] == pairs[2]
        assert row[f"{counts}/texts/tokens"] == texts[2]
    assert row["count/tokens"] == row["count/pairs/tokens"] + row["count/texts/tokens"]
    assert (row["count/texts/samples"], row["count/texts/targets"]) == (4, 13 + 12 + 11 + 10)
    assert row["val/perplexity"] == pytest.approx(math.exp(row["val/loss"]))


@pytest.mark.parametrize("workers", [0, 1])
def test_weights_set_the_shares_and_each_source_goes_round(batches, write, tokenizer, workers):
    for name, numbers in {"a1": range(5), "a2": range(5, 9), "b": range(3)}.items():
        write(f"{name}.jsonl", *({"text": f"{name[0]}{n}"} for n in numbers))
    sources = {"a": {"files": "a*.jsonl", "weight": 0.5}, "b": {"files": "b.jsonl", "weight": 1.5}}
    epochs = batches(f"train={{steps: 3, batch_size: 12, workers: {workers}}}", sources=sources)
    texts = [tokenizer.batch_decode(e["input_ids"], skip_special_tokens=True) for e in epochs]
    assert [Counter(text[0] for text in epoch) for epoch in texts] == [{"a": 3, "b": 9}] * 3
    expected = {f"a{n}": 1 for n in range(9)} | {f"b{n}": 9 for n in range(3)}
    assert Counter(text for epoch in texts for text in epoch) == expected


def test_truncated_samples_are_counted_and_reported(tune, write, caplog):
    file = write(
        "s.jsonl",
        {"prompt": "the red", "completion": " fox"},  # with BOS and EOS it just fits
        {"prompt": "the red", "completion": " fox ran"},
        {"prompt": "the red fox ran", "completion": " off"},
    )
    sources = {"s": {"files": file, "val_files": file}}
    run = tune("train={steps: 2, micro_batch_size: 1}", sources=sources, max_length=5)
    row = rows(run)[-1]
    assert (row["count/s/truncated"], row["count/s/no_target"], row["val/s/truncated"]) == (4, 2, 2)
    assert math.isfinite(row["train/s/loss"])
    assert "s (train): 2 of 3 samples tried are truncated to 5 tokens" in caplog.text
    assert "s: 4 of the 6 samples trained on were truncated to 5 tokens, and 2 had" in caplog.text


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
        ("gemma2", {"num_key_value_heads": 1, "head_dim": 8, "final_logit_softcapping": 0.1}),
        ("mixtral", {"num_key_value_heads": 1, "output_router_logits": True}),
    ],
)
def test_the_loss_is_the_models_own(tune, make_model, kind, options):
    expected = []

    def score(run, batch):
        expected.append(run.model(**{key: batch[key] for key in INPUTS}).loss.item())

    run = tune(model=str(make_model(kind, **options)), plugins=[plugin(on_batch_start=score)])
    assert [run.metrics["train/loss"]] == pytest.approx(expected, rel=1e-6)


def test_a_models_folder_is_relative_to_the_config(base, write):
    shutil.copytree(base, "project/base")
    write("project/s.jsonl", {"text": "the fox"})
    Path("project/job.yaml").write_text(
        "task: {use: hf-causal-lm, model: base, lora: {}, sources: {s: {files: s.jsonl}}}\n"
        "train: {steps: 1}"
    )
    hookloop.train("project/job.yaml")
    adapter = json.loads(Path("runs/job/hf/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == str(Path.cwd() / "project/base")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.model=./missing", "missing is no folder with a config.json"),
        ("task.sources.pairs.weight=2", "'texts' has no weight"),
        ("task.sources.pairs.weight=0", "must be above 0"),
        ("task.sources.pairs.files=missing-*.jsonl", "no file matches"),
        ("task.sources.pairs.files=en-*/p.jsonl", "only a file's name may have wildcards"),
        ("task.sources.pairs.files=.", "is a folder"),
        ("task.sources={a/b: {files: t.jsonl}}", "will name metrics"),
        ("task.max_length=129", "the model takes 128 tokens"),
        ("task.max_length=2", r"pairs \(train\): none of 7 samples tried has anything to learn"),
        ("task.chat_template=missing.jinja", "is no file"),
        ("task.model_options.torch_dtype=float16", r"set task\.dtype"),
        ("task.model_options.vocab_size=9", r"p\.jsonl:1: .* only 9 embeddings"),
        ("task.lora.target_modules=[q_proj, vproj]", "no module 'vproj'. Did you mean 'v_proj'"),
        ("task.lora.target_modules=[mlp]", r"task\.lora: (?s:.*)not supported"),
        ("train.meta_init=true", "would discard the pretrained weights"),
    ],
)
def test_a_mistake_in_the_options(tune, override, message):
    with pytest.raises(ConfigError, match=message):
        tune(override)


@pytest.mark.parametrize(
    ("pattern", "message"), [("*.safetensors", "cannot be loaded"), ("tokenizer*", "tokenizer")]
)
def test_a_folder_that_lacks_a_part(tune, make_model, pattern, message):
    folder = make_model("gpt2")
    for file in folder.glob(pattern):
        file.unlink()
    with pytest.raises(ConfigError, match=rf"^task\.model: .*{message}"):
        tune(model=str(folder))


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_folder_with_a_damaged_part(tune, make_model, name):
    folder = make_model()
    (folder / name).write_text("{}")
    with pytest.raises(ConfigError, match=r"^task\.model: .* cannot be loaded\. \w+Error"):
        tune(model=str(folder))


def test_adapters_are_not_trained_on_weights_that_were_made_up(tune, make_model):
    folder = make_model()
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)  # which has no head
    with pytest.raises(ConfigError, match=r"lacks lm_head\.weight"):
        tune(model=str(folder), lora={})
    assert tune(model=str(folder)).finished


def test_validation_files_that_are_trained_on_are_named(tune, write, caplog):
    tune("run.dir=apart")
    assert "trained on" not in caplog.text
    write("p-val.jsonl", {"text": "the fox"})
    tune("task.sources.pairs={files: p*.jsonl, val_files: p-val.jsonl}")
    assert "p-val.jsonl is trained on too" in caplog.text


def test_an_encoder_is_refused_unless_it_is_made_causal(tune, make_model):
    bert = str(make_model("bert"))
    with pytest.raises(ConfigError, match="is an encoder"):
        tune(model=bert)
    assert tune(model=bert, model_options={"is_decoder": True}).finished


def test_debug_shows_samples_as_their_text_with_no_padding(tune):
    run = tune("plugins.debug={}")
    records = [
        json.loads(x) for f in ("p.jsonl", "t.jsonl") for x in Path(f).read_text().splitlines()
    ]
    texts = {f"<s>{r.get('text') or r['prompt'] + r['completion']}</s>" for r in records}
    first = json.loads((run.dir / "debug/data.jsonl").read_text().splitlines()[0])
    assert set() < {sample["text"] for sample in first["samples"]} <= texts


@pytest.mark.parametrize("whole", [[], ["norm"]])
def test_a_bf16_base_is_warned_of_only_where_some_of_it_trains(tune, caplog, whole):
    tune(dtype="bf16", lora={"modules_to_save": whole})
    assert ("round small updates away" in caplog.text) == bool(whole)
