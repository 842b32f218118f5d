"""`hookloop.tracking` with a tracker of a user's own. The plugins' tests cover the rest."""

import fcntl
import json
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import hookloop
from hookloop.kit import read_warnings
from hookloop.tracking._media import encode
from hookloop.tracking._names import Names
from hookloop.tracking._secrets import Secrets
from hookloop.tracking._steps import StepReader
from processes import PATIENCE
from support import rows
from tracked import before_step, killed_after, wait_until

NOTEBOOK = """
import fcntl, itertools, json, pathlib, sys, threading
import attrs
from hookloop.tracking import Tracker

@attrs.define(kw_only=True, slots=False)
class Notebook(Tracker):
    folder_name = "notebook"
    hangs: bool = False

    def connect(self, run):
        assert "torch" not in sys.modules
        if self.hangs:
            fcntl.flock(lock := open("hanging", "w"), fcntl.LOCK_EX)
            print("locked", file=lock, flush=True)
            threading.Event().wait()
        return Page()

connections = itertools.count()

class Page:
    url, steps = "page.json", {}
    def __init__(self): self.is_broken = next(connections) == 0
    def add_steps(self, steps):
        assert not self.is_broken, "the first connection is broken for good"
        self.steps |= {step.step: step.metrics for step in steps}
    def flush(self): pass
    def end(self, outcome, ending, time): self.outcome = outcome
    def close(self): pathlib.Path(self.url).write_text(json.dumps([self.outcome, self.steps]))
"""


def test_a_tracker_in_a_file_gets_every_row_without_torch_though_a_connection_breaks():
    Path("notebook.py").write_text(NOTEBOOK)
    plugins = {"notes": {"use": "notebook.py:Notebook", "timeout": PATIENCE}}
    train = {"steps": 5, "log_every": 2, "device": "cpu"}
    run = hookloop.train(
        {"task": {"use": "support:Regression"}, "train": train, "plugins": plugins}
    )
    (warning,) = read_warnings(run.dir)
    assert "broken for good" in warning["message"]
    expected = {str(row.pop("step")): row for row in rows(run)}
    assert json.loads(Path("page.json").read_text()) == ["finished", expected]


def test_a_sender_that_hangs_does_not_outlive_a_killed_job_for_long():
    Path("notebook.py").write_text(NOTEBOOK)
    lock = Path("hanging")
    wait = before_step(1, lambda _: wait_until(lambda: lock.exists() and lock.read_text()))
    killed_after(1, "notes", wait, use="notebook.py:Notebook", live=True, hangs=True, timeout=0.1)

    def is_free():
        with lock.open() as file, suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True

    wait_until(is_free)


@given(st.lists(st.sampled_from(["row", "more", "media", "step", "read"]), max_size=30))
def test_steps_are_read_in_order_and_whole_whenever_the_reader_looks(actions):
    metrics, events = Path("metrics.jsonl"), Path("events.jsonl")
    for file in (metrics, events, Path("file")):
        file.write_text("")
    reader = StepReader(
        metrics=metrics, events=events, media=Path(), started=0, new_names=lambda: Names(str, {})
    )
    step, written, logged, shown, seen = 0, {}, [], set(), []
    for number, action in enumerate(actions):
        if action == "step":
            step += 1
        elif action == "read":
            seen += reader.read(is_growing=True)
        elif action == "media":
            shown.add((step, str(number)))
            logged.append({"step": step, "time": 1, "name": number, "kind": "text", "file": "file"})
        else:  # The row grows in place, and its event may be yet to come.
            written.setdefault(step, {})[str(number)] = 1.0
            logged += [{"step": step, "time": 1}] if action == "row" else []
        metrics.write_text("".join(f"{json.dumps({'step': s} | r)}\n" for s, r in written.items()))
        events.write_text("".join(f"{json.dumps(event)}\n" for event in logged))
    seen += reader.read(is_growing=False)

    assert [each.step for each in seen] == sorted(each.step for each in seen)
    latest = {each.step: each for each in seen}
    assert {s: each.metrics for s, each in latest.items() if each.metrics} == written
    assert {(s, name) for s, each in latest.items() for name, _ in each.media} == shown


@given(st.lists(st.floats(), max_size=5))
@example([0.1, 0.1])
@example([-1.7e308, 1.7e308])
def test_a_histogram_counts_every_value(values):
    content, _ = encode("values", "histogram", torch.tensor(values, dtype=torch.float64))
    found = json.loads(content)
    assert sum(found["counts"]) + found["nonfinite"] == len(values)
    assert found["edges"] == sorted(found["edges"])


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"password": 1234, "apiKey": "k"}, {"password": "***", "apiKey": "***"}),
        ({"headers": {"Authorization": "Bearer x"}}, {"headers": {"Authorization": "***"}}),
        (
            {"hf_token": "hf_abcdefghijk", "a": "(hf_abcdefghijk)"},
            {"hf_token": "***", "a": "(***)"},
        ),
        ({"auth": "from-a-variable"}, {"auth": "***"}),
        ({"db": "postgresql://me:p@ss@db/x"}, {"db": "postgresql://***@db/x"}),
        ({"git": "https://key@host/x"}, {"git": "https://***@host/x"}),
        ({"url": "s3://b?X-Signature=0123456789ab&v=1"}, {"url": "s3://b?X-Signature=***&v=1"}),
        (
            {"argv": ["--api-key", "k", "a.secret=s"]},
            {"argv": ["--api-key", "***", "a.secret=***"]},
        ),
        ({"eos_token": "<|end_of_text|>", "pool_token": "cls", "tokens": 10**12}, None),
        ({"token": True, "password": None, "sort_key": "length", "stop": ["token", "a"]}, None),
        ({"remote": "abfs://box@account/x", "mail": "me@host", "argv": ["pad_token=eos"]}, None),
    ],
)
def test_secrets_are_hidden_and_their_lookalikes_are_not(given, sent, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "from-a-variable")
    assert Secrets(given).hidden(given) == (sent or given)
