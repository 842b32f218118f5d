"""Held-out shares and the test split, and whole runs on them."""

import json
import re
from pathlib import Path

import pyarrow as pa
import pytest
import torch
import yaml
from pyarrow import parquet

import hookloop
from hookloop import ConfigError
from support import ROOT, plugin, rows

TEXTS = [{"text": f"sample {n}"} for n in range(300)]
SHARES = {"val_share": 0.1, "test_share": 0.2}


@pytest.fixture
def split(read):
    def split(file, **shares):
        names = ["train", *(name.removesuffix("_share") for name in shares)]
        return [read(file, name, **shares) for name in names]

    return split


def test_the_shares_part_the_samples_and_other_rows_move_none(read, split, write, warned):
    train, val, test = split(write("all", *TEXTS), **SHARES)
    assert sorted(train + val + test) == sorted(read("all"))
    assert len(val) == pytest.approx(30, abs=16)  # three standard deviations
    assert len(test) == pytest.approx(60, abs=21)
    assert read("all", "val", val_share=0.1) == val

    # Fewer rows, backwards, each twice under different ids, in another container.
    copies = [row | {"id": n} for n, row in enumerate(TEXTS[99::-1] * 2)]
    parquet.write_table(pa.Table.from_pylist(copies), "some")
    some = set(read("some"))
    assert [*map(set, split("some", **SHARES))] == [some & {*part} for part in (train, val, test)]
    assert warned() == []


def test_a_small_source_still_holds_one_out(split, write):
    parts = split(write("few", *TEXTS[:4]), val_share=1e-6, test_share=1e-6)
    assert [*map(len, parts)] == [2, 1, 1]
    with pytest.raises(ConfigError, match="too few distinct samples"):
        split(write("same", *TEXTS[:1] * 9), val_share=0.5)


def test_each_split_has_its_own_tally(corpus, write, warned):
    source = corpus(files=write("data", *(row | {"label": 1} for row in TEXTS[:50])), **SHARES)
    sizes = {name: len(source.dataset(name)) for name in ("train", "val", "test")}
    assert [warning.partition(" samples")[0] for warning in warned()] == [
        f"s ({name}): in {size} of {size}" for name, size in sizes.items()
    ]


def test_the_test_split_is_scored_when_training_ends(tune):
    run = tune("task.sources.pairs.test_files=pv", "task.sources.texts.test_files=tv")
    found = {key: value for row in rows(run) for key, value in row.items()}
    for name in ("loss", "perplexity", "pairs/loss", "texts/tokens"):
        assert found[f"test/{name}"] == found[f"val/{name}"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{files: tv, val_files: tv, val_share: 0.1}", "'val_files' and 'val_share' are both"),
        ("{files: tv, val_share: 5}", "For 5%, write 0.05"),
        ("{files: tv, val_share: 0.5, test_share: 0.5}", "leave nothing to train on"),
        ("{val_share: 0.5}", "nothing to train on"),
        ("{files: tv, val_split: test}", "'val_split' belongs to a 'dataset'"),
        ("{files: tv, dataset: a/b}", "Make two sources"),
        ("{dataset: ./tv}", "is no folder"),
        ("{files: tv, columns: {query: prompt}}", "comes second: {prompt: query}"),
        ("{files: tv, columns: {promt: query}}", "Did you mean 'prompt'"),
        ("{files: tv, convert: missing.py:f}", "there is no file"),
    ],
)
def test_a_mistake_in_a_source(tune, source, message):
    with pytest.raises(ConfigError, match=message):
        tune(f"task.sources.more={source}")


@pytest.fixture
def job(base):
    """A config in a folder of its own, with Parquet, a function and a held-out share."""
    Path("job").mkdir()
    parquet.write_table(pa.table({"n": range(30)}), "job/data.parquet")
    Path("job/prepare.py").write_text(
        "def spell(row, word):\n    return {'text': f'{word} {row[\"n\"]}'}"
    )
    convert = {"use": "prepare.py:spell", "word": "fox"}
    source = {"files": "data.parquet", "convert": convert, "val_share": 0.2}
    config = {
        "task": {"use": "hf-causal-lm", "model": str(base), "sources": {"s": source}},
        "train": {"steps": 4, "batch_size": 8, "device": "cpu"},
        "plugins": {"checkpoint": {}},
    }
    Path("job/job.yaml").write_text(json.dumps(config))

    def job(*overrides, pause_at=None):
        def pause(run):
            if run.step == pause_at:
                run.pause("to resume")

        plugins = [plugin(on_step_end=pause)]
        return hookloop.train("job/job.yaml", overrides=overrides, plugins=plugins)

    return job


def test_a_resume_with_workers_and_an_emptied_cache_is_exact(job, cache, warned):
    whole = job("run.dir=whole")
    assert job(pause_at=2).step == 2
    for file in cache.iterdir():
        file.unlink()
    resumed = job("train.workers=1")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert resumed.metrics["val/loss"] == whole.metrics["val/loss"]
    assert not [warning for warning in warned() if "changed" in warning]


@pytest.mark.parametrize("changed", ["data", "function"])
def test_a_resume_notices_changed_samples(job, caplog, changed):
    job("task.sources.s.val_share=0", pause_at=1)
    if changed == "data":
        parquet.write_table(pa.table({"n": range(1, 31)}), "job/data.parquet")
    else:
        file = Path("job/prepare.py")
        file.write_text(file.read_text().replace("{word} ", "{word}: "))
    job("task.sources.s.val_share=0", pause_at=2)
    assert "s: the training samples have changed since the checkpoint" in caplog.text


def test_the_function_in_the_docs_is_named_as_they_show(base):
    page = (ROOT / "docs/hf-data.md").read_text()
    code, sources = re.search(r"```python\n(.*?)```\s*```yaml\n(.*?)```", page, re.S).groups()
    Path("prepare.py").write_text(code)
    Path("posts.csv").write_text("title,body,reply,score\na,,b,3\nc,d,e,4.5\n")
    task = {"use": "hf-causal-lm", "model": str(base), **yaml.safe_load(sources)}
    run = hookloop.train({"task": task, "train": {"epochs": 1, "device": "cpu"}})
    assert (run.counters["all/samples"], run.counters["best/samples"]) == (2, 1)
