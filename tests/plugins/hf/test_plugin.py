"""The plugin `hf`, on tasks of one's own."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers import AutoModelForSequenceClassification as Classifier

import hookloop
import hookloop_checkpoint
from hookloop import ConfigError
from hookloop._cli.main import main
from hookloop_hf import HuggingFace, Lora
from processes import on_ranks
from support import plugin, weights

IDS = torch.randint(4, 99, (12, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": ids, "labels": ids[0] % 3} for ids in IDS]
TEXTS = [{"input_ids": ids, "labels": ids} for ids in IDS]
LORA = {"lora": {"r": 2, "dropout": 0.1}}


@pytest.fixture(scope="module")
def bert(tokenizer, tmp_path_factory):
    """It has no head."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokenizer), intermediate_size=8, **sizes)
    folder = tmp_path_factory.mktemp("bert")
    AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def classifier(bert):
    labels = dict(enumerate(["red", "green", "blue"]))
    return lambda **options: Classifier.from_pretrained(bert, id2label=labels, **options)


def config(options, steps=2):
    return {
        "train": {"steps": steps, "batch_size": 4, "device": "cpu"},
        "optimizer": {"use": "sgd", "lr": 0.5},
        "plugins": {"checkpoint": {"every": 1, "background": False}, "hf": options or {}},
    }


def task(model, data=DATA, **more):
    def loss(model, batch):
        return model(**batch).loss

    def output(model, batch):
        return model(input_ids=batch["input_ids"]).logits

    splits = dict.fromkeys(["train", "val", "predict"], data)
    return hookloop.Task(model=model, loss=loss, output=output, **splits | more)


def train(model, options=None, *overrides, plugins=(), **more):
    job = task(model, **more)
    return hookloop.train(config(options), task=job, overrides=overrides, plugins=plugins)


@torch.no_grad()
def logits(model, kind=Classifier, ids=IDS):
    if isinstance(model, str):
        model = kind.from_pretrained(model)
    return model.eval()(input_ids=ids).logits


@pytest.mark.parametrize("options", [None, LORA], ids=["whole", "lora"])
def test_a_classifier_is_trained_written_and_exported(classifier, tokenizer, options):
    heads, modes = {}, set()

    def look(run):
        heads[run.step] = run.model.classifier.weight.clone()
        modes.update(module.training for module in run.model.modules())

    first = plugin(derive_metrics=lambda run: {f"{run.split}/age": run.step})
    scored = ["eval.every=1", "plugins.checkpoint.best={metric: val/age, mode: min}"]
    run = train(classifier, options, *scored, plugins=[plugin(on_step_start=look), first])
    assert modes == {True}
    assert not torch.equal(heads[0], heads[1])
    exports = {"last": [], "merged": ["--merge"] * bool(options), "first": ["--checkpoint", "best"]}
    for folder, flags in exports.items():
        assert main(["export-hf", "runs/run", folder, *flags]) == 0
    for folder in ("runs/run/hf", "last", "merged"):
        torch.testing.assert_close(logits(folder), logits(run.model))
        assert transformers.AutoConfig.from_pretrained(folder).id2label[2] == "blue"
        assert AutoTokenizer.from_pretrained(folder)("the fox") == tokenizer("the fox")
        adapted = bool(options) and folder != "merged"
        assert Path(folder, "adapter_config.json").exists() == adapted
    assert torch.equal(Classifier.from_pretrained("first").classifier.weight, heads[1])


def test_checkpoints_have_only_the_adapters_and_the_head(classifier):
    run = train(classifier, {"lora": {"r": 2, "target_modules": ["query"]}})
    saved = hookloop_checkpoint.load("runs/run")["model"]
    sizes = sorted(weight.numel() for name, weight in saved.items() if name != "base_checksum")
    assert sizes == [3, 16, 16, 24]
    assert not load_file("runs/run/hf-base/frozen.safetensors")
    by_peft = peft.PeftModel.from_pretrained(classifier(), "runs/run/hf")
    assert torch.equal(logits(by_peft), logits(run.model))


