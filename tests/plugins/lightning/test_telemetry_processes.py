"""Telemetry under a Trainer with real ranks, signals, receivers and entry points."""

import importlib
import json
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader

import watching
from hookloop_lightning import TelemetryCallback
from processes import finish, in_a_process, on_ranks, outcomes_on_ranks, start_python
from watched_lightning import (
    NAMESPACES,
    Line,
    Module,
    fail,
    failing,
    loader,
    pl,
    quiet_surroundings,
    saving_every,
    trainer,
)

RUN = "runs/run"
written = watching.Written()


@pytest.fixture(autouse=True)
def _quiet(monkeypatch):
    with quiet_surroundings(monkeypatch):
        yield


def at_step(step, number):
    def send(module):
        if module.global_step == step:
            os.kill(os.getpid(), number)

    return send


def positions(name, **which):
    spans = written.spans(name, **which)
    return [(span["attributes"]["step"], span["attributes"]["samples"]) for span in spans]


def test_a_killed_launch_is_closed_and_accounted_for_by_the_next(monkeypatch, capsys):
    clock = watching.Clock(monkeypatch)

    def fit(resume=None, **on):
        module = Module(forward=lambda _: clock.spend(10), **on)
        job = trainer(TelemetryCallback(RUN, flush_seconds=0), saving_every(4), max_epochs=2)
        job.fit(module, loader(), ckpt_path=resume)

    assert in_a_process(lambda: fit(batch_end=at_step(6, signal.SIGKILL))).code == -signal.SIGKILL
    clock.spend(120)
    fit("saved/step=4.ckpt")
    assert written.outcomes() == {"training": "killed", "application": "killed"}
    assert positions("training", launch=2) == [(8, 32)]
    lines = watching.report(capsys)
    assert "Goodput 50.0% of 2.67 min, to step 8 in 2 launches." in lines[0]
    assert {"Redone after a crash 20.0 s 12.5%", "Between launches 1.00 min 37.5%"} < set(lines)


