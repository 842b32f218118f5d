"""The task from a config and beside other plugins, and what it refuses."""

import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

import hookloop
from hookloop import ConfigError
from hookloop._cli.main import main
from hookloop_lightning import LightningTask
from lit import Classifier, Gan, loader, run_it, samples
from support import ROOT, plugin, rows, weights

JOB = """
task:
  use: lightning
  module: {use: "lit:Classifier", hidden: 5}
  datamodule: {use: data.py:Data, size: 4}
train: {epochs: 9, device: cpu}
eval: {every: epoch, at_start: true}
plugins:
  checkpoint: {best: {metric: val/val_auroc, mode: max}}
  early-stop: {metric: val/positive, mode: max, patience: 2}
  tensorboard:
  telemetry:
  throughput:
  debug:
  ema:
"""
DATA = """
import lightning as L
from lit import loader

class Data(L.LightningDataModule):
    def __init__(self, size: int):
        super().__init__()
        self.size = size

    def train_dataloader(self):
        return loader(22, self.size, shuffle=True)

    def val_dataloader(self):
        return loader(11, self.size, seed=1)

    test_dataloader = predict_dataloader = val_dataloader
"""


@pytest.fixture
def job():
    Path("data.py").write_text(DATA)
    Path("job.yaml").write_text(JOB)
    return "job.yaml"


def test_plugins_and_commands_work_on_what_the_module_logs(job, caplog):
    assert main(["train", job, "--smoke"]) == 0
    run = hookloop.train(job)
    assert (run.ending, run.epoch) == ("stopped", 3)
    scores = {row["step"]: row["val/val_auroc"] for row in rows(run) if "val/val_auroc" in row}
    events = EventAccumulator("runs/job/tensorboard").Reload().Scalars("val/val_auroc")
    assert {event.step: event.value for event in events} == pytest.approx(scores)
    assert list(scores) == [0, 6, 12, 18]

    assert main(["export-lightning", "runs/job", "last.ckpt"]) == 0
    exported = Classifier.load_from_checkpoint("last.ckpt")
    assert torch.equal(weights(exported), weights(run))
    checkpoint = torch.load("last.ckpt", weights_only=True)
    assert (checkpoint["global_step"], checkpoint["hyper_parameters"]["hidden"]) == (18, 5)
    assert checkpoint["optimizer_states"][0]["state"][0]["step"] == 18
    assert checkpoint["lr_schedulers"][0]["last_epoch"] == 18
    assert main(["export-lightning", "runs/job", "last.ckpt"]) != 0

    assert main(["predict", "runs/job", "-o", "out.jsonl"]) == 0
    assert len(Path("out.jsonl").read_text().splitlines()) == 11
    assert [each.message for each in caplog.records if each.levelname == "WARNING"] == []


def test_the_sample_learns_and_its_best_weights_open_in_lightning():
    sample = ROOT / "sample_configs/lightning.yaml"
    run = hookloop.train(sample, overrides=["train.device=cpu", "train.epochs=3"])
    assert main(["export-lightning", "runs/lightning", "best.ckpt", "--checkpoint", "best"]) == 0
    module = sys.modules["lit_digits"].Classifier.load_from_checkpoint("best.ckpt")
    val = run.model.trainer.datamodule.val
    images, labels = val.dataset[val.indices]
    accuracy = (module.net(images).argmax(1) == labels).float().mean().item()
    assert accuracy == pytest.approx(max(row.get("val/accuracy", 0) for row in rows(run)))
    assert accuracy > 0.85


def test_manual_optimization_beside_the_plugins():
    plugins = dict.fromkeys(["telemetry", "debug", "tensorboard", "throughput", "progress"])
    run = run_it(Gan(), train=loader(22, 4), sections={"plugins": plugins})
    assert torch.equal(weights(run), weights(run_it(Gan(), train=loader(22, 4), folder="plain")))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.module.hiden=3", "task.module: unknown option 'hiden'. Did you mean 'hidden'"),
        ("task.datamodule.size=big", "task.datamodule.size: .*whole number"),
        ("task.module={use: 'torch.nn:ReLU', hidden: null}", "hidden"),
        ("task.train={use: 'lit:loader', count: 1, size: 1}", "a datamodule or loaders"),
    ],
)
def test_a_wrong_option_is_refused(job, override, message):
    with pytest.raises(ConfigError, match=message):
        hookloop.train(job, overrides=[override])


def changed(**methods):
    return type("Changed", (Classifier,), methods)()


def set_limit(self):
    self.trainer.limit_train_batches = 2


