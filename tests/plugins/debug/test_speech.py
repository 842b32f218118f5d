"""Batches laid out as speech toolkits do, with utterances of 1, 0.5 and 0.75 s at 16 kHz."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import hookloop
from hookloop import Mean
from hookloop_debug import Debug, Fields
from support import train

LENGTHS, FRAMES, LETTERS = torch.tensor([[16000, 8000, 12000], [100, 50, 75], [5, 3, 4]])
WAVE, SPECTRA, TEXT = torch.ones(3, 16000), torch.ones(3, 100, 80), torch.ones(3, 5).long()
VALID = torch.arange(16000) < LENGTHS[:, None]
NAMES = ["a", "b", "c"]
Padded = namedtuple("Padded", "data lengths")

WITH_AUDIO = {
    "nemo": (WAVE, LENGTHS, TEXT, LETTERS),
    "espnet": (NAMES, {"speech": WAVE, "speech_lengths": LENGTHS, "text_lengths": LETTERS}),
    "speechbrain": SimpleNamespace(
        duration=LENGTHS / 16000, sig=Padded(WAVE, LENGTHS / 16000), text=Padded(TEXT, LETTERS / 5)
    ),
    "lhotse": {"inputs": WAVE, "supervisions": {"text": NAMES, "num_samples": LENGTHS}},
    "fairseq": {
        "net_input": {"source": WAVE, "padding_mask": ~VALID},
        "target": TEXT,
        "target_lengths": LETTERS,
    },
    "wenet": {"feats": SPECTRA, "feats_lengths": FRAMES, "pcm": WAVE, "pcm_length": LENGTHS},
    "wav2vec2": {"input_values": WAVE, "attention_mask": VALID.int(), "labels": TEXT},
    "encodec": {"input_values": WAVE[:, None], "padding_mask": VALID.int()},
    "fixed size": {"wavs": torch.ones(3, 32000).short(), "wav_lens": LENGTHS},
    "lengths alone": {"paths": NAMES, "audio_len": LENGTHS},
    "audio tokens": {"audio": WAVE, "audio_len": LENGTHS, "audio_token_len": FRAMES},
    "loss masks": {
        "sample": WAVE[:, None],
        "sample_lengths": LENGTHS,
        "input_ids_lengths": LETTERS,
        "loss_masks": {"audio": torch.ones(3, 4), "text": TEXT},
    },
}
WITH_FRAMES = {
    "espnet": {"speech": SPECTRA, "speech_lengths": FRAMES},
    "fairseq": {"src_tokens": SPECTRA, "src_lengths": FRAMES},
    "whisper": {"input_features": torch.ones(3, 80, 3000), "attention_mask": torch.ones(3, 3000)},
    "codec": {"audio_codes": torch.ones(3, 4, 2000).long(), "audio_codes_len": FRAMES * 20},
}


@pytest.fixture
def describe(report):
    def describe(batch, **options):
        task = hookloop.Task(
            model=nn.Linear(1, 1),
            train=range(3),
            collate=lambda _: batch,
            loss=lambda model, _: Mean(model.weight.sum(), 3),
        )
        train(task, Debug(**{"sample_rate": 16000} | options), steps=1, batch_size=3)
        [record] = report("data")
        timed = [
            {key: value for key, value in field.items() if key.endswith("seconds")}
            for field in record["fields"].values()
        ]
        return list(filter(None, timed)), record

    return describe


@pytest.mark.parametrize("toolkit", WITH_AUDIO)
def test_the_defaults_find_the_seconds(describe, caplog, toolkit):
    timed, record = describe(WITH_AUDIO[toolkit])
    assert timed == [{"seconds": 2.25, "min_seconds": 0.5, "mean_seconds": 0.75, "max_seconds": 1}]
    assert [[*sample["seconds"].values()] for sample in record["samples"]] == [[1], [0.5]]
    assert "2.25 s in all: min 0.5 s, mean 0.75 s, max 1 s" in caplog.text
    assert "8000 = 0.5 s" in caplog.text


@pytest.mark.parametrize("toolkit", WITH_FRAMES)
def test_frames_are_not_taken_for_audio_samples(describe, caplog, toolkit):
    assert describe(WITH_FRAMES[toolkit])[0] == []
    assert "set sample_rate to the frames in a second" in caplog.text


@pytest.mark.parametrize("fields", [Fields(), Fields(audio=("src_*",))])
def test_frames_give_seconds_at_their_own_rate(describe, fields):
    [timed], _ = describe(WITH_FRAMES["fairseq"], sample_rate=100, fields=fields)
    assert timed["seconds"] == 2.25


def test_the_lengths_of_a_text_are_not_those_of_the_audio(describe):
    timed, _ = describe({"audio": WAVE, "text": TEXT, "text_len": LETTERS})
    assert timed == [{"padded_seconds": 3}]


def test_very_short_audio_is_known_by_its_name(describe):
    [timed], _ = describe({"audio": WAVE[:, :100], "audio_len": FRAMES})
    assert timed["seconds"] == 225 / 16000


def test_nested_masks_ids_and_sources_are_known(describe):
    _, record = describe(WITH_AUDIO["loss masks"] | {"fids": NAMES, "source_names": [*"xyx"]})
    assert record["fields"]["loss_masks.audio"]["density"] == 1
    assert record["fields"]["source_names"]["counts"] == {"x": 2, "y": 1}
    assert record["samples"][1]["id"] == "b"
    assert record["samples"][1]["lengths"] == {"sample_lengths": 8000, "input_ids_lengths": 3}
