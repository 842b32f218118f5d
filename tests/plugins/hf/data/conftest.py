"""Reads sources with a real tokenizer, and with no model or launch."""

import copy
import logging

import datasets
import pytest

from hookloop_hf import Source
from hookloop_hf._data.corpus import Corpus
from hookloop_hf._notices import Notices
from hookloop_hf._tokens.encoder import NO_LABEL, SampleEncoder

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return tmp_path / "cache/hookloop"


@pytest.fixture
def corpus(tokenizer):
    """A corpus of one source, `s`, whose options are the keywords."""

    def corpus(template=TEMPLATE, **options):
        chatting = copy.copy(tokenizer)
        chatting.chat_template = template
        encoder = SampleEncoder(chatting, 1 << 20, len(tokenizer))
        return Corpus({"s": Source(**options)}, encoder, 0, Notices())

    return corpus


@pytest.fixture
def read(corpus, tokenizer):
    """The samples of a source as the model gets them, with «» around what it learns."""

    def marked(sample):
        text, start = "", 0
        learnt = [label != NO_LABEL for label in sample.labels]
        for at in range(1, len(learnt) + 1):
            if at == len(learnt) or learnt[at] != learnt[start]:
                part = tokenizer.decode(sample.ids[start:at])
                text, start = text + (f"«{part}»" if learnt[start] else part), at
        return text

    def read(files=(), of="train", **options):
        return [marked(s) for s in corpus(files=files, **options).dataset(of).sources["s"]]

    return read


@pytest.fixture
def warned(caplog):
    return lambda: [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
