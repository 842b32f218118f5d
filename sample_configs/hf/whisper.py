"""Fine-tunes Whisper on recordings of up to 30 seconds, and scores it by its word error rate."""

from pathlib import Path
from typing import Any

import attrs
import jiwer
import numpy as np
import transformers
from scipy.io import wavfile
from scipy.signal import resample_poly
from torch import nn
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from hookloop import Mean, Run, hookimpl

RATE = 16_000


def read_audio(file: Path) -> np.ndarray:
    rate, sound = wavfile.read(file)
    if sound.dtype != np.int16 or len(sound) > 30 * rate:
        raise ValueError(f"{file} must have 16-bit samples, and last 30 seconds at most.")
    return resample_poly(sound.reshape(len(sound), -1).mean(1) / 2**15, RATE, rate)


@attrs.define(kw_only=True)
class Whisper:
    model: str | Path
    recordings: Path
    """A folder with `train` and `val` in it. Each `NAME.wav` there has its words in `NAME.txt`."""
    language: str = "english"

    processor: Any = attrs.field(init=False)  # The plugin saves it with the result.

    @hookimpl
    def on_run_start(self) -> None:
        self.processor = transformers.AutoProcessor.from_pretrained(
            self.model, language=self.language, task="transcribe"
        )

    @hookimpl
    def build_dataset(self, split: str) -> list[Path] | None:
        files = sorted((self.recordings / split).glob("*.wav"))
        if split == "train" and not files:
            raise FileNotFoundError(f"{self.recordings / split} has no .wav files.")
        return files or None

    @hookimpl
    def build_collate(self) -> Any:
        return self._collate

    def _collate(self, files: list[Path]) -> dict[str, Any]:
        texts = [file.with_suffix(".txt").read_text("utf-8-sig").strip() for file in files]
        heard = self.processor(
            list(map(read_audio, files)), sampling_rate=RATE, return_tensors="pt"
        )
        # Whisper was trained on texts that start with a space.
        said = self.processor.tokenizer([f" {t}" for t in texts], padding=True, return_tensors="pt")
        labels = said.input_ids.masked_fill(said.attention_mask == 0, -100)
        # The model puts the start token before the labels itself.
        return {"features": heard.input_features, "labels": labels[:, 1:], "texts": texts}

    @hookimpl
    def build_model(self) -> nn.Module:
        return transformers.WhisperForConditionalGeneration.from_pretrained(self.model)

    @hookimpl
    def compute_loss(self, run: Run, model: nn.Module, batch: dict[str, Any]) -> Mean:
        if run.split != "train":
            ids = model.generate(batch["features"], language=self.language, task="transcribe")
            run.collect("heard", self.processor.batch_decode(ids, skip_special_tokens=True))
            run.collect("said", batch["texts"])
        loss = model(input_features=batch["features"], labels=batch["labels"]).loss
        return Mean(loss, (batch["labels"] != -100).sum())

    @hookimpl
    def derive_metrics(self, run: Run) -> dict[str, float] | None:
        if run.split == "train":
            return None
        plain = BasicTextNormalizer()  # Case and punctuation do not count.
        said, heard = (list(map(plain, run.collected[name])) for name in ("said", "heard"))
        return {f"{run.split}/wer": jiwer.wer(said, heard)}
