"""The shortcuts of the forward pass, against each model's own loss on a padded, masked batch."""

import logging
import random

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hookloop import hookimpl
from hookloop_hf import CausalLM
from hookloop_hf._forward.batches import collate
from hookloop_hf._forward.cross_entropy import chunked_cross_entropy
from hookloop_hf._forward.probe import choose_scorer
from hookloop_hf._tokens.encoder import TokenizedSample
from processes import on_ranks, on_stand_in
from support import plugin, rows, weights, whole_weights

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 101}
SIZES |= {"intermediate_size": 24, "initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 2}
SHARED_KEYS = {"num_key_value_heads": 1, "head_dim": 8}
CPU = torch.device("cpu")
SGD = "optimizer={use: sgd, lr: 0.5}"


def batch_of(lengths, seed=0):
    draws, samples = random.Random(seed), []
    for length in lengths:
        ids, prompt = draws.choices(range(3, 101), k=length), draws.randint(1, length)
        samples.append(("a", TokenizedSample(ids, [-100] * prompt + ids[prompt:], False)))
    return collate(samples, 0)


def model_of(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def scorer_of(model, precision="fp32"):
    return choose_scorer(model, model, CPU, precision=precision, compiles=False, has_aux_loss=False)


def gradient(model, loss):
    found = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


@pytest.mark.parametrize(
    ("kind", "options", "packs", "head"),
    [
        ("llama", SHARED_KEYS, True, "ChunkedLoss"),
        ("llama", {"attn_implementation": "eager"}, False, "ChunkedLoss"),
        ("gpt2", {}, True, "ChunkedLoss"),  # It has learnt positions.
        ("phi", {}, True, "ChunkedLoss"),  # Its head has a bias.
        ("mistral", SHARED_KEYS | {"sliding_window": 12}, True, "ChunkedLoss"),
        ("cohere", SHARED_KEYS, True, "TargetLogits"),  # It scales its logits.
        ("gemma2", SHARED_KEYS, False, "TargetLogits"),  # It caps them.
        ("bloom", {}, False, "ChunkedLoss"),  # Its attention is its own.
        # Its convolution would carry one sample's end into the next.
        ("lfm2", SHARED_KEYS | {"layer_types": ["conv", "full_attention"]}, False, "ChunkedLoss"),
        ("llama", {"is_causal": False}, False, "ChunkedLoss"),  # It needs the mask.
    ],
)
def test_the_loss_and_the_gradient_are_the_models_own(kind, options, packs, head):
    model = model_of(kind, **options)
    scorer = scorer_of(model)
    assert (bool(scorer.packs_up_to), type(scorer.head).__name__) == (packs, head)
    for seed, longest in enumerate([4, 12, 30]):
        batch = batch_of([longest, *random.Random(seed).choices(range(1, longest), k=6)], seed)
        own = model(**{key: batch[key] for key in ("input_ids", "attention_mask", "labels")}).loss
        found = scorer.score(model, batch).total / len(batch["scored"])
        torch.testing.assert_close(found, own)
        torch.testing.assert_close(
            gradient(model, found), gradient(model, own), atol=2e-5, rtol=1e-4
        )


@pytest.mark.parametrize(("is_causal", "layout"), [(True, "grouped"), (False, "masked")])
def test_half_precision_does_not_hide_that_a_model_needs_its_mask(is_causal, layout):
    model = model_of("phi", is_causal=is_causal)
    nn.init.constant_(model.lm_head.bias, -100)  # GPT-2's logits lie about there.
    assert scorer_of(model, "bf16").layout == layout


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("count", [0, 1, 600])
def test_the_chunks_add_up_to_torchs_cross_entropy(dtype, count):
    torch.manual_seed(0)
    head, hidden = nn.Linear(8, 50), torch.randn(count, 8, requires_grad=True)
    labels, inputs = torch.randint(50, (count,)), [hidden, *head.parameters()]
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        total, each = chunked_cross_entropy(hidden, head, labels)
        expected = nn.functional.cross_entropy(head(hidden).float(), labels, reduction="none")
    torch.testing.assert_close(each, expected.detach())
    pairs = zip(*(torch.autograd.grad(3 * x, inputs) for x in (total, expected.sum())), strict=True)
    for found, wanted in pairs:
        assert (found - wanted).norm() <= max(1e-5, torch.finfo(dtype).eps) * wanted.norm()


class Work(TorchDispatchMode):
    """Notes the rows of each tensor that is as wide as the vocabulary, and each attention mask."""

    def __init__(self):
        super().__init__()
        self.logit_rows, self.masks = [], []

    def __torch_dispatch__(self, function, _types, args=(), options=None):
        result = function(*args, **options or {})
        if "scaled_dot_product" in str(function):
            self.masks.append((options or {}).get("attn_mask"))
        elif "log_softmax" in str(function):
            self.logit_rows.append(result.numel() // 101)
        return result


def test_no_layer_gets_padding_no_attention_a_mask_and_no_prompt_logits():
    model, lengths, tokens = model_of("llama"), [400, 390, 300, 150, 20, 3], []
    scorer, batch = scorer_of(model), batch_of(lengths)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, x: tokens.append(x[0].shape[:2]))
    with Work() as work:
        scorer.score(model, batch).total.backward()
    assert tokens == [(1, sum(lengths))]
    assert work.masks
    assert not any(mask is not None for mask in work.masks)
    assert sum(work.logit_rows) == len(batch["scored"]) > max(work.logit_rows) == 256


@pytest.mark.parametrize(
    "override",
    [
        "train.micro_batch_tokens=24",
        "train.activation_checkpointing=[LlamaDecoderLayer]",
        "train.activation_checkpointing=[LlamaModel]",
        "train.activation_checkpointing=[LlamaForCausalLM]",
        "task.model_options.attn_implementation=eager",
    ],
)
def test_training_ends_where_the_plain_forward_does(tune, override):
    plain = tune(SGD, "train={steps: 2, batch_size: 8}", "run.dir=plain", plain_forward=True)
    lean = tune(SGD, "train={steps: 2, batch_size: 8}", override)
    torch.testing.assert_close(weights(lean), weights(plain))
    for name in ("val/loss", "val/texts/loss", "train/pairs/loss", "count/tokens"):
        assert lean.metrics[name] == pytest.approx(plain.metrics[name], rel=1e-5)


def test_a_compiled_block_gets_one_pass_a_batch(tune, monkeypatch):
    rows = []

    def compile_(forward):
        def compiled(hidden, **inputs):
            rows.append(len(hidden))
            return forward(hidden, **inputs)

        return compiled

    monkeypatch.setattr(torch, "compile", compile_)
    tune("train.compile.blocks=[LlamaDecoderLayer]")
    assert rows == [4] * 4  # There are two layers, for a step and a validation.


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_with_their_own_groups_and_batches_train_as_one(tune, strategy):
    options = SGD, "train={steps: 2, batch_size: 9, micro_batch_tokens: 45}"
    eager = {"model_options": {"attn_implementation": "eager"}}
    alone = weights(tune(*options, "run.dir=alone", plain_forward=True))
    for found in on_ranks(
        2, lambda: whole_weights(tune(*options, f"train.strategy={strategy}", **eager))
    ):
        torch.testing.assert_close(found, alone)


def hide_a_token(run, batch):
    if run.step:
        batch["attention_mask"][:, 1] = 0


def cut_the_rows_short(batch):
    batch |= {key: batch[key][:, :9] for key in ("input_ids", "attention_mask", "labels")}
    batch["scored"] = (batch["labels"].flatten() != -100).nonzero()[:, 0]
    batch["counts"] = {"all": {"tokens": 0, "targets": len(batch["scored"])}}


def sharpen_the_logits(run):
    run.model.lm_head.register_forward_hook(lambda _layer, _inputs, logits: 9 * logits)


@pytest.mark.parametrize(
    "hooks",
    [
        {"on_batch_start": hide_a_token},
        {"on_batch_start": cut_the_rows_short},
        {"on_train_start": sharpen_the_logits},
    ],
)
def test_a_plugins_changes_reach_the_loss(tune, hooks):
    options, plugins = (SGD, "train.steps=2"), [plugin(**hooks)]
    plain = weights(tune(*options, "run.dir=plain", plugins=plugins, plain_forward=True))
    torch.testing.assert_close(weights(tune(*options, plugins=plugins)), plain)
    assert not torch.allclose(weights(tune(*options, "run.dir=unchanged")), plain)


def test_on_an_accelerator_a_change_to_a_later_mask_reaches_the_loss(tune):
    options, hiding = (SGD, "train.steps=2"), [plugin(on_batch_start=hide_a_token)]
    [found] = on_stand_in(
        lambda _: weights(tune(*options, "train.device=stand_in", plugins=hiding))
    )
    plain = tune(*options, "run.dir=plain", plugins=hiding, plain_forward=True)
    torch.testing.assert_close(found, weights(plain))


class Watcher:
    """Notes how many rows the first layer gets in each pass."""

    def __init__(self, observer):
        self.observer, self.rows = observer, []

    @hookimpl(wrapper=True)
    def build_model(self):
        model = yield
        model.model.layers[0].register_forward_pre_hook(self.note)
        return model

    def note(self, _layer, inputs):
        self.rows.append(len(inputs[0]))


@pytest.mark.parametrize(
    ("observer", "option", "is_plain"),
    [(False, None, True), (True, None, False), (False, False, False)],
)
def test_a_forward_hook_gets_rows_unless_it_is_an_observers_or_the_user_says(
    tune, caplog, observer, option, is_plain
):
    caplog.set_level(logging.INFO)
    tune(plugins=[watcher := Watcher(observer)], plain_forward=option)
    # The last two passes are the step's and the validation's.
    assert watcher.rows[-2:] == ([4, 4] if is_plain else [1, 1])
    assert (len(watcher.rows) == 2) == is_plain  # A hook that counts sees no trial.
    assert caplog.text.count("model.layers.0 has a forward hook") == is_plain


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_model_that_raises_at_a_shortcut_does_without(tune, strategy):
    def build_model():
        model = yield
        decode = model.model.forward

        def demand_a_mask(attention_mask, **inputs):
            return decode(attention_mask=attention_mask.clone(), **inputs)

        model.model.forward = demand_a_mask
        return model

    options, plugins = (SGD, "train.steps=2"), [plugin(build_model=build_model)]
    plain = weights(tune(*options, "run.dir=plain", plain_forward=True))
    for found in on_ranks(
        2, lambda: whole_weights(tune(*options, f"train.strategy={strategy}", plugins=plugins))
    ):
        torch.testing.assert_close(found, plain)


def test_a_run_that_version_0_1_began_keeps_its_padded_batches(tune, monkeypatch):
    options = "train.steps=3", "plugins.checkpoint={}", "task.lora={dropout: 0.5}"

    def pause(step):
        return [plugin(on_step_end=lambda run: run.step == step and run.pause("the test"))]

    unbroken = tune(*options, "run.dir=unbroken", plain_forward=True)
    with monkeypatch.context() as patch:
        state_of = CausalLM.state_dict
        patch.setattr(
            CausalLM, "state_dict", lambda self: {"checksums": state_of(self)["checksums"]}
        )
        tune(*options, plugins=pause(1), plain_forward=True)
    tune(*options, plugins=pause(2))
    assert torch.equal(weights(tune(*options)), weights(unbroken))
    assert not torch.equal(weights(tune(*options, "run.dir=new")), weights(unbroken))


def test_on_an_accelerator_a_later_step_waits_only_for_its_gradient(tune):
    def on_the_device(waits):
        counts = []
        count = plugin(on_step_end=lambda: counts.append(len(waits)))
        options = "train={steps: 4, micro_batch_size: 2, log_every: 9, device: stand_in}"
        return weights(tune(SGD, options, plugins=[count])), counts

    [(found, counts)] = on_stand_in(on_the_device)
    torch.testing.assert_close(found, weights(tune(SGD, "train.steps=4", "run.dir=cpu")))
    assert counts[2] - counts[1] == 1


def test_throughput_counts_logits_at_the_targets_only(tune):
    run = tune("train={steps: 3, batch_size: 11}", "plugins.throughput={}")
    before, row = rows(run)[-2:]
    tokens = row["count/tokens"] - before["count/tokens"]
    targets = sum(row[name] - before[name] for name in row if name.endswith("/targets"))
    head = run.model.lm_head.weight.numel()
    expected = 6 * ((run.model.num_parameters() - head) * tokens + head * targets)
    found = 1e12 * row["perf/tflops_per_sec"] / row["perf/steps_per_sec"]
    assert found == pytest.approx(expected, rel=1e-4)
