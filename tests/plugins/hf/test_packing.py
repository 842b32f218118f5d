"""Plain text in full rows."""

import random

import pytest
import torch
import transformers

from hookloop import ConfigError
from support import plugin, weights

WORDS = ["the", "red", "fox", "saw", "one", "old", "dog"]
ROW_FIELDS = ("input_ids", "attention_mask", "lengths")


def texts(seed, count=9):
    draws = random.Random(seed)
    return [" ".join(draws.choices(WORDS, k=draws.choice([1, 2, 5, 30]))) for _ in range(count)]


@pytest.fixture
def packed(write):
    def packed(seed):
        file = write("s.jsonl", *({"text": text} for text in texts(seed)))
        return {"s": {"files": file, "pack": True}}

    return packed


@pytest.mark.parametrize(("seed", "width"), [(0, 2), (1, 7), (2, 16)])
def test_rows_are_full_and_each_token_is_a_target_once(batches, packed, tokenizer, seed, width):
    [batch] = batches(
        "train={batch_size: 999, shuffle: false}", sources=packed(seed), max_length=width
    )
    expected = [token for text in texts(seed) for token in [*tokenizer(text).input_ids[1:], 1]]
    assert batch["labels"][batch["labels"] != -100].tolist() == expected
    assert batch["attention_mask"][:-1].all()
    assert batch["input_ids"].shape[1] == width


def hide_a_word(batch):
    ids = batch["input_ids"]
    batch["attention_mask"][:, 1:] *= ids[:, 1:] != ids[0, 1]


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({}, len),
        ({"plain_forward": True}, len),
        ({"model_options": {"attn_implementation": "eager"}}, len),
        ({}, hide_a_word),
    ],
)
def test_no_text_sees_another(tune, base, packed, options, change):
    seen, model = [], transformers.AutoModelForCausalLM.from_pretrained(base)
    watch = plugin(on_batch_start=lambda batch: (change(batch), seen.append(batch)))
    run = tune(
        "optimizer={use: sgd, lr: 1}", sources=packed(3), max_length=20, plugins=[watch], **options
    )
    losses, [batch] = [], seen
    for ids, mask, lengths in zip(*map(batch.get, ROW_FIELDS), strict=True):
        row = ids[: sum(lengths)]
        starts = (row == 0).nonzero()[:, 0]  # Each text begins with a BOS.
        for piece, shown in zip(row.tensor_split(starts), mask.tensor_split(starts), strict=True):
            if len(piece) > 1:
                logits = model(piece[None], shown[None, : len(piece)]).logits[0, :-1]
                losses += torch.nn.functional.cross_entropy(logits, piece[1:], reduction="none")
    assert any(len(row) > 1 for row in seen[0]["lengths"])
    torch.stack(losses).mean().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(weights(run), weights(model))


def test_a_plugin_that_reshapes_packed_rows_is_warned_of_once(tune, packed, caplog):
    def keep_the_first_row(batch):
        batch |= {key: batch[key][:1] for key in ("input_ids", "attention_mask", "labels")}
        batch["scored"] = (batch["labels"][0] != -100).nonzero()[:, 0]
        batch["counts"] = {"s": {"tokens": 0, "targets": len(batch["scored"])}}

    def and_its_lengths(batch):
        keep_the_first_row(batch)
        batch["lengths"] = batch["lengths"][:1]

    def pad_on_the_left(batch):
        batch["scored"] += batch["scored"] // batch["labels"].shape[1] + 1
        for key in ("input_ids", "attention_mask", "labels"):
            batch[key] = torch.nn.functional.pad(batch[key], (1, 0))

    for warnings, change in enumerate([and_its_lengths, keep_the_first_row, pad_on_the_left]):
        options = "train={steps: 3, batch_size: 3}", f"run.dir={change.__name__}"
        tune(*options, sources=packed(3), max_length=20, plugins=[plugin(on_batch_start=change)])
        assert caplog.text.count("now see each other") == warnings


def test_it_resumes_exactly_with_workers_and_batches_in_tokens(tune, packed, sources):
    mix = {"s": packed(4)["s"] | {"weight": 1}, "pairs": sources["pairs"] | {"weight": 2}}
    options = "train={steps: 7, micro_batch_tokens: 32}", "plugins.checkpoint={}"
    pause = plugin(on_step_end=lambda run: run.step == 3 and run.pause("the test"))
    tune(*options, sources=mix, max_length=16, plugins=[pause])
    resumed = tune(*options, "train.workers=1", sources=mix, max_length=16)
    sizes = []
    watch = plugin(on_batch_start=lambda batch: sizes.append(batch["input_ids"].numel()))
    unbroken = tune(*options, "run.dir=unbroken", sources=mix, max_length=16, plugins=[watch])
    assert torch.equal(weights(resumed), weights(unbroken))
    assert (unbroken.epoch > 0, max(sizes)) == (True, 32)


def test_a_prompt_is_not_cut_from_its_completion(tune):
    with pytest.raises(ConfigError, match=r"p\.jsonl:1: only plain text can be cut into rows"):
        tune("task.sources.pairs.pack=true")
