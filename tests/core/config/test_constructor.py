"""An option that names a class and its arguments."""

from pathlib import Path

import pytest

import hookloop
from hookloop import ConfigError
from hookloop.kit import read_config

TASK = """
import attrs
from torch import nn
from hookloop import Constructor, hookimpl
from hookloop.testing import TinyTask

class Net(nn.Sequential):
    def __init__(self, hidden: int, act: nn.Module | None = None, rate: float = 0.0, extra=()):
        super().__init__(nn.Linear(4, hidden), act or nn.ReLU(), *extra, nn.Linear(hidden, 1))
        self.rate = rate

@attrs.define
class Job(TinyTask):
    net: Constructor | None = None

    @hookimpl
    def build_model(self):
        return self.net.build()
"""


def train(net, *overrides):
    Path("job").mkdir(exist_ok=True)
    Path("job/task.py").write_text(TASK)
    Path("job/job.yaml").write_text(f"train: {{steps: 1}}\ntask:\n  use: task.py:Job\n  net: {net}")
    return hookloop.train("job/job.yaml", overrides=overrides)


def test_it_is_built_with_typed_and_nested_arguments_and_its_record_reads_back():
    act = "{use: torch.nn:LeakyReLU, negative_slope: 2e-1}"
    net = f"{{use: task.py:Net, hidden: 3, act: {act}, extra: [{{use: 'torch.nn:Tanh'}}]}}"
    run = train(net, "task.net.rate=1e-3")
    assert (run.model.rate, run.model[1].negative_slope) == (1e-3, 0.2)
    assert [type(layer).__name__ for layer in run.model] == [
        "Linear",
        "LeakyReLU",
        "Tanh",
        "Linear",
    ]
    assert read_config(run.dir)["task"]["net"]["use"] == f"{Path.cwd()}/job/task.py:Net"
    assert hookloop.train(run.dir).config.to_dict() == run.config.to_dict()


@pytest.mark.parametrize(
    ("net", "message"),
    [
        ("{use: task.py:Net, hiden: 3}", r"job.yaml:4: task.net: unknown option 'hiden'.*'hidden'"),
        ("task.py:Net", "the option 'hidden' is required"),
        ("{use: task.py:Net, hidden: many}", r"task\.net\.hidden: .*whole number"),
        ("{use: task.py:Net, hidden: 3, act: {use: torch.nn:ReLU, slope: 1}}", "task.net.act: unk"),
        ("{use: task.py:Net, hidden: 3, akt: {use: torch.nn:ReLU}}", "Did you mean 'act'"),
        ("{hidden: 3}", "name a class"),
        ("Net", "file.py:Net"),
        ("math:pi", "is a float"),
    ],
)
def test_a_mistake_is_refused_with_its_place(net, message):
    with pytest.raises(ConfigError, match=message):
        train(net)
