"""A `datasets.Dataset` that is passed from Python."""

import datasets
import pytest
import torch

import hookloop
from hookloop import ConfigError
from hookloop_hf import Source
from support import plugin


@pytest.fixture
def rows():
    return datasets.Dataset.from_list([{"text": f"fox {n}", "label": n} for n in range(9)])


@pytest.mark.parametrize(
    "view",
    [
        lambda rows: rows.remove_columns("label").shuffle(seed=0).select([5, 1, 1]),
        lambda rows: rows.with_format("numpy", columns=["text"]),
        lambda rows: rows.with_transform(lambda batch: {"text": [t * 2 for t in batch["text"]]}),
    ],
)
def test_the_samples_are_the_rows_that_python_sees(read, rows, warned, view):
    dataset = view(rows)
    assert read(dataset=dataset) == [f"<s>«{row['text']}</s>»" for row in dataset]
    assert not warned()


def test_splits_and_slices(read, rows, warned):
    splits = datasets.DatasetDict(train=rows, extra=rows.select([8]))
    options = {"dataset": splits, "split": "train[:2]", "columns": {"label": None}}
    assert read(**options) == ["<s>«fox 0</s>»", "<s>«fox 1</s>»"]
    assert read(**options, val_split="extra", of="val") == ["<s>«fox 8</s>»"]
    with pytest.raises(ConfigError, match=r"s: the data set has no split 'extre'\. Did you mean"):
        read(**options, val_split="extre", of="val")
    assert not warned()


def test_what_is_wrong_is_named(read, rows):
    with pytest.raises(ConfigError, match=r"s\.dataset\[train\], row 2: a sample needs"):
        read(dataset=datasets.Dataset.from_dict({"text": ["a", None]}))
    with pytest.raises(ConfigError, match="not this IterableDataset"):
        hookloop.train({"task": _task("x", {"dataset": rows.to_iterable_dataset()})})
    with pytest.raises(ConfigError, match="with 'config' and 'split' beside it"):
        hookloop.train({"task": _task("x", {"dataset": {"path": "a/b", "split": "train"}})})
    with pytest.raises(ConfigError, match="there are no samples"):
        read(dataset=rows.select([]))


def _task(model, source):
    return {"use": "hf-causal-lm", "model": str(model), "sources": {"s": source}}


@pytest.mark.parametrize(
    "source", [lambda rows: Source(dataset=rows), lambda rows: {"dataset": {"train": rows}}]
)
def test_it_trains_and_resumes_exactly(base, rows, source):
    config = {
        "task": _task(base, source(rows.remove_columns("label"))),
        "train": {"steps": 2, "batch_size": 4, "device": "cpu"},
        "plugins": {"checkpoint": {}},
    }
    whole = hookloop.train(config, overrides=["run.dir=whole"])
    assert (
        hookloop.train(config, plugins=[plugin(on_step_end=lambda run: run.pause("x"))]).step == 1
    )
    resumed = hookloop.train(config)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