def test_a_model_that_is_passed_in_resumes_evaluates_and_predicts(classifier):
    def seeded(seed):
        torch.manual_seed(seed)
        return classifier()

    straight = train(seeded(0), LORA, "run.dir=straight")
    train(seeded(0), LORA, "train.steps=1")
    model = seeded(1)  # Its head is another one, which the checkpoint replaces.
    run = train(model, LORA)
    assert torch.equal(logits(run.model), logits(straight.model))

    state = hookloop_checkpoint.load("runs/run")
    for each in (model, classifier):  # The first has its adapters already.
        scores = hookloop.evaluate(config(LORA), state, task=task(each))
        assert scores["val/loss"] == run.metrics["val/loss"]
    predicted = torch.stack(list(hookloop.predict(config(LORA), state, task=task(classifier))))
    torch.testing.assert_close(predicted, logits(run.model))
    with pytest.raises(ConfigError, match="has given this model other adapters"):
        train(model, {"lora": {"r": 3}}, "run.dir=other")


def test_adapters_alone_are_written_where_they_are_enough(base):
    hf = HuggingFace(lora=Lora(r=2), export_dtype="bf16")
    job = config(None) | {"plugins": {"checkpoint": {}}}
    model = AutoModelForCausalLM.from_pretrained(base, use_cache=False)
    run = hookloop.train(job, task=task(model, TEXTS), plugins=[hf])
    assert not Path("runs/run/hf/model.safetensors").exists()
    saved = load_file("runs/run/hf/adapter_model.safetensors")
    assert {weight.dtype for weight in saved.values()} == {torch.bfloat16}
    assert main(["export-hf", "runs/run", "out", "--dtype", "trained"]) == 0
    assert torch.equal(logits("out", AutoModelForCausalLM), logits(run.model))


@pytest.mark.parametrize("kind", ["made anew", "altered, with pissa"])
def test_a_base_that_was_never_published_is_kept(classifier, bert, kind):
    model = Classifier.from_config(classifier().config) if kind == "made anew" else classifier()
    model.bert.embeddings.word_embeddings.weight.data *= 30
    init = {"init_lora_weights": "pissa"} if "pissa" in kind else {}
    head = model.classifier.weight.clone()
    run = train(model, {"lora": {"r": 2, "target_modules": ["value"], "peft_options": init}})
    assert not torch.equal(run.model.classifier.weight, head)
    assert main(["export-hf", "runs/run", "out", "--merge"]) == 0
    for folder in ("runs/run/hf", "out"):
        torch.testing.assert_close(logits(folder), logits(run.model))


def test_an_export_needs_the_base_that_was_trained_on(bert, capsys):
    shutil.copytree(bert, "own")
    train(lambda: Classifier.from_pretrained("own", num_labels=3), LORA)
    AutoModel.from_config(transformers.AutoConfig.from_pretrained("own")).save_pretrained("other")
    Path("other/model.safetensors").replace("own/model.safetensors")
    assert main(["export-hf", "runs/run", "out"]) == 2
    assert "trained on other base weights" in capsys.readouterr().err
    Path("runs/run/hf-base/blueprint.json").write_text("{")
    assert main(["export-hf", "runs/run", "out"]) == 2
    assert "hf-base cannot be read" in capsys.readouterr().err


def test_frozen_weights_that_checkpoints_leave_out_are_exported(classifier, capsys):
    model = classifier()
    hookloop.freeze(model.bert.embeddings)
    run = train(model)
    assert "bert.embeddings.LayerNorm.bias" not in hookloop_checkpoint.load("runs/run")["model"]
    assert main(["export-hf", "runs/run", "out"]) == 0
    assert torch.equal(logits("out"), logits(run.model))

    thaw = plugin(on_step_start=lambda run: run.model.requires_grad_() and None)
    for steps in (3, 4):  # The last launch starts with nothing frozen.
        train(model, None, f"train.steps={steps}", "plugins.checkpoint.keep=4", plugins=[thaw])
    assert main(["export-hf", "runs/run", "early", "--checkpoint", "2"]) == 2
    assert "which was frozen then" in capsys.readouterr().err


