"""The sample configs that bring their own task. Those of a plugin's task are tested with it."""

import io
import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hookloop
from hookloop._cli.main import main
from processes import on_ranks
from support import ROOT, plugin, rows, weights

SAMPLES = ROOT / "sample_configs"


def train(name, *overrides, plugins=()):
    overrides = ["train.device=cpu", *overrides]
    return hookloop.train(SAMPLES / f"{name}.yaml", overrides=overrides, plugins=plugins)


def test_digits_stops_early_and_keeps_its_best_weights(capsys):
    run = train("digits")
    scores = {row["step"]: row["val/accuracy"] for row in rows(run) if "val/accuracy" in row}
    best = max(scores, key=scores.get)
    assert run.step == best + 5 * 19 < run.total_steps  # five epochs of 1,197 samples later

    parts = {split: run.plugins["task"].build_dataset(split) for split in ("train", "val", "test")}
    distinct = torch.cat([part.tensors[0] for part in parts.values()]).unique(dim=0)
    assert len(distinct) == sum(map(len, parts.values())) == 1797
    images, labels = parts["test"].tensors
    accuracy = (run.model(images).argmax(1) == labels).sum().item() / len(labels)
    assert run.metrics["test/accuracy"] == pytest.approx(accuracy)
    assert accuracy >= 0.95

    capsys.readouterr()
    assert main(["eval", "runs/digits", "--checkpoint", "best"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["val/accuracy"] == scores[best]
    assert figures["test/accuracy"] >= 0.95

    assert main(["predict", "runs/digits", "--checkpoint", "best", "-o", "digits.jsonl"]) == 0
    answers = [json.loads(line) for line in Path("digits.jsonl").read_text().splitlines()]
    assert [answer["label"] for answer in answers] == labels.tolist()
    right = sum(answer["digit"] == answer["label"] for answer in answers)
    assert right / len(answers) == pytest.approx(figures["test/accuracy"])


def test_two_ranks_train_as_one_does():
    alone, sizes = train("digits", "train.epochs=2"), set()

    def as_a_rank():
        note = plugin(on_batch_start=lambda batch: sizes.add(len(batch[0])))
        run = train("two-ranks", "train.epochs=2", plugins=[note])
        return weights(run), max(sizes)

    for found, largest in on_ranks(2, as_a_rank):
        torch.testing.assert_close(found, weights(alone), atol=1e-3, rtol=0)
        assert largest == 16
    last = rows("runs/two-ranks")[-1]
    assert last["count/samples"] == 2 * 1197
    assert last["test/loss"] == pytest.approx(alone.metrics["test/loss"], abs=1e-4)


def test_the_gans_images_reach_tensorboard_and_draw_near_to_digits():
    run = train("gan", "train.steps=400", "eval.every=400")
    [shown] = EventAccumulator("runs/gan/tensorboard").Reload().Images("val/digits/image")
    sheet = np.array(Image.open(io.BytesIO(shown.encoded_image_string)).convert("L")) / 255
    drawn = torch.tensor(sheet).view(8, 10, 8, 10)[:, 1:9, :, 1:9].transpose(1, 2).reshape(64, 64)
    real = run.plugins["task"].build_dataset("train").tensors[0]
    distances, nearest = torch.cdist(drawn.float(), real).min(1)
    shuffled = real[:64, torch.randperm(64, generator=torch.Generator().manual_seed(0))]
    assert distances.mean() < 0.6 * torch.cdist(shuffled, real).min(1).values.mean()
    assert len(nearest.unique()) > 5  # A generator that has collapsed draws one or two.


def test_the_policys_reward_rises():
    rewards = [row["train/reward"] for row in rows(train("policy", "train.steps=40"))]
    assert rewards[0] < 0.45
    assert rewards[-1] > 0.7


def transcribe(model, utterance, letters):
    """Greedy CTC decoding. The model is shown no text."""
    torch.manual_seed(0)
    heard, _ = model(utterance.audio()[None], torch.zeros(1, 1, dtype=torch.long))
    return "".join(letters[i] for i, _ in itertools.groupby(heard[0].argmax(1).tolist()) if i)


def test_speech_is_recognised_counted_and_reported():
    batches = []
    note = plugin(on_batch_start=lambda batch: batches.append(batch | {"audio": None}))
    run, tones = train("speech", plugins=[note]), sys.modules["tones"]
    last, task = rows(run)[-1], run.plugins["task"]

    spoken = {each.id: each for each in task.build_dataset("train")}
    order = [id for batch in batches for id in batch["id"]]
    epochs = {tuple(order[start : start + 400]) for start in range(0, len(order), 400)}
    assert [sorted(epoch) for epoch in epochs] == [sorted(spoken)] * 6  # each in another order
    frames = {"studio": 6, "phone": 5}  # of a letter
    assert last["count/text_tokens"] == 6 * sum(len(u.text) for u in spoken.values())
    assert last["count/audio_tokens"] == 6 * sum(
        len(u.text) * frames[u.source] for u in spoken.values()
    )
    assert last["count/tokens"] == last["count/audio_tokens"] + last["count/text_tokens"]
    assert last["perf/tokens_per_sec"] > 0
    for prefix, names in (("train", "loss/{}"), ("val", "{}/loss")):
        low, high = sorted(last[f"{prefix}/{names.format(source)}"] for source in frames)
        assert low < last[f"{prefix}/loss"] < high
    padded = [len(batch["id"]) * batch["audio_len"].max() for batch in batches]
    assert max(padded) <= 4 * 8000
    assert last["count/audio_tokens"] * 80 / sum(padded) > 0.95

    for source, utterances in task.build_dataset("val").items():
        terms = last[f"val/{source}/speech_loss"] + 0.3 * last[f"val/{source}/text_loss"]
        assert last[f"val/{source}/loss"] == pytest.approx(terms)
        assert last[f"val/{source}/text_loss"] < 0.7
        right = [transcribe(run.model, each, tones.LETTERS) == each.text for each in utterances]
        assert sum(right) >= len(right) / 2

    report = json.loads(Path("runs/speech/debug/data.jsonl").read_text().splitlines()[0])
    first, fields = batches[0], report["fields"]
    assert fields["audio_len"]["seconds"] == first["audio_len"].sum().item() / 8000
    assert fields["source"]["counts"] == {s: first["source"].count(s) for s in first["source"]}
    assert [sample["text"] for sample in report["samples"]] == [
        spoken[id].text for id in first["id"][:2]
    ]


def test_the_speech_loader_resumes_exactly_and_shards_itself():
    short = ["task.utterances={studio: 21, phone: 10}", "train.epochs=2", "schedule.warmup_steps=1"]
    whole = train("speech", *short, "run.dir=whole")
    pause = plugin(on_step_end=lambda run: run.step == 5 and run.pause("a break"))
    assert train("speech", *short, plugins=[pause]).step == 5 < whole.step
    assert torch.equal(weights(train("speech", *short)), weights(whole))

    shared = on_ranks(2, lambda: dict(train("speech", *short, "run.dir=shared").counters))
    assert shared == [whole.counters] * 2
