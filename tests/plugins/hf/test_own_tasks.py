"""The sample configs that use the plugin `hf`, on tiny random models."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from scipy.io import wavfile
from torchmetrics.functional import f1_score
from torchmetrics.functional.text import word_error_rate

import hookloop
from hookloop._cli.main import main
from processes import on_ranks
from support import ROOT, rows

SAMPLES = ROOT / "sample_configs"


def train(name, model, *overrides):
    overrides = [f"task.model={model}", "train.device=cpu", "plugins.progress=false", *overrides]
    return hookloop.train(SAMPLES / f"{name}.yaml", overrides=overrides)


def lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def test_the_classifiers_f1_is_that_of_its_predictions(make_model):
    folder = make_model(pad_token_id=1)
    transformers.AutoTokenizer.from_pretrained(folder, pad_token="</s>").save_pretrained(folder)
    run = train("classifier", folder, "train.epochs=2", "optimizer.lr=0.02", "eval.batch_size=3")
    assert main(["predict", "runs/classifier", "-o", "teams.jsonl"]) == 0

    tickets, guessed = lines(SAMPLES / "lora/tickets-val.jsonl"), lines("teams.jsonl")
    pipeline = transformers.pipeline("text-classification", "runs/classifier/hf", device="cpu")
    assert pipeline([ticket["prompt"] for ticket in tickets]) == [
        {"label": each["class"], "score": pytest.approx(each["probability"])} for each in guessed
    ]
    number = pipeline.model.config.label2id
    found = torch.tensor([number[each["class"]] for each in guessed])
    true = torch.tensor([number[ticket["completion"].strip()] for ticket in tickets])
    expected = f1_score(found, true, "multiclass", num_classes=4, average="macro")
    assert run.metrics["val/f1"] == pytest.approx(expected.item())


@pytest.fixture
def whisper():
    """It hears one second, and its words are single letters."""
    special = ["<|startoftranscript|>", "<|en|>", "<|translate|>", "<|transcribe|>"]
    special += ["<|notimestamps|>"]
    vocab = {token: n for n, token in enumerate(["Ġ", "a", "b", "Ġa", "Ġb", "<|endoftext|>"])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocab, merges=[("Ġ", "a"), ("Ġ", "b")])
    tokenizer.add_special_tokens({"extra_special_tokens": special, "pad_token": "<|endoftext|>"})
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained("whisper")
    ids = {"bos_token_id": 5, "eos_token_id": 5, "pad_token_id": 5, "decoder_start_token_id": 6}
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    config = transformers.WhisperConfig(
        **{f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()},
        vocab_size=11,
        num_mel_bins=8,
        d_model=16,
        max_source_positions=50,
        **{"begin_suppress_tokens": None, "init_std": 0.3, **ids},
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **{"max_length": 9, "is_multilingual": True, "no_timestamps_token_id": 10, **ids},
        lang_to_id={"<|en|>": 7},
        task_to_id={"translate": 8, "transcribe": 9},
    )
    model.save_pretrained("whisper")
    return Path("whisper").absolute()


def test_whispers_wer_is_that_of_its_result(whisper):
    texts = ["a", "a b", "b a b"]
    sounds = [(9000 * np.sin(np.arange(8000) / (n + 1))).astype(np.int16) for n in range(3)]
    for split in ("train", "val"):
        Path("said", split).mkdir(parents=True)
        for n, (text, sound) in enumerate(zip(texts, sounds, strict=True)):
            wavfile.write(f"said/{split}/{n}.wav", 16_000, sound)
            Path(f"said/{split}/{n}.txt").write_text(text)
    short = ["train.steps=6", "optimizer.lr=0.05", "eval.batch_size=2"]
    run = train("whisper", whisper, "task.recordings=said", *short)
    assert rows(run)[-1]["val/loss"] < rows(run)[0]["val/loss"]

    processor = transformers.AutoProcessor.from_pretrained("runs/whisper/hf")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("runs/whisper/hf")
    audio = processor([each / 2**15 for each in sounds], sampling_rate=16_000, return_tensors="pt")
    ids = model.generate(audio.input_features, language="english", task="transcribe")
    heard = processor.batch_decode(ids, skip_special_tokens=True)
    assert any(heard)
    assert run.metrics["val/wer"] == pytest.approx(word_error_rate(heard, texts).item())


@torch.no_grad()
def test_dpos_loss_is_the_papers_with_the_base_as_reference(base, tokenizer):
    with torch.enable_grad():
        run = train("dpo", base, "train.steps=3", "optimizer.lr=0.02", "task.beta=0.3")
    assert rows(run)[0]["val/loss"] == pytest.approx(np.log(2))

    def log_probability(model, prompt, reply):
        ids = torch.tensor([tokenizer.encode(f"{prompt}{reply}</s>")])
        start = len(tokenizer.encode(prompt))
        labels = ids.masked_fill(torch.arange(ids.numel()) < start, -100)
        return -model(input_ids=ids, labels=labels).loss.item() * (ids.numel() - start)

    load = transformers.AutoModelForCausalLM.from_pretrained
    policy, reference, losses = load("runs/dpo/hf"), load(base), []
    for pair in lines(SAMPLES / "hf/replies-val.jsonl"):
        chosen, rejected = (
            log_probability(policy, pair["prompt"], pair[name])
            - log_probability(reference, pair["prompt"], pair[name])
            for name in ("chosen", "rejected")
        )
        losses.append(np.log1p(np.exp(-0.3 * (chosen - rejected))))
    assert run.metrics["val/loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    assert run.metrics["val/loss"] != pytest.approx(np.log(2), abs=0.01)


def test_dpo_in_two_shards_ends_as_on_one_rank(base):
    short = ["train.steps=2", "optimizer.lr=0.01", "eval.at_start=false"]
    alone = train("dpo", base, *short, "run.dir=one").metrics["val/margin"]
    spread = "train={strategy: fsdp, shard: LlamaDecoderLayer}"
    found = on_ranks(2, lambda: train("dpo", base, *short, spread).metrics["val/margin"])
    assert found == [pytest.approx(alone, rel=1e-3)] * 2