def test_a_frozen_backbone_stays_in_eval_mode_and_is_not_warned_of(bert, caplog):
    model = Student(bert).bfloat16()
    del model.teacher
    model.encoder.requires_grad_(False)
    train(model)
    assert not model.encoder.training
    assert "round small updates away" not in caplog.text


@pytest.mark.parametrize("by", ["the plugin", "the task"])
def test_added_tokens_are_trained_under_lora(bert, classifier, by):
    tokenizer, model = AutoTokenizer.from_pretrained(bert), classifier()
    new, options = len(tokenizer), LORA | {"add_tokens": ["<Fox>"]}
    if by == "the task":
        options = LORA
        model.resize_token_embeddings(new + tokenizer.add_tokens(["<Fox>"]))
    ids = IDS.index_fill(1, torch.tensor([0]), new)
    data = [each | {"input_ids": row} for each, row in zip(DATA, ids, strict=True)]
    collate = transformers.DataCollatorWithPadding(tokenizer, padding=False)
    run = train(model, options, data=data, collate=collate)
    assert main(["export-hf", "runs/run", "out", "--merge"]) == 0
    for folder in ("runs/run/hf", "out"):
        assert AutoTokenizer.from_pretrained(folder).encode("<Fox>")[-1] == new
        torch.testing.assert_close(logits(folder, ids=ids), logits(run.model, ids=ids))
    kept = load_file("runs/run/hf-base/frozen.safetensors")
    assert kept.keys() == {"bert.embeddings.word_embeddings.weight"}
    rows = Classifier.from_pretrained("out").get_input_embeddings().weight
    assert torch.equal(rows[:new], classifier().get_input_embeddings().weight)
    assert not torch.allclose(rows[new], rows[:new].mean(0), atol=1e-4)


@pytest.mark.parametrize(("change", "rows"), [("cut", 200), ("drawn anew", 400)])
def test_tied_embeddings_of_another_length(base, caplog, change, rows):
    """Only those that were drawn are trained, and they stay tied."""
    sizes = {"vocab_size": rows, "ignore_mismatched_sizes": True} if change == "drawn anew" else {}
    model = AutoModelForCausalLM.from_pretrained(base, **sizes)
    before = model.resize_token_embeddings(rows).weight.clone()
    run = train(model, LORA, data=TEXTS)
    assert ("the result will lack the task's tokenizer" in caplog.text) == (rows == 400)
    assert main(["export-hf", "runs/run", "out", "--merge"]) == 0
    for folder in ("runs/run/hf", "out"):
        torch.testing.assert_close(logits(folder, AutoModelForCausalLM), logits(run.model))
    merged = load_file("out/model.safetensors")
    assert "lm_head.weight" not in merged
    assert torch.equal(merged["model.embed_tokens.weight"], before) == (change == "cut")


@pytest.mark.filterwarnings("ignore:Model .* `tie_word_embeddings=True`")
def test_adapters_on_embeddings_that_three_layers_share_are_merged_apart():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    kind = transformers.T5ForConditionalGeneration
    model = kind(transformers.T5Config(vocab_size=99, decoder_start_token_id=0, **sizes))
    train(model, {"lora": {"target_modules": r"(en|de)coder\.embed_tokens"}}, data=TEXTS)
    assert main(["export-hf", "runs/run", "out", "--merge"]) == 0
    merged, trained = (
        each.eval()(IDS, labels=IDS) for each in (kind.from_pretrained("out"), model)
    )
    torch.testing.assert_close(merged.logits, trained.logits)