def test_a_write_that_a_kill_cuts_short_has_its_span():
    class Deadly(pl.plugins.io.TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            os.kill(os.getpid(), signal.SIGKILL)

    def fit():
        background = pl.plugins.io.AsyncCheckpointIO(Deadly())
        trainer(TelemetryCallback(RUN), saving_every(4), plugins=background).fit(Module(), loader())

    assert in_a_process(fit).code == -signal.SIGKILL
    trainer(TelemetryCallback(RUN)).fit(Module(), loader())
    assert written.outcomes()["checkpoint_write"] == "killed"


@pytest.mark.parametrize(
    ("number", "outcome"), [(signal.SIGTERM, "paused"), (signal.SIGINT, "interrupted")]
)
def test_a_signal_closes_every_span(number, outcome):
    def fit():
        with pytest.raises(SystemExit):
            trainer(TelemetryCallback(RUN)).fit(Module(batch_end=at_step(2, number)), loader())

    assert in_a_process(fit).code == 0
    assert written.outcomes() == {"training": outcome, "application": outcome}
    assert written.summary()["last_step"] == 2


def on_a_rank(*callbacks, **options):
    """A Trainer in a process that has the environment of one of torchrun's two ranks."""
    environment = TorchElasticEnvironment()
    options |= {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
    return trainer(*callbacks, plugins=environment, **options)


def test_ranks_share_a_launch_add_up_their_samples_and_name_the_slowest(monkeypatch, capsys):
    clock = watching.Clock(monkeypatch)

    def fit():
        rank = int(os.environ["RANK"])
        batches = DataLoader(list(loader(4 + 8 * rank, 1 + 2 * rank)), batch_size=None)
        for epochs, resume in ((1, None), (2, "saved/step=4.ckpt")):
            telemetry = TelemetryCallback(RUN)
            module = Module(forward=lambda _: clock.spend(1 + 4 * rank))
            job = on_a_rank(telemetry, saving_every(4), max_epochs=epochs)
            job.fit(module, batches, ckpt_path=resume)
        torch.distributed.barrier()
        with telemetry.span("export"):
            pass

    on_ranks(2, fit)
    for rank in range(2):
        assert written.outcomes(rank=rank) == written.outcomes(rank=rank, launch=2) == {}
        assert positions("step", rank=rank, launch=2) == [(5, 20), (6, 24), (7, 28), (8, 32)]
    assert [path.name for path in written.folder(3).glob("*.jsonl")] == ["rank-0.jsonl"]
    events = json.loads((written.folder(2) / "trace.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events} == {1, 2}
    assert watching.report(capsys)[1].startswith("Slowest: rank 1 ")


def test_a_failure_on_one_rank_closes_the_spans_of_both():
    def fit():
        module = Module(forward=fail if os.environ["RANK"] == "1" else id)
        on_a_rank(TelemetryCallback(RUN)).fit(module, loader())

    assert all(outcome.code for outcome in outcomes_on_ranks(2, fit))
    assert written.outcomes(rank=1)["forward"] == "error"
    assert written.outcomes(rank=0)["application"] == "error"


def test_ranks_that_the_trainer_forks_get_the_spans_marked_before():
    def main():
        telemetry, module = TelemetryCallback(RUN), Module()
        with telemetry.span("download"):
            pass
        job = trainer(telemetry, devices=2, strategy="ddp_fork")
        job.fit(module, loader())
        job.test(module, loader(), verbose=False)
        with telemetry.span("export"):
            pass

    assert in_a_process(main).code == 0
    assert positions("training", rank=1) == [(2, 16)]
    for launch, expected in enumerate(({"download", "training"}, {"test"}, {"export"}), 1):
        names = {span["name"] for span in written.spans(launch=launch)}
        assert names & {"download", "training", "test", "export"} == expected
        assert written.outcomes(launch=launch) == {}


def test_the_spans_reach_an_otlp_receiver(monkeypatch):
    with watching.receiving(monkeypatch) as receiver:
        with failing():
            job = trainer(TelemetryCallback(RUN), saving_every(2))
            job.fit(Module(validation=fail), loader(), loader())
        stored = written.spans()
        sent = receiver.receive(len(stored))
    assert [span.name for span in sent] == [span["name"] for span in stored]
    assert watching.plain(sent[-1].attributes)["hookloop.samples"] == 16
    assert sent[-1].status.message == "ValueError: no good"


@pytest.mark.parametrize("name", NAMESPACES)
def test_the_variable_records_a_trainer_that_a_library_builds(name, monkeypatch):
    namespace, callbacks = importlib.import_module(name), []

    def fit():  # Lightning adds to this list each time
        job = trainer(namespace=namespace)
        job = namespace.Trainer(callbacks=callbacks or job.callbacks, barebones=True, max_epochs=1)
        callbacks[:] = job.callbacks
        job.fit(type("Module", (Line, namespace.LightningModule), {})(), loader())

    fit()
    assert (callbacks, list(Path().iterdir())) == ([], [])
    monkeypatch.setenv("HOOKLOOP_TELEMETRY_DIR", RUN)
    for launch in (1, 2):
        fit()
        assert positions("training", launch=launch) == [(4, 16)]
    assert len(callbacks) == 3
    assert not written.folder(3).exists()


def test_the_variable_gives_way_to_the_callback_and_never_stops_a_trainer(monkeypatch, caplog):
    monkeypatch.setenv("HOOKLOOP_TELEMETRY_DIR", "other")
    trainer(TelemetryCallback(RUN), saving_every(4)).fit(Module(), loader())
    assert not Path("other").exists()
    assert torch.load("saved/step=4.ckpt")["hookloop_telemetry"] == {"step": 4, "samples": 16}

    def fit_a_probe(_):
        probe = trainer()
        thread = threading.Thread(target=probe.fit, args=(Module(), loader()))
        thread.start()
        thread.join()
        assert probe.global_step == 4

    monkeypatch.setenv("HOOKLOOP_TELEMETRY_DIR", RUN)
    trainer(max_steps=1).fit(Module(batch_end=fit_a_probe), loader())
    assert "another Trainer is recording" in caplog.text
    assert written.outcomes(launch=2) == {}
    assert not written.folder(3).exists()


def test_the_variable_leaves_alone_a_trainer_that_hookloop_drives(monkeypatch):
    monkeypatch.setenv("HOOKLOOP_TELEMETRY_DIR", RUN)
    ours = type("Ours", (), {"__module__": "hookloop_lightning._strategy"})
    strategy = type("Strategy", (ours, pl.strategies.SingleDeviceStrategy), {})()
    trainer(strategy=strategy).fit(Module(), loader())
    assert not Path(RUN).exists()


def test_without_the_variable_the_entry_point_imports_nothing():
    program = """
import sys
from importlib.metadata import entry_points
groups = [entry_points(group=f"{name}.callbacks_factory") for name in sys.argv[1:]]
points = [group["hookloop-telemetry"] for group in groups]
before = set(sys.modules)
print([point.load()() for point in points], *sorted(sys.modules.keys() - before))
"""
    output = finish(start_python("-c", program, *NAMESPACES)).stdout
    assert output == "[[], []] hookloop_lightning hookloop_lightning._telemetry\n"


def import_without(*packages):
    """Imports the callback anew, as if these packages were not installed. Call it in a child."""
    for name in list(sys.modules):
        if name.partition(".")[0] in ("hookloop_lightning", *packages):
            del sys.modules[name]

    class Missing:
        def find_spec(self, name, *_):
            if name in packages:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    sys.meta_path.insert(0, Missing())
    return importlib.import_module("hookloop_lightning").TelemetryCallback


@pytest.mark.parametrize(("name", "absent"), [NAMESPACES, ("pytorch_lightning", "lightning")])
def test_either_namespace_is_enough(name, absent):
    namespace = importlib.import_module(name)

    def fit():
        module = type("Module", (Line, namespace.LightningModule), {})()
        trainer(import_without(absent)(RUN), namespace=namespace).fit(module, loader())

    assert in_a_process(fit).code == 0
    assert positions("training") == [(4, 16)]


def test_the_error_names_the_package_that_is_missing():
    def ask():
        with pytest.raises(ModuleNotFoundError, match="need the package hookloop-telemetry"):
            import_without("hookloop_telemetry")

    assert in_a_process(ask).code == 0
