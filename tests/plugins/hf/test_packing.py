"""Plain text in full rows."""

import random

import pytest
import torch
import transformers

from hookloop import ConfigError
from support import plugin, weights

WORDS = ["the", "red", "fox", "saw", "one", "old", "dog"]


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


@pytest.mark.parametrize(
    "options", [{}, {"plain_forward": True}, {"model_options": {"attn_implementation": "eager"}}]
)
def test_no_text_sees_another(tune, base, packed, options):
    seen, model = [], transformers.AutoModelForCausalLM.from_pretrained(base)
    watch = plugin(on_batch_start=lambda batch: seen.append(batch))
    run = tune(
        "optimizer={use: sgd, lr: 1}", sources=packed(3), max_length=20, plugins=[watch], **options
    )
    losses = []
    for ids, mask in zip(seen[0]["input_ids"], seen[0]["attention_mask"], strict=True):
        row = ids[mask == 1]
        for piece in row.tensor_split((row == 0).nonzero()[:, 0]):  # Each text begins with a BOS.
            if len(piece) > 1:
                logits = model(piece[None]).logits[0, :-1]
                losses += torch.nn.functional.cross_entropy(logits, piece[1:], reduction="none")
    assert any(len(row) > 1 for row in seen[0]["lengths"])
    torch.stack(losses).mean().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(weights(run), weights(model))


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