def test_settings_for_generation_that_transformers_refuses_to_save(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.config.max_length, model.generation_config.temperature = 50, 0.6
    train(model, {"export_dtype": "bf16"}, data=TEXTS)
    assert main(["export-hf", "runs/run", "out"]) == 0
    for folder in ("runs/run/hf", "out"):
        written = json.loads(Path(folder, "generation_config.json").read_text())
        assert (written["max_length"], written["temperature"]) == (50, 0.6)
        assert AutoModelForCausalLM.from_pretrained(folder).generation_config.max_length == 50
    assert (model.config.max_length, model.generation_config.temperature) == (50, 0.6)


def test_a_model_that_its_config_does_not_describe_is_warned_of(classifier, caplog):
    model = classifier()
    model.classifier = nn.Sequential(nn.Linear(8, 3))
    train(model, None, "train.steps=1")
    assert "the two differ in classifier.0.weight" in caplog.text


def test_batch_statistics_that_moved_under_lora_reach_the_result():
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    kind, images = transformers.ResNetForImageClassification, torch.rand(4, 3, 16, 16)
    kind(transformers.ResNetConfig(**sizes)).save_pretrained("resnet")
    data = [{"pixel_values": image, "labels": 1} for image in images]
    lora = {"lora": {"r": 2, "target_modules": ["convolution"]}}
    run = train(lambda: kind.from_pretrained("resnet"), lora, data=data)
    expected = run.model.eval()(images).logits
    torch.testing.assert_close(kind.from_pretrained("runs/run/hf")(images).logits, expected)


def test_a_class_that_cannot_load_adapters_gets_them_merged():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [2], "intermediate_size": 8}
    config = transformers.Wav2Vec2Config(num_conv_pos_embedding_groups=2, **sizes)
    transformers.Wav2Vec2Model(config).save_pretrained("wav2vec2")
    kind, sounds = transformers.Wav2Vec2ForCTC, torch.rand(4, 100)
    data = [{"input_values": sound, "labels": torch.tensor([3, 4])} for sound in sounds]
    run = train(lambda: kind.from_pretrained("wav2vec2"), LORA, "optimizer.lr=1e-3", data=data)
    expected = run.model.eval()(sounds).logits
    torch.testing.assert_close(kind.from_pretrained("runs/run/hf")(sounds).logits, expected)
    adapted = peft.PeftModel.from_pretrained(
        kind.from_pretrained("wav2vec2"), "runs/run/hf/adapter"
    )
    torch.testing.assert_close(adapted(sounds).logits, expected)


def test_in_half_precision_a_new_head_is_trained_in_fp32_and_other_weights_are_warned_of(
    classifier, caplog
):
    model = classifier(dtype=torch.bfloat16).requires_grad_(False)  # as peft's users often do
    train(model, LORA, "run.dir=adapted", "optimizer.lr=1e-3", "train.steps=1")
    assert "round small updates away" not in caplog.text
    head = model.classifier.weight
    assert not torch.equal(head, head.bfloat16().float())  # It moved by less than bf16 can.
    train(classifier(dtype=torch.bfloat16), {"lora": {"modules_to_save": ["LayerNorm"]}})
    assert "half precision round small updates away" in caplog.text


