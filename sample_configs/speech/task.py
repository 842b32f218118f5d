"""A task with two sources, two loss terms, two token counters and a loader of its own."""

from typing import Any

import attrs
import tones
import torch
from attrs.validators import deep_mapping, ge, gt, in_
from torch import Tensor, nn
from torch.nn import functional

from hookloop import Mean, Run, hookimpl

HOP = 80  # audio samples in a frame, which is one audio token


class Model(nn.Module):
    """Names the letter in each frame of audio, and the letter that follows each one of a text."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hear = nn.Sequential(nn.Conv1d(HOP // 2 + 1, width, 5, padding=2), nn.GELU())
        self.read = nn.Sequential(
            nn.Embedding(len(tones.LETTERS), width), nn.GRU(width, width, batch_first=True)
        )
        self.spell = nn.Linear(width, len(tones.LETTERS))

    def forward(self, audio: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        spectra = torch.fft.rfft(audio.unflatten(1, (-1, HOP))).abs().log1p()
        return self.spell(self.hear(spectra.mT).mT), self.spell(self.read(text)[0])


@attrs.define(kw_only=True)
class SpeechAndText:
    utterances: dict[str, int] = attrs.field(validator=deep_mapping(in_([*tones.SOURCES]), ge(1)))
    """The training utterances of each source, `studio` and `phone`. Each validates on 40 more."""
    batch_seconds: float = attrs.field(default=4.0, validator=gt(0))
    """The most audio in a batch, padding included."""
    text_weight: float = 0.3
    """The loss is that of the speech, plus this much of the text's."""
    width: int = 32

    @hookimpl
    def build_dataset(self, split: str) -> Any:
        sources = sorted(self.utterances.items())
        if split == "train":
            return [each for name, size in sources for each in tones.corpus(split, name, size)]
        if split == "val":
            return {name: tones.corpus(split, name, 40) for name, _ in sources}
        return None

    @hookimpl
    def build_loader(self, run: Run, dataset: list[tones.Utterance]) -> tones.Buckets:
        seed = run.config.run.seed
        return tones.Buckets(dataset, self.batch_seconds, seed, run.rank, run.world_size)

    @hookimpl
    def build_model(self) -> Model:
        return Model(self.width)

    @hookimpl
    def compute_loss(self, run: Run, model: nn.Module, batch: dict[str, Any]) -> dict[str, Mean]:
        text, lengths, frames = batch["text"], batch["text_len"], batch["audio_len"] // HOP
        heard, guessed = model(batch["audio"], functional.pad(text, (1, -1)))
        letters = lengths.sum()
        run.count("audio_tokens", frames.sum())
        run.count("text_tokens", letters)
        run.count("tokens", frames.sum() + letters)  # for tokens a second

        # Both terms are means over the letters, so that their sum has one true weight.
        scores = heard.log_softmax(-1).transpose(0, 1)
        speech = functional.ctc_loss(scores, text, frames, lengths, reduction="none")
        language = functional.cross_entropy(guessed.mT, text, ignore_index=0, reduction="none")
        by_utterance = speech + self.text_weight * language.sum(1)
        losses = {
            "loss": Mean(by_utterance.sum() / letters, letters),
            "speech_loss": Mean(speech.sum() / letters, letters),
            "text_loss": Mean(language.sum() / letters, letters),
        }
        if run.split == "train":  # In validation, each source is a set of its own.
            for source in sorted(set(batch["source"])):
                rows = [row for row, name in enumerate(batch["source"]) if name == source]
                weight = lengths[rows].sum()
                losses[f"loss/{source}"] = Mean(by_utterance[rows].sum() / weight, weight)
        return losses

    @hookimpl(optionalhook=True)  # the debug plugin's, for its report
    def decode_sample(self, batch: dict[str, Any], index: int) -> str:
        return "".join(tones.LETTERS[letter] for letter in batch["text"][index] if letter)
