"""Classifies the `prompt` of each JSON line. Its `completion` is the name of its class."""

import json
from pathlib import Path
from typing import Any

import attrs
import transformers
from sklearn.metrics import f1_score
from torch import Tensor, nn

from hookloop import Run, hookimpl


@attrs.define(kw_only=True)
class Classifier:
    model: str | Path
    files: dict[str, Path]
    """A JSON Lines file for each split. That of `predict` needs no classes."""

    tokenizer: Any = attrs.field(init=False)  # The plugin saves it with the result.
    classes: list[str] = attrs.field(init=False)

    @hookimpl
    def on_run_start(self) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        self.classes = sorted({line["completion"].strip() for line in self._lines("train")})

    @hookimpl
    def build_dataset(self, split: str) -> list[dict[str, Any]] | None:
        if split not in self.files:
            return None
        samples = []
        for line in self._lines(split):
            samples.append(dict(self.tokenizer(line["prompt"], truncation=True)))
            if split != "predict":
                samples[-1]["labels"] = self.classes.index(line["completion"].strip())
        return samples

    @hookimpl
    def build_collate(self) -> Any:
        return transformers.DataCollatorWithPadding(self.tokenizer)

    @hookimpl
    def build_model(self) -> nn.Module:
        return transformers.AutoModelForSequenceClassification.from_pretrained(
            self.model,
            id2label=dict(enumerate(self.classes)),
            label2id={name: index for index, name in enumerate(self.classes)},
        )

    @hookimpl
    def compute_loss(self, run: Run, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        output = model(**batch)
        run.collect("guessed", output.logits.argmax(1))
        run.collect("labels", batch["labels"])
        return output.loss

    @hookimpl
    def derive_metrics(self, run: Run) -> dict[str, float] | None:
        if run.split == "train":
            return None
        # F1 is no mean over batches, so it is taken of the whole split.
        f1 = f1_score(run.collected["labels"], run.collected["guessed"], average="macro")
        return {f"{run.split}/f1": f1}

    @hookimpl
    def predict_batch(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Any]:
        probability, best = model(**batch).logits.softmax(1).max(1)
        return {"class": [self.classes[i] for i in best.tolist()], "probability": probability}

    def _lines(self, split: str) -> list[dict[str, str]]:
        with self.files[split].open(encoding="utf-8-sig") as file:
            return [json.loads(line) for line in file if line.strip()]
