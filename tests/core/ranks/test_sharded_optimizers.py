"""An optimizer that torch cannot run on shards is refused before the first step."""

import attrs
import pytest
import torch
from torch import nn

from hookloop import ConfigError, hookimpl
from processes import on_ranks
from support import Regression, plugin, train, whole_weights


@attrs.define
class Matrices(Regression):
    @hookimpl
    def build_model(self):
        return nn.Sequential(nn.Linear(4, 6, bias=False), nn.Linear(6, 1, bias=False))


def outcome(name, strategy):
    steps = []
    sections = {"run": {"dir": f"{name}-{strategy}"}, "optimizer": {"use": name}}
    counter = plugin(on_step_start=lambda run: steps.append(run.step))
    try:
        run = train(Matrices(), counter, sections=sections, steps=2, strategy=strategy)
    except ConfigError as error:
        return steps, str(error)
    return steps, whole_weights(run).tolist()


@pytest.mark.parametrize("name", ["rprop", "adafactor", "muon"])
def test_it_is_refused_or_trains_as_it_does_unsharded(name):
    for steps, result in on_ranks(2, lambda: outcome(name, "fsdp")):
        if isinstance(result, str):
            assert not steps
            assert "cannot update sharded parameters. Use train.strategy: ddp" in result
        else:
            expected = torch.tensor(outcome(name, "ddp")[1])
            torch.testing.assert_close(torch.tensor(result), expected, atol=1e-3, rtol=0)
