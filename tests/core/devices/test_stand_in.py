"""The stand-in computes what the CPU does, and is as strict as an accelerator."""

import copy
import io
import pickle

import attrs
import pytest
import torch
from torch import nn

from hookloop import hookimpl, kit
from hookloop.testing import check_plugin, stand_in_device
from processes import on_stand_in

DEVICE = "stand_in"


def gradients(model, inputs):
    torch.manual_seed(0)
    output = model(inputs)
    (output[0] if isinstance(output, tuple) else output).square().sum().backward()
    return [parameter.grad.cpu() for parameter in model.parameters()]


def test_it_gives_the_gradients_of_the_cpu():
    def compare(_waits):
        sequences = torch.randn(5, 2, 4)
        for model, inputs in [
            (nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(2)), sequences),
            (nn.Conv1d(2, 3, 2), sequences),
            (nn.LSTM(4, 3, 2), sequences),
            (nn.GRU(4, 3), sequences),
            (nn.GRU(4, 3, bias=False), sequences),
            (nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), sequences),
            (nn.Embedding(4, 3), torch.tensor([1, 2, 1])),
        ]:
            moved = copy.deepcopy(model).to(DEVICE)
            assert {(type(p), p.device.type) for p in moved.parameters()} == {
                (nn.Parameter, DEVICE)
            }
            found, expected = gradients(moved, inputs.to(DEVICE)), gradients(model, inputs)
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

    on_stand_in(compare)


def test_it_notes_what_makes_a_gpu_wait_and_nothing_else():
    def check(waits):
        x, host = torch.arange(4.0, device=DEVICE), torch.ones(4)
        kinds = {
            "a read": [x[0].item, x.tolist, x.cpu, x.nonzero, lambda: x[x > 1], lambda: bool(x[0])],
            "a blocking copy": [
                lambda: host.pin_memory().to(DEVICE),
                lambda: host.to(DEVICE, non_blocking=True),
                lambda: x.new_tensor([1.0]),
                lambda: x.__setitem__(0, 1.0),
                lambda: x[[0, 1]],
            ],
            "a synchronization": [lambda: torch.accelerator.synchronize()],
            None: [
                lambda: host.pin_memory().to(DEVICE, non_blocking=True),
                lambda: x[0].fill_(1.0),
                lambda: x[x.long()] * torch.tensor(2.0),
            ],
        }
        for kind, actions in kinds.items():
            for action in actions:
                waits.clear()
                action()
                assert [w.split(":")[0] for w in waits] == [f"{kind} at {__file__}"] * bool(kind)

    on_stand_in(check)


def test_it_refuses_what_a_gpu_refuses():
    def check(_waits):
        x, host = torch.ones(2, device=DEVICE), torch.ones(2)
        for mixed in (
            lambda: x + host,
            lambda: torch.stack([x[0], host[0]]),
            lambda: host[0].add_(x[0]),
            lambda: host[x.long()],
        ):
            with pytest.raises(RuntimeError, match="same device"):
                mixed()
        with pytest.raises(TypeError, match="to numpy"):
            x.numpy()

        side, main = torch.stand_in.Stream(), torch.stand_in.current_stream()
        with torch.stand_in.stream(side):
            sent = host.to(DEVICE)
        with pytest.raises(RuntimeError, match="before wait_stream"):
            sent.sum()
        main.wait_stream(side)
        with pytest.raises(RuntimeError, match="without record_stream"):
            sent.sum()
        sent.record_stream(main)
        assert sent.sum().item() == 2

        with pytest.raises(RuntimeError, match="in a new process"):
            stand_in_device()

    on_stand_in(check)


def test_it_has_its_own_generator_autocast_and_storages():
    def check(_waits):
        before = torch.get_rng_state()
        x = torch.rand(2, 2, device=DEVICE)
        assert torch.equal(torch.get_rng_state(), before)
        with torch.autocast(DEVICE, torch.bfloat16):
            assert (x @ x).dtype == torch.bfloat16
        torch.save(x, file := io.BytesIO())
        file.seek(0)
        for again in (copy.deepcopy(x), pickle.loads(pickle.dumps(x)), torch.load(file)):
            assert again.data_ptr() != x.data_ptr()
            assert torch.equal(again, x)
        assert kit.widest_float(x.device) == torch.float64
        layer = nn.Linear(1, 1)
        assert layer.weight is layer.to(DEVICE).weight

    on_stand_in(check)


def test_like_mps_it_has_no_float64_pinning_or_streams():
    def check(_waits):
        x = torch.ones(2, device=DEVICE)
        for wide in (x.double, lambda: torch.ones(2, dtype=torch.float64).to(DEVICE)):
            with pytest.raises(TypeError, match="no float64"):
                wide()
        with pytest.raises(RuntimeError):
            torch.ones(2).pin_memory()
        assert not hasattr(torch.stand_in, "stream")
        assert kit.widest_float(x.device) == torch.float32

    on_stand_in(check, "mps")


@attrs.define
class MakesATensorOnTheCpu:
    @hookimpl
    def on_step_end(self, run):
        run.log("distance", torch.dist(next(run.model.parameters()), torch.ones(4)))


@attrs.define
class LogsInFloat64:
    @hookimpl
    def on_step_end(self, run):
        run.log("sum", next(run.model.parameters()).double().sum())


@pytest.mark.parametrize(
    ("plugin", "like", "error"),
    [(MakesATensorOnTheCpu, "cuda", "same device"), (LogsInFloat64, "mps", "no float64")],
)
def test_check_plugin_finds_there_what_the_cpu_lets_pass(plugin, like, error):
    with pytest.raises(AssertionError, match=f"(?s){error}.*passes on the CPU.*like '{like}'"):
        check_plugin(plugin, stand_in=like)
    assert not hasattr(torch, DEVICE)


def test_check_plugin_refuses_an_unknown_stand_in():
    with pytest.raises(ValueError, match="'cuda', 'mps' or None"):
        check_plugin(LogsInFloat64, stand_in=True)
