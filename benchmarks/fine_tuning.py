"""A step of fine-tuning on prompts and completions: hf-causal-lm, a hand-written loop and TRL."""

import os

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import functools
import json
import multiprocessing
import random
import resource
import statistics
import tempfile
from pathlib import Path

import attrs
import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import hookloop
from hookloop import hookimpl
from relay import step_times
from turns import print_table, ratio

VOCABULARY, BATCH_SIZE, RATE, RANK = 49_152, 16, 1e-4, 8
BY_HAND = "by hand"


@attrs.frozen
class Job:
    folder: Path
    """It has the model, the tokenizer and the samples."""
    lora: bool
    timed_steps: int
    warm_up: int = 1
    turn: int = 1

    @property
    def steps(self):
        return self.warm_up + self.timed_steps + 1

    @property
    def samples(self):
        return [json.loads(line) for line in (self.folder / "data.jsonl").read_text().splitlines()]

    def model(self):
        """Contenders make unequal numbers of forward passes. Each calls this one once a step."""
        return nn.Identity()


def write_job(folder, *, width, layers, lora, steps):
    job, draws = Job(Path(folder), lora, steps), random.Random(0)
    words = ["</s>", *(f"w{number}" for number in range(1, VOCABULARY))]
    ids = {word: number for number, word in enumerate(words)}
    raw = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="w1"))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=raw, eos_token="</s>").save_pretrained(
        folder
    )
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=width, intermediate_size=width * 8 // 3,
        num_hidden_layers=layers, num_attention_heads=width // 64, tie_word_embeddings=True,
        bos_token_id=None, eos_token_id=0,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)

    def text():
        length = min(500, 1 + int(draws.lognormvariate(3.9, 0.8)))
        return "".join(f" {word}" for word in draws.choices(words[1:], k=length))

    samples = ({"prompt": text(), "completion": text()} for _ in range(job.steps * BATCH_SIZE))
    (job.folder / "data.jsonl").write_text("\n".join(map(json.dumps, samples)))
    return job


def load(job):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.folder).train()
    if job.lora:
        peft.get_peft_model(
            model, peft.LoraConfig(r=RANK, lora_alpha=16, target_modules="all-linear")
        )
    return model


def by_hand(job, end_step):
    """Each sample goes through the layers alone. The embedding and the head get all at once."""
    model, tokenizer = load(job), transformers.AutoTokenizer.from_pretrained(job.folder)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=0, fused=True)
    pairs = [
        (tokenizer(each["prompt"]).input_ids, [*tokenizer(each["completion"]).input_ids, 0])
        for each in job.samples
    ]
    losses = []
    for first in range(0, len(pairs), BATCH_SIZE):
        batch = pairs[first : first + BATCH_SIZE]
        ids = [torch.tensor(prompt + answer[:-1]) for prompt, answer in batch]
        embedded = model.model.embed_tokens(torch.cat(ids)).split([len(each) for each in ids])
        hidden = [
            model.model(inputs_embeds=each[None], use_cache=False).last_hidden_state[
                0, -len(answer) :
            ]
            for each, (_, answer) in zip(embedded, batch, strict=True)
        ]
        labels = torch.tensor([token for _, answer in batch for token in answer])
        loss = nn.functional.cross_entropy(model.lm_head(torch.cat(hidden)), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        end_step()
    return losses


@attrs.frozen
class Losses:
    end_step: object
    seen: list = attrs.Factory(list)

    @hookimpl
    def on_step_end(self, run):
        self.seen.append(run.loss)
        self.end_step()


def by_hookloop(job, end_step, **options):
    sources = {"pairs": {"files": str(job.folder / "data.jsonl")}}
    task = {"use": "hf-causal-lm", "model": str(job.folder), "sources": sources, **options}
    config = {
        "task": task | ({"lora": {"r": RANK}} if job.lora else {}),
        "train": {"steps": job.steps, "batch_size": BATCH_SIZE, "shuffle": False, "device": "cpu"},
        "optimizer": {"lr": RATE, "weight_decay": 0},
    }
    hookloop.train(config, plugins=[losses := Losses(end_step)])
    return losses.seen


def by_trl(job, end_step):
    options = trl.SFTConfig(
        "trl", padding_free=True, max_length=None, max_steps=job.steps, use_cpu=True, bf16=False,
        per_device_train_batch_size=BATCH_SIZE, train_sampling_strategy="sequential",
        learning_rate=RATE, lr_scheduler_type="constant", max_grad_norm=0, logging_steps=1,
        gradient_checkpointing=False, save_strategy="no", report_to="none",
    )  # fmt: skip
    data = datasets.Dataset.from_list(job.samples)
    trainer = trl.SFTTrainer(load(job), options, train_dataset=data)
    register_optimizer_step_post_hook(end_step)
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


CONTENDERS = {
    BY_HAND: by_hand,
    "hookloop": by_hookloop,
    "hookloop with plain_forward": functools.partial(by_hookloop, plain_forward=True),
    "TRL, padding-free": by_trl,
}


def compare(title, job, rounds):
    reports = multiprocessing.SimpleQueue()

    def contend(name, job, metronome):
        losses = CONTENDERS[name](job, lambda *_: metronome(None))
        reports.put((name, losses, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))

    times = step_times(job, {name: functools.partial(contend, name) for name in CONTENDERS}, rounds)
    losses, peaks = {}, {name: [] for name in times}
    while not reports.empty():
        name, losses[name], peak = reports.get()
        peaks[name].append(peak)
    for name, found in losses.items():
        torch.testing.assert_close(
            found, losses[BY_HAND], rtol=1e-5, atol=0, msg=f"{name}: {losses}"
        )
    rows = [
        (name, f"{statistics.median(t):.2f}", ratio(t, times[BY_HAND]), f"{max(peaks[name]):,.0f}")
        for name, t in times.items()
    ]
    print_table((title, "Seconds a step", "Against by hand", "Peak memory, MiB"), rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    trl.SFTTrainer  # noqa: B018 - It is imported here, so that every process starts out alike.
    for title, shape in {
        "Whole, width 192, 4 layers": {"width": 192, "layers": 4, "lora": False, "steps": 4},
        "LoRA, width 384, 8 layers": {"width": 384, "layers": 8, "lora": True, "steps": 2},
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            compare(title, write_job(folder, **shape), rounds=3)
