"""Direct preference optimization on JSON lines of `prompt`, `chosen` and `rejected`."""

import json
from pathlib import Path
from typing import Any

import attrs
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from hookloop import hookimpl

Reply = tuple[list[int], list[int]]  # the prompt's tokens, and the reply's


def collate(pairs: list[tuple[Reply, Reply]]) -> dict[str, Tensor]:
    """Both tensors have the shape (pairs, 2, tokens), with the chosen reply first."""
    rows = [reply for pair in pairs for reply in pair]
    ids = [torch.tensor(prompt + reply) for prompt, reply in rows]
    scored = [torch.tensor([False] * len(prompt) + [True] * len(reply)) for prompt, reply in rows]
    return {
        name: pad_sequence(each, batch_first=True).unflatten(0, (-1, 2))
        for name, each in (("ids", ids), ("scored", scored))
    }


def log_probabilities(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Of each whole reply. Padding is on the right, where a causal model needs no mask."""
    ids, scored = batch["ids"].flatten(0, 1), batch["scored"].flatten(0, 1)
    logits = model(input_ids=ids, use_cache=False).logits[:, :-1].float()
    losses = functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
    return -(losses.view(len(ids), -1) * scored[:, 1:]).sum(1).view(-1, 2)


@attrs.define(kw_only=True)
class Dpo:
    model: str | Path
    files: dict[str, Path]
    """A JSON Lines file for each split."""
    beta: float = 0.1
    """The larger it is, the nearer the model stays to the reference."""

    @hookimpl
    def build_dataset(self, split: str) -> list[tuple[Reply, Reply]] | None:
        if split not in self.files:
            return None
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)

        def encode(prompt: str, reply: str) -> Reply:
            start = tokenizer.encode(prompt)
            return start, [*tokenizer.encode(prompt + reply)[len(start) :], tokenizer.eos_token_id]

        with self.files[split].open(encoding="utf-8-sig") as file:
            lines = [json.loads(line) for line in file if line.strip()]
        return [
            (encode(x["prompt"], x["chosen"]), encode(x["prompt"], x["rejected"])) for x in lines
        ]

    @hookimpl
    def build_collate(self) -> Any:
        return collate

    @hookimpl
    def build_model(self) -> nn.Module:
        model = transformers.AutoModelForCausalLM.from_pretrained(self.model)
        for module in model.modules():  # The two passes must differ by the adapters alone.
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        return model

    @hookimpl
    def compute_loss(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        with torch.no_grad(), model.disable_adapter():
            reference = log_probabilities(model, batch)
        chosen, rejected = (self.beta * (log_probabilities(model, batch) - reference)).unbind(1)
        return {
            "loss": -functional.logsigmoid(chosen - rejected).mean(),
            "margin": (chosen - rejected).mean(),
            "accuracy": (chosen > rejected).float().mean(),
        }
