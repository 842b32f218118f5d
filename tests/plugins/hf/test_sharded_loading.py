"""Under FSDP the weights are read straight into their shards."""

import platform
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from hookloop import hookimpl
from hookloop_hf import Lora
from hookloop_hf._notices import Notices
from hookloop_hf._sharding import can_load_in_shards
from processes import on_ranks
from support import plugin, weights

FSDP = "train={strategy: fsdp, shard: [LlamaDecoderLayer]}"
SGD = "optimizer={use: sgd, lr: 0.5}"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"lora": {"modules_to_save": ["layers.1.mlp"]}, "add_tokens": ["<new>"]}),
        ("llama", {"lora": {"use_dora": True}}),  # It reads the base, which is then loaded whole.
        ("mixtral", {}),  # transformers fuses its experts' matrices as it reads them.
    ],
)
def test_two_ranks_begin_what_one_rank_carries_on(tune, make_model, kind, options):
    options |= {"model": str(make_model(kind, num_key_value_heads=1))}
    job = SGD, "train.steps=2", "plugins.checkpoint={}"
    pause = plugin(on_step_end=lambda run: run.pause("the test"))
    sharding = f"train={{strategy: fsdp, shard: [{kind.title()}DecoderLayer]}}"
    on_ranks(2, lambda: tune(*job, sharding, plugins=[pause], **options).step)
    expected = weights(tune(*job, "run.dir=alone", **options))
    torch.testing.assert_close(weights(tune(*job, **options)), expected)


@pytest.mark.parametrize(
    ("options", "is_whole"),
    [({"kasa_config": {}}, True), ({"init_lora_weights": "pissa"}, True), ({"bias": "all"}, False)],
)
def test_adapters_that_begin_from_the_base_get_it_whole(options, is_whole):
    run = SimpleNamespace(world_size=2, plugins={})
    run.config = SimpleNamespace(train=SimpleNamespace(strategy="fsdp"))
    task = SimpleNamespace(lora=Lora(peft_options=options))
    assert can_load_in_shards(run, task, Notices()) != is_whole


class Reader:
    @hookimpl(wrapper=True, specname="build_model")
    def under_another_name(self):
        model = yield
        self.seen = weights(model)
        return model


def test_a_plugin_that_reads_the_model_as_it_is_built_finds_its_weights(tune, base):
    def on_a_rank():
        tune(FSDP, plugins=[reader := Reader()])
        return reader.seen

    expected = weights(transformers.AutoModelForCausalLM.from_pretrained(base))
    assert all(torch.equal(found, expected) for found in on_ranks(2, on_a_rank))


def kibibytes(name):
    [line] = [x for x in Path("/proc/self/status").read_text().splitlines() if x.startswith(name)]
    return int(line.split()[1])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads /proc")
def test_no_rank_holds_the_whole_model(tune, base, tokenizer, tmp_path):
    config = transformers.AutoConfig.from_pretrained(base)
    config.update({"hidden_size": 128, "intermediate_size": 8192, "num_hidden_layers": 20})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    size = model.num_parameters() * 4 / 1024  # It is trained in fp32.
    for each in model.to_empty(device="cpu").parameters():
        each.detach().fill_(0.01)
    model.save_pretrained(tmp_path / "large")
    tokenizer.save_pretrained(tmp_path / "large")
    del model

    def on_a_rank():
        tune(FSDP, "run.dir=warm", lora={})  # Imports take memory too.
        Path("/proc/self/clear_refs").write_text("5")
        before, peaks = kibibytes("VmRSS"), []

        def on_train_start(run):
            peaks.append(kibibytes("VmHWM") - before)
            run.pause("the test")

        # A forward pass would leave gaps of its own in the heap, so the model is not tried out.
        options = {"model": str(tmp_path / "large"), "lora": {}, "plain_forward": True}
        tune(FSDP, plugins=[plugin(on_train_start=on_train_start)], **options)
        return peaks[0]

    assert max(on_ranks(2, on_a_rank)) < size
