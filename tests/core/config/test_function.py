"""An option that names a function of one value."""

from pathlib import Path

import attrs
import pytest

import hookloop
from hookloop import ConfigError, Function, hookimpl
from hookloop.kit import read_config
from hookloop.testing import TinyTask

RESULTS = []


@attrs.define
class Job(TinyTask):
    apply: Function | None = None

    @hookimpl
    def on_train_start(self):
        RESULTS.append(self.apply(7))


def train(apply):
    Path("f.py").write_text("def scale(x, by: int = 2):\n    return x * by\ndef bare(): ...")
    return hookloop.train({"task": {"use": Job, "apply": apply}, "train": {"steps": 1}})


@pytest.mark.parametrize(
    ("apply", "result", "recorded"),
    [
        ("f.py:scale", 14, {"use"}),
        ({"use": "f.py:scale", "by": "3"}, 21, {"use", "by"}),
        (lambda x: -x, -7, set()),
    ],
)
def test_it_is_called_with_its_typed_arguments(apply, result, recorded):
    run = train(apply)
    assert RESULTS.pop() == result
    assert set(read_config(run.dir)["task"].get("apply", ())) == recorded


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        ("scale", "file.py:my_function"),
        ({"by": 3}, "file.py:my_function"),
        ({"use": "f.py:scale", "bye": 3}, "Did you mean 'by'"),
        ("f.py:bare", "cannot be called with a value"),
        ("math:pi", "cannot be called with a value"),
    ],
)
def test_a_mistake_is_refused(apply, message):
    with pytest.raises(ConfigError, match=message):
        train(apply)
