import dataclasses
import math
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import hookloop
from hookloop import Mean, hookimpl
from hookloop_debug import Debug, Fields
from support import train

Text = namedtuple("Text", "labels attention_mask")


@dataclasses.dataclass
class Audio:
    wave: torch.Tensor
    length: torch.Tensor


def speech():
    return {
        "id": ["a", "b", "c", "d"],
        "audio": Audio(torch.ones(4, 16000), torch.tensor([16000, 8000, 4000, 12000])),
        "text": Text(
            labels=torch.tensor([[1, 2], [3, -100], [-100, -100], [0, 4]]),
            attention_mask=torch.tensor([[1, 1], [1, 1], [1, 0], [1, 0]]),
        ),
        "text_len": np.array([2, 2, 1, 1]),
        "source": ["books", "calls", "books", "books"],
        "extras": [{"pitch": torch.tensor([1.0, math.nan, 3.0, math.inf])}],
    }


def train_on(make_batch, *plugins, steps=5, loss=lambda model, batch: Mean(model.weight.sum(), 4)):
    task = hookloop.Task(
        model=nn.Linear(1, 1), train=range(40), collate=lambda _: make_batch(), loss=loss
    )
    return train(task, *plugins, steps=steps, shuffle=False)


class Decoder:
    def __init__(self, decode):
        self.decode = decode

    @hookimpl(optionalhook=True)
    def decode_sample(self, batch, index):
        return self.decode(batch, index)


def test_statistics_equal_hand_worked_values(report):
    train_on(speech, Debug(sample_rate=16000))
    assert [(each["step"], each["size"]) for each in report("data")] == [(1, 4), (2, 4), (3, 4)]
    fields = report("data")[0]["fields"]
    assert fields["audio.length"] == {
        "dtype": "int64",
        "shape": [4],
        "is_length": True,
        "min": 4000,
        "mean": 10000,
        "max": 16000,
        "seconds": 2.5,
        "min_seconds": 0.25,
        "mean_seconds": 0.625,
        "max_seconds": 1,
    }
    assert (fields["audio.wave"]["dtype"], fields["audio.wave"]["shape"]) == ("float32", [4, 16000])
    assert fields["text.labels"]["density"] == 5 / 8
    assert fields["text.attention_mask"]["density"] == 6 / 8
    assert fields["text_len"]["mean"] == 1.5
    assert "seconds" not in fields["text_len"]
    assert fields["source"]["counts"] == {"books": 3, "calls": 1}
    assert fields["extras.0.pitch"]["nonfinite"] == 2
    assert fields["extras.0.pitch"]["mean"] == "NaN"


def test_a_tuples_fields_are_named_by_their_places(report):
    def batch():
        return torch.ones(4, 8), torch.tensor([8, 4, 2, 2]), torch.tensor([0, 0, 0, 5])

    fields = Fields(lengths=("1",), labels=("2",))
    train_on(batch, Debug(fields=fields, sample_rate=8, ignore_index=0))
    found = report("data")[0]["fields"]
    assert (found["1"]["seconds"], found["2"]["density"]) == (2, 0.25)


def test_samples_have_their_ids_and_text_and_stay_text(report, caplog):
    train_on(speech, Debug(), Decoder(lambda batch, index: f"{batch['source'][index]}\x1b[2J\n"))
    samples = report("data")[1]["samples"]
    lengths = [sample.pop("lengths") for sample in samples]
    assert lengths[1] == {"audio.length": 8000, "text.attention_mask": 2, "text_len": 2}
    assert samples == [
        {"row": 0, "index": 4, "id": "a", "text": "books\x1b[2J\n"},
        {"row": 1, "index": 5, "id": "b", "text": "calls\x1b[2J\n"},
    ]
    assert "\n  sample 1 (id b, audio.length 8000, " in caplog.messages[0]
    assert "text_len 2): calls\\x1b[2J\\n" in caplog.messages[0]


def test_a_batch_is_described_as_the_task_got_it(report):
    def loss(model, batch):
        batch.pop("text_len")
        batch["audio"].length.zero_()
        return model.weight.sum()

    train_on(speech, Debug(), loss=loss)
    for each in report("data"):
        assert (each["fields"]["audio.length"]["max"], each["fields"]["text_len"]["max"]) == (
            16000,
            2,
        )


def test_a_decoder_that_fails_costs_the_report_only(caplog):
    assert train_on(speech, Debug(batches=1), Decoder(lambda batch, _: batch["txt"])).finished
    assert "the batch of step 1 cannot be described: KeyError: 'txt'" in caplog.messages


def test_a_sample_rate_that_applies_to_nothing_is_pointed_out(caplog):
    train_on(lambda: torch.ones(4), Debug(sample_rate=16000))
    assert "no field is known to be audio" in caplog.text


@pytest.mark.parametrize(("verbose", "lines"), [(False, 2), (True, 6)])
def test_by_default_it_prints_two_lines(caplog, verbose, lines):
    train(None, Debug(verbose=verbose), steps=15)
    assert len(caplog.text.splitlines()) == lines
