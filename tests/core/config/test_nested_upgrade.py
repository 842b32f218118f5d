"""A resume after an upgrade has added an option to a section inside a task's options."""

from pathlib import Path

import pytest

import hookloop
from hookloop import ConfigError

TASK = """
import attrs
from hookloop.testing import TinyTask

@attrs.frozen
class Part:
    old: int = 0
    {added}

@attrs.define
class Job(TinyTask):
    parts: dict[str, Part] = attrs.field(factory=dict)
"""


def train(added, steps, part):
    Path("job.py").write_text(TASK.format(added=added))
    task = {"use": "job.py:Job", "parts": {"a": part}}
    return hookloop.train({"task": task, "train": {"steps": steps}, "plugins": {"checkpoint": {}}})


def test_the_new_option_is_changed_maths_only_if_it_is_set():
    train("", 1, {"old": 1})
    with pytest.raises(ConfigError, match=r"task\.parts\.a\.new: \(none\) -> 6   \(maths\)"):
        train("new: int = 5", 2, {"old": 1, "new": 6})
    with pytest.raises(ConfigError, match=r"task\.parts\.a\.old: 1 -> 0   \(maths\)"):
        train("new: int = 5", 2, {})
    assert train("new: int = 5", 2, {"old": 1}).step == 2
