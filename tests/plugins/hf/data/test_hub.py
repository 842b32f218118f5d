"""Data sets by name: from a stand-in for the hub, and from a folder that is laid out like one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hookloop import ConfigError


def test_a_data_set_on_the_hub(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
    script = Path(__file__).with_name("hub_server.py")
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)

    assert found["default"] == ["NA", "007"]
    assert {request.split("/", 6)[-1] for request in found["fetched"]} == {"en/train.csv"}
    assert (found["config"], found["split"]) == (["un"], ["t"])
    assert found["tag"] == found["commit"] == ["old"]
    assert found["pinned"] == [["old"], []]
    assert found["offline"] == [["NA", "007"], ["old"]]
    assert "org/other cannot be loaded" in found["no name"]
    assert "['en', 'fr']" in found["no config"]
    assert "'v2' doesn't exist" in found["no revision"]
    assert "no split 'tset'. Did you mean 'test'?" in found["no split"]
    assert "cannot be loaded" in found["never fetched"]
    # What load_dataset has left in the cache serves too, but not for another revision.
    assert found["prepared"][0] == ["un"]
    assert "has not been fetched before" in found["prepared"][1]


@pytest.fixture
def folder(write):
    Path("set").mkdir()
    write("set/train-0.jsonl", *({"text": f"2024-01-0{n}"} for n in range(1, 4)))
    write("set/train-1.jsonl", *({"text": f"2024-01-0{n}"} for n in range(4, 9)))
    write("set/validation.jsonl", {"text": "2024-01-09"})
    return Path("set")


@pytest.mark.parametrize(
    ("split", "days"),
    [
        ("train", "12345678"),
        ("train[2:5]", "345"),
        ("train[:25%]", "12"),
        ("train[-1:]+validation", "89"),
    ],
)
def test_a_split_is_sliced_across_its_files(read, folder, split, days):
    assert read(dataset=folder, split=split) == [f"<s>«2024-01-0{day}</s>»" for day in days]


@pytest.mark.parametrize(
    ("split", "message"), [("train[a]", "is no split"), ("train[:0]", "there are no samples")]
)
def test_a_slice_that_gives_nothing(read, folder, split, message):
    with pytest.raises(ConfigError, match=message):
        read(dataset=folder, split=split)


@pytest.mark.parametrize(("val_split", "warnings"), [("train[6:]", 0), ("train[5:]", 1)])
def test_slices_that_overlap_are_spoken_of(corpus, folder, warned, val_split, warnings):
    source = corpus(dataset=folder, split="train[:6]", val_split=val_split)
    source.dataset("train")
    source.dataset("val")
    assert ["is trained on too" in warning for warning in warned()] == [True] * warnings


def test_other_formats_are_prepared_by_datasets(read):
    Path("set").mkdir()
    Path("set/train.txt").write_text("one\ntwo\n")
    assert read(dataset=Path("set")) == ["<s>«one</s>»", "<s>«two</s>»"]
