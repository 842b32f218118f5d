"""Under FSDP too, state comes back in its types and dtypes."""

from collections import defaultdict, namedtuple

import torch

from augmenting import pause_after
from hookloop import hookimpl
from hookloop.kit import is_sharded
from processes import on_ranks
from support import plugin, train, whole_weights

Sum = namedtuple("Sum", "weights whole")


class Summing:
    def __init__(self):
        self.sums = defaultdict(list)

    @hookimpl
    def on_step_end(self, run):
        weight = next(run.model.parameters()).detach().clone()
        self.sums[run.step].append(Sum(weight, torch.ones(2, 3).T))

    def state_dict(self):
        return self.sums

    def load_state_dict(self, state):
        self.sums = state


class MasterCopy(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p] = self.state[p] or {"copies": [p.double()]}
            p.copy_(state["copies"][0].sub_(p.grad.double() / 30))


def test_a_plugin_and_an_optimizer_resume_with_their_own_forms():
    def launch(folder, *plugins):
        own = plugin(build_optimizer=lambda model: MasterCopy(model.parameters(), {"lr": 1.0}))
        sections = {"run": {"dir": folder}, "plugins": {"checkpoint": {}}}
        return train(None, own, Summing(), *plugins, sections=sections, steps=4, strategy="fsdp")

    def on_a_rank():
        torch.distributed.init_process_group("gloo")
        straight, _, resumed = launch("straight"), launch("run", pause_after(2)), launch("run")
        (first,) = resumed.find_plugin(Summing).sums[1]
        (expected,) = straight.find_plugin(Summing).sums[1]
        assert is_sharded(first.weights)
        assert torch.equal(first.weights.to_local(), expected.weights.to_local())
        assert first.whole.stride() == (1, 3)
        assert torch.equal(whole_weights(resumed), whole_weights(straight))
        return [str(state["copies"][0].dtype) for state in resumed.optimizers[0].state.values()]

    assert {dtype for rank in on_ranks(2, on_a_rank) for dtype in rank} == {"torch.float64"}