def swap_optimizer(self):
    self.trainer.optimizers = [torch.optim.SGD(self.parameters())]


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (nn.ReLU, {}, "a ReLU, not a LightningModule"),
        (Classifier, {"train": None}, "no training data"),
        (Classifier, {"callbacks": [pl.callbacks.ModelCheckpoint()]}, "plugins: {checkpoint: }"),
        (Classifier, {"callbacks": [pl.callbacks.TQDMProgressBar()]}, "plugins: {progress: }"),
        (Gan, {"train_options": {"accumulate": 2}}, "optimizes manually"),
        (lambda: changed(training_step=lambda self, dataloader_iter: 0), {}, "dataloader_iter"),
        (lambda: changed(training_step=lambda self, b, i, optimizer_idx: 0), {}, "optimizer_idx"),
        (lambda: changed(training_step=lambda self, batch: [1]), {}, "returned a list"),
        (lambda: changed(training_epoch_end=lambda self, outputs: 0), {}, "on_train_epoch_end"),
        (lambda: changed(on_train_batch_start=lambda *_: -1), {}, "returned -1"),
        (lambda: changed(on_train_start=set_limit), {}, "trainer.limit_train_batches"),
        (lambda: changed(on_train_epoch_start=swap_optimizer), {}, "replaced the Trainer's optim"),
        (
            lambda: changed(configure_gradient_clipping=lambda *_, **__: None),
            {"train_options": {"clip_norm": 1}},
            "clips in configure_gradient_clipping",
        ),
        (lambda: changed(configure_optimizers=lambda self: None), {}, "no optimizer"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(module, options, message):
    with pytest.raises(ConfigError, match=message):
        run_it(module(), **{"train": loader(8, 4)} | options)


def test_a_callback_that_the_user_cannot_take_out_is_named_and_left_out(caplog, monkeypatch):
    monkeypatch.setenv("HOOKLOOP_TELEMETRY_DIR", "watched")
    module = changed(configure_callbacks=lambda self: [pl.callbacks.ModelCheckpoint()])
    assert run_it(module, train=loader(8, 4)).step == 4
    assert "ModelCheckpoint cannot run under hookloop" in caplog.text
    assert "plugins: {telemetry: }" in caplog.text
    assert not [*Path().rglob("*.ckpt"), *Path().glob("watched/*")]


@pytest.mark.parametrize("module", [Classifier, Gan])
def test_a_nan_ends_the_run_before_its_update_and_callbacks_hear_of_it(module):
    data, heard, module = samples(8), [], module()
    data.tensors[0][5] = torch.nan
    callback = pl.callbacks.LambdaCallback(on_exception=lambda *args: heard.append(args[2]))
    with pytest.raises(FloatingPointError, match="step 2") as failure:
        run_it(module, train=DataLoader(data, 4), callbacks=[callback])
    assert heard == [failure.value]
    assert weights(module).isfinite().all()


def test_the_module_moves_its_own_batches_and_plugins_see_the_result():
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] * 0, batch[1]]

    sums = []
    watcher = plugin(on_batch_start=lambda batch: sums.append(batch[0].abs().sum().item()))
    run_it(changed(on_after_batch_transfer=on_after_batch_transfer), watcher, train=loader(8, 4))
    assert sums == [0] * 4


def test_a_compiled_step_trains_alike(monkeypatch):
    compiled, compile_with = [], torch.compile

    def trace_only(function, **_):
        compiled.append(getattr(function, "__name__", None))
        return compile_with(function, backend="eager")

    class Small(Classifier):
        def training_step(self, batch):
            self.log("loss", loss := self.loss(batch)[0])
            return loss

        def on_train_epoch_end(self):
            pass

    monkeypatch.setattr(torch, "compile", trace_only)
    run = run_it(Small(), train=loader(8, 4), train_options={"compile": True})
    assert "training_step" in compiled
    assert torch.equal(weights(run), weights(run_it(Small(), train=loader(8, 4), folder="eager")))
    assert run.metrics["train/logged/loss"] == run.metrics["train/loss"]


def test_a_task_can_be_launched_again_in_one_process():
    task = LightningTask(Classifier(), train=loader(22, 4))
    config = {"train": {"epochs": 2, "device": "cpu"}, "plugins": {"checkpoint": {}}}
    pause = plugin(on_step_end=lambda run: run.step == 4 and run.pause("a test"))
    hookloop.train(config, task=task, plugins=[pause])
    again = hookloop.train(config, task=task)
    assert torch.equal(weights(again), weights(run_it(Classifier(), train=loader(22, 4))))