class Student(nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.teacher = AutoModel.from_pretrained(bert)
        self.encoder = AutoModel.from_pretrained(bert, add_pooling_layer=False)
        self.head = nn.Linear(8, 3)
        self.head.bias.requires_grad_(False)

    def forward(self, input_ids, labels=None):
        found = self.head(self.encoder(input_ids).last_hidden_state[:, 0])
        loss = None if labels is None else nn.functional.cross_entropy(found, labels)
        return transformers.modeling_outputs.SequenceClassifierOutput(loss=loss, logits=found)


@pytest.mark.parametrize("options", [None, LORA], ids=["whole", "lora"])
def test_a_model_inside_a_module_of_ones_own(bert, options, caplog):
    model = Student(bert)
    with pytest.raises(ConfigError, match=r"holds teacher and encoder\. Name the one"):
        train(model, options)
    with pytest.raises(ConfigError, match="Did you mean 'encoder'"):
        train(model, {"module": "encodr"})
    hookloop.freeze(model.teacher)
    train(model, options)
    assert (model.encoder.training, model.teacher.training) == (True, False)
    assert main(["export-hf", "runs/run", "out"]) == 0
    hookloop.evaluate(config(options), hookloop_checkpoint.load("runs/run"), task=task(model))
    for folder in ("runs/run/hf", "out"):
        again = Student(folder)
        rest = load_file(f"{folder}/wrapper.safetensors")
        assert rest.keys() == {"head.weight", "head.bias"}
        again.load_state_dict(rest, strict=False)
        assert torch.equal(logits(again), logits(model))
    assert "the two differ" not in caplog.text


def test_a_class_of_ones_own_with_a_weight_that_no_layer_owns(bert, monkeypatch):
    Path("scaled_bert.py").write_text(
        "import torch, transformers\n"
        "class Scaled(transformers.BertForSequenceClassification):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.scale = torch.nn.Parameter(torch.ones(()))\n"
        "    def forward(self, **batch):\n"
        "        found = super().forward(**batch)\n"
        "        found.loss = found.loss and found.loss * self.scale\n"
        "        return found\n"
    )
    monkeypatch.syspath_prepend(".")
    model = __import__("scaled_bert").Scaled.from_pretrained(bert, num_labels=3)
    model.scale.data.fill_(1.0)
    model.register_for_auto_class()  # as a model that was loaded with trust_remote_code is
    train(model, LORA)
    type(model)._auto_class = None  # as in another process
    assert main(["export-hf", "runs/run", "out", "--merge"]) == 0
    for folder in ("runs/run/hf", "out"):
        assert load_file(f"{folder}/model.safetensors")["scale"] == model.scale < 1
        assert Path(folder, "scaled_bert.py").is_file()


def test_models_that_the_plugin_cannot_serve(classifier, tune):
    with pytest.raises(ConfigError, match="a Linear, is no PreTrainedModel"):
        train(nn.Linear(1, 1))
    adapted = peft.get_peft_model(classifier(), peft.LoraConfig())
    with pytest.raises(ConfigError, match="has peft's adapters already"):
        train(adapted)
    with pytest.raises(ConfigError, match="hf-causal-lm does all that this plugin does"):
        tune("plugins.hf={}", "run.dir=task")
    with pytest.raises(ConfigError, match="added to the tokenizer that the task uses"):
        train(classifier, {"add_tokens": ["<Fox>"]})
    with pytest.raises(ConfigError, match=r"plugins\.hf\.lora\.target_modules: .* mean 'query'"):
        train(classifier, {"lora": {"target_modules": ["querry"]}})
    with pytest.raises(ConfigError, match=r"plugins\.hf\.processor: .* cannot be loaded"):
        train(classifier, {"processor": str(Path.cwd())})


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_resume_and_end_as_one_does(classifier, strategy):
    def job(*overrides):
        still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return train(lambda: classifier(**still), {"lora": {"r": 2}}, *overrides)

    def on_a_rank():
        spread = f"train={{strategy: {strategy}, shard: BertLayer}}"
        return [job(spread, f"train.steps={steps}").step for steps in (1, 2)]

    alone = job("run.dir=one")
    assert on_ranks(2, on_a_rank) == [[1, 2]] * 2
    assert main(["export-hf", "runs/run", "out", "--merge"]) == 0
    for folder in ("runs/run/hf", "out"):
        torch.testing.assert_close(logits(folder), logits(alone.model))
    assert torch.equal(weights(job("run.dir=one")), weights(alone))
