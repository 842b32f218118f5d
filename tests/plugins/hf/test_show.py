import json
import os
import sys
from pathlib import Path

import pytest
import transformers

from hookloop._cli.main import main


@pytest.fixture
def show(base, write, capsys, monkeypatch):
    def refuse(*_args, **_options):
        pytest.fail("the weights are being loaded")

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", refuse)

    def show(samples, *arguments, code=0):
        source = {"files": write("s.jsonl", *samples), "val_files": write("v.jsonl", samples[0])}
        task = {"use": "hf-causal-lm", "model": str(base), "sources": {"s": source}}
        Path("job.yaml").write_text(json.dumps({"task": task, "train": {"steps": 1}}))
        before = sorted(os.listdir())
        assert main(["show-hf", "job.yaml", *arguments]) == code
        assert sorted(os.listdir()) == before
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    return show


def test_a_sample_with_its_targets_and_what_is_cut(show):
    sample = {"prompt": "the red\nfox", "completion": " ran far off"}
    assert show([sample], "task.max_length=7", "train.steps=5").splitlines()[:5] == [
        "s (train), sample 1: 9 tokens, cut to 7, of which 2 targets",
        "  input  | <s>the red\\n",
        "  input  | fox",
        "  target |  ran far",
        "  cut    |  off</s>",
    ]


def test_a_stop_token_that_is_a_target_but_no_input(show):
    talk = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "fox"}]
    printed = show([{"messages": talk}], "task.lora={}")
    assert "  target | fox<|end|>\n  target | </s>\n  input  | \\n\n" in printed


def test_the_lengths_are_those_before_the_cut(show):
    samples = [{"prompt": "the" + " fox" * n, "completion": " ran"} for n in (0, 1, 2, 16)]
    printed = show(samples, "--samples", "0", "--split", "train", "task.max_length=5")
    assert printed.splitlines() == [
        "s (train): the lengths of 4 samples",
        "  tokens  min 4, median 5, 90% 20, 99% 20, max 20",
        "  targets min 0, median 1, 90% 2, 99% 2, max 2",
        "         up to 4       1 " + "#" * 20,
        "         up to 8       2 " + "#" * 40,
        "        up to 16       0",
        "        up to 32       1 " + "#" * 20,
        "  2 (50.0%) are cut at 5 tokens (task.max_length), and 1 with no target left",
        "",
    ]
    assert "s (train): the lengths of 2 of 4 samples" in show(samples, "--measure", "2")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_samples_text_cannot_steer_the_terminal_or_forge_a_mark(show, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    monkeypatch.delenv("NO_COLOR", raising=False)
    printed = show([{"prompt": "\x1b[2J\r\n  target | a", "completion": " fox"}])
    assert "  input  | <s>\\x1b[2J\\r\\n\n  input  |   target | a\n" in printed
    assert ("\x1b[32m  target |  fox</s>\x1b[0m" in printed) == ("\x1b" in printed) == is_terminal


def test_packed_text_is_shown_in_its_rows(show):
    samples = [{"text": "the red"}, {"text": "one old dog ran"}]
    printed = show(samples, "--split", "train", "task.sources.s.pack=true", "task.max_length=6")
    assert printed.splitlines()[:12] == [
        "s (train), packed row 1: 6 tokens, of which 4 targets",
        "  input  | <s>",
        "  target | the red</s>",
        "  input  | <s>",
        "  target | one",
        "",
        "s (train), packed row 2: 5 tokens, of which 4 targets",
        "  input  | one",
        "  target |  old dog ran</s>",
        "",
        "s (train): the lengths of 2 packed rows",
        "  tokens  min 5, median 5, 90% 6, 99% 6, max 6",
    ]


def test_a_subclass_is_shown_with_its_own_options(base, write, capsys, caplog):
    Path("mine.py").write_text(
        "import attrs, hookloop, hookloop_hf\n"
        "@attrs.define(kw_only=True, eq=False)\n"
        "class Short(hookloop_hf.CausalLM):\n"
        "    words: int\n"
        "    def __attrs_post_init__(self): self.max_length = self.words + 1\n"
        "class Changing(Short):\n"
        "    @hookloop.hookimpl\n"
        "    def build_collate(self): return list\n"
    )
    sources = {"s": {"files": write("s.jsonl", {"text": "the red fox"})}}
    for name in "Short", "Changing":
        task = {"use": f"mine.py:{name}", "model": str(base), "sources": sources, "words": 9}
        Path("job.yaml").write_text(json.dumps({"task": task, "train": {"steps": 1}}))
        assert main(["show-hf", "job.yaml", "task.words=2"]) == 0
        printed = capsys.readouterr()
        assert "  target | the red\n  cut    |  fox</s>" in printed.out
        assert ("has its own build_collate" in caplog.text) == (name == "Changing")


def test_what_cannot_be_shown(show):
    assert "no source has a test split" in show([{"text": "a"}], "--split", "test", code=2)
    assert "Did you mean 'max_length'" in show([{"text": "a"}], "task.max_lenght=3", code=2)
    Path("other.yaml").write_text("{task: {use: 'hookloop.testing:TinyTask'}, train: {steps: 1}}")
    assert main(["show-hf", "other.yaml"]) == 2
