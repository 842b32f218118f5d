"""A module under hookloop, against the same module under Lightning's own Trainer."""

import csv
import inspect
import itertools
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

import hookloop
from hookloop_lightning import LightningTask
from lit import Classifier, Gan, fit, loader, logged, quietly, run_it, samples, seed_recorder
from support import plugin, rows, weights


def assert_same(build, data, *, train_options=(), trainer_options=(), sections=()):
    """Bit for bit, in weights, metrics and counters. Returns the run."""
    recorder, reseed = seed_recorder()
    ours, theirs = build(), build()
    run = run_it(ours, recorder, train_options=train_options, sections=sections, **data())
    trainer = fit(theirs, **data(), callbacks=[reseed], **dict(trainer_options))
    assert torch.equal(weights(ours), weights(theirs))
    assert logged(ours) == logged(theirs)
    assert (ours.global_step, ours.current_epoch) == (trainer.global_step, trainer.current_epoch)
    return run


def usual_data():
    return {"train": loader(22, 4), "val": loader(11, 3, seed=1)}


def test_the_usual_idioms(caplog):
    run = assert_same(lambda: Classifier(dropout=0.3), usual_data)
    theirs = logged(run.model)
    assert run.metrics["val/val_loss"] == run.metrics["val/loss"] == theirs["val_loss"]
    assert run.metrics["val/val_auroc"] == theirs["val_auroc"]
    assert run.metrics["train/train_loss_epoch"] == theirs["train_loss_epoch"]
    assert run.metrics["train/train_loss_step"] == theirs["train_loss_step"]
    assert (run.metrics["val/seen"], run.counters["samples"], run.total_steps) == (11, 44, 12)
    assert "WARNING" not in caplog.text


def test_manual_optimization(caplog):
    starts = []
    run = assert_same(lambda: Gan(noise=0.5), lambda: {"train": loader(22, 4)})
    assert (run.step, run.model.global_step) == (12, 18)
    assert {"train/0/loss", "train/1/loss", "train/critic_loss"} <= run.metrics.keys()
    assert "WARNING" not in caplog.text
    counter = plugin(on_batch_start=lambda run: starts.append(run.step))
    run_it(Gan(), counter, folder="counted", train=loader(22, 4))
    assert starts == list(range(12))


def test_several_validation_loaders():
    def data():
        return {"train": loader(8, 4), "val": [loader(5, 2, seed=1), loader(7, 3, seed=2)]}

    run = assert_same(Classifier, data)
    assert [run.metrics[f"val/seen/dataloader_idx_{index}"] for index in (0, 1)] == [5, 7]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(zip(*samples(10).tensors, strict=True))


class Endless(Stream):
    def __iter__(self):
        return itertools.cycle(super().__iter__())

    def __len__(self):
        return 14


class Echoing(DataLoader):
    def __iter__(self):
        return (batch for batch in super().__iter__() for _ in range(2))

    def __len__(self):
        return 2 * super().__len__()


class Paired(Classifier):
    def training_step(self, batch):
        return sum(self.loss(part)[0] for part in batch.values())

    def on_train_epoch_end(self):
        pass


def scheduled(make, base=Classifier, **config):
    class Scheduled(base):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.5)
            return {
                "optimizer": optimizer,
                "lr_scheduler": {"scheduler": make(optimizer), **config},
            }

    return Scheduled


def halving(optimizer):
    return lr_scheduler.StepLR(optimizer, 1, 0.5)


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)


@pytest.mark.parametrize(
    ("module", "train"),
    [
        (scheduled(halving), lambda: DataLoader(Stream(), 4)),
        (scheduled(halving), lambda: DataLoader(Endless(), 4)),
        (scheduled(halving), lambda: Echoing(samples(6), 4)),
        (scheduled(halving, Paired), lambda: {"long": loader(9, 2), "short": loader(4, 2)}),
    ],
)
def test_streams_and_collections_of_loaders(module, train):
    assert_same(module, lambda: {"train": train(), "val": loader(5, 2)})


@pytest.mark.parametrize(
    "module",
    [
        scheduled(halving),
        scheduled(halving, frequency=2),
        scheduled(halving, interval="step", frequency=4),
        scheduled(plateau, monitor="val_loss"),
        scheduled(plateau, monitor="train_loss_step", interval="step", frequency=2),
    ],
)
def test_every_form_of_schedule(module):
    options = {"train_options": {"epochs": 4}, "trainer_options": {"max_epochs": 4}}
    run = assert_same(module, usual_data, **options)
    assert run.optimizers[0].param_groups[0]["lr"] < 0.5


class WarmingUp(scheduled(halving)):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        optimizer.param_groups[0]["lr"] = 0.01 * (self.global_step + 1)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 0.05, "value")


class Skipping(Classifier):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return None if batch_idx == 2 else {"loss": loss, "note": "any"}


class Quadratic(pl.LightningModule):
    def __init__(self, automatic):
        super().__init__()
        self.automatic_optimization, self.weight = automatic, nn.Parameter(torch.zeros(4))

    def training_step(self, batch):
        def closure():
            self.zero_grad()
            self.manual_backward(loss := (batch[0] @ self.weight - batch[1]).square().mean())
            return loss

        if self.automatic_optimization:
            return (batch[0] @ self.weight - batch[1]).square().mean()
        return self.optimizers().step(closure)

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.5, max_iter=3)


@pytest.mark.parametrize(
    "module", [WarmingUp, Skipping, lambda: Quadratic(True), lambda: Quadratic(False)]
)
def test_other_ways_to_step(module):
    assert_same(module, lambda: {"train": loader(22, 8)})


def test_a_length_in_steps_and_validation_by_steps():
    assert_same(
        Classifier,
        usual_data,
        train_options={"epochs": None, "steps": 8},
        sections={"eval": {"every": 4}},
        trainer_options={
            "max_epochs": -1,
            "max_steps": 8,
            "val_check_interval": 4,
            "check_val_every_n_epoch": None,
        },
    )


def test_accumulation_and_clipping_agree_to_rounding():
    ours, theirs = Classifier(), Classifier()
    run_it(ours, train=loader(24, 4), train_options={"accumulate": 3, "clip_norm": 0.2})
    fit(theirs, loader(24, 4), accumulate_grad_batches=3, gradient_clip_val=0.2)
    torch.testing.assert_close(weights(ours), weights(theirs), atol=1e-5, rtol=0)
    assert logged(ours) == pytest.approx(logged(theirs), abs=1e-5)
    assert ours.global_step == theirs.global_step == 4


def test_every_batch_has_its_hooks_in_an_epoch_that_has_grown():
    class Growing(scheduled(halving)):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.tensors = samples(3 + self.current_epoch).tensors

        def on_train_batch_end(self, outputs, batch, batch_idx):
            ended.append((batch_idx, self.trainer.is_last_batch))

    ended, options = [], {"epochs": None, "steps": 4, "accumulate": 2}
    run_it(Growing(), train=loader(3, 1), train_options=options)
    assert ended == [(index, index == size - 1) for size in (3, 4) for index in range(size)]


def test_bf16():
    options = {"train_options": {"precision": "bf16"}}
    assert_same(Classifier, usual_data, **options, trainer_options={"precision": "bf16-mixed"})


EARLY = ("train_dataloader", "val_dataloader", "optimizer_step")
"""hookloop needs the loaders before the optimizers, and Lightning's step encloses its passes."""


def recording(namespace, calls, *, automatic):
    """A module, a data module and a callback, each of whose hooks notes its call."""

    def spy(cls, *bases):
        def noting(name):
            def hook(self, *args, **kwargs):
                trainer = args[0] if isinstance(self, namespace.Callback) else self.trainer
                numbers = [
                    each for each in (*args, *kwargs.values()) if isinstance(each, int | str)
                ]
                place = (
                    trainer.global_step,
                    trainer.current_epoch,
                    trainer.lightning_module.training,
                )
                calls.append((cls.__name__, name, *numbers, *place))
                return getattr(cls, name)(self, *args, **kwargs)

            hook.__signature__ = inspect.signature(getattr(cls, name))
            return hook

        names = {name for base in bases for name, f in vars(base).items() if inspect.isfunction(f)}
        names |= {name for name in vars(cls) if name.endswith(("_step", "_optimizers"))}
        names |= {"backward", "optimizer_zero_grad", "configure_gradient_clipping"} & {*dir(cls)}
        names |= {"lr_scheduler_step"} & {*dir(cls)}
        names -= {"__init__", "state_dict", "configure_sharded_model", *EARLY}
        return type(cls.__name__, (cls,), {name: noting(name) for name in names})()

    class Module(namespace.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.layer = automatic, nn.Linear(4, 1)

        def training_step(self, batch, batch_idx):
            loss = self.layer(batch[0]).mean()
            if not automatic:
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def validation_step(self, batch, batch_idx, dataloader_idx):
            pass

        def test_step(self, batch, batch_idx):
            pass

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters())
            return [optimizer], [halving(optimizer)]

    class Data(namespace.LightningDataModule):
        def train_dataloader(self):
            return loader(5, 2)

        def val_dataloader(self):
            return [loader(3, 2), loader(1, 2)]

        def test_dataloader(self):
            return loader(3, 2)

    hooks = namespace.core.hooks
    return (
        spy(Module, hooks.ModelHooks, hooks.DataHooks),
        spy(Data, hooks.DataHooks),
        spy(namespace.Callback, namespace.Callback),
    )


@pytest.mark.filterwarnings("ignore:You have overridden")
@pytest.mark.parametrize(
    ("namespace", "automatic", "accumulate"),
    [(pl, True, 1), (pytorch_lightning, True, 2), (pytorch_lightning, False, 1)],
)
def test_the_hooks_fire_in_lightnings_order(namespace, automatic, accumulate):
    ours, theirs = [], []
    module, data, callback = recording(namespace, ours, automatic=automatic)
    run_it(module, datamodule=data, callbacks=[callback], train_options={"accumulate": accumulate})
    module, data, callback = recording(namespace, theirs, automatic=automatic)
    options = {"callbacks": [callback], "accumulate_grad_batches": accumulate}
    trainer = fit(module, datamodule=data, namespace=namespace, **options)
    quietly(lambda: trainer.test(module, datamodule=data, verbose=False))
    # The model is built once, and core has put it in eval mode before the hook that would.
    second_build = max(i for i, call in enumerate(theirs) if call[1] == "configure_model")
    del theirs[second_build]
    ours, theirs = ([c[:-1] if "model_" in c[1] else c for c in each] for each in (ours, theirs))
    assert ours == theirs
    assert len(ours) > 200


def test_a_logger_gets_the_same_lines_and_callbacks_run():
    def options(name):
        stopping = pl.callbacks.EarlyStopping("positive", patience=1)
        return [pl.callbacks.LearningRateMonitor(), stopping], pl.loggers.CSVLogger(name)

    callbacks, logger = options("ours")
    data = usual_data()
    run = run_it(
        Classifier(), **data, callbacks=callbacks, loggers=logger, train_options={"epochs": 9}
    )
    callbacks, logger = options("theirs")
    fit(Classifier(), **data, callbacks=callbacks, logger=logger, log_every_n_steps=1, max_epochs=9)
    ours, theirs = (
        list(csv.DictReader(Path(name, "lightning_logs/version_0/metrics.csv").read_text().split()))
        for name in ("ours", "theirs")
    )
    assert ours == theirs
    assert (run.ending, run.epoch) == ("stopped", 2)


def test_with_no_logger_what_is_shown_reaches_hookloop():
    class Showing(Classifier):
        def on_train_epoch_end(self):
            self.logger.experiment.add_images("grid", torch.rand(3, 1, 2, 5), self.global_step)
            self.logger.experiment.add_scalar("loss", 7.0)
            with pytest.raises(AttributeError, match="no 'add_mesh' under hookloop"):
                self.logger.experiment.add_mesh("mesh")

    shown = []
    watcher = plugin(on_media=lambda name, value: shown.append((name, value.shape)))
    run = run_it(
        Showing(), watcher, train=loader(8, 4), callbacks=[pl.callbacks.LearningRateMonitor()]
    )
    assert shown == [("grid", (1, 2, 15))] * 2
    assert run.metrics["train/logged/loss"] == 7
    assert rows(run)[0]["train/lr-Adam"] == rows(run)[0]["train/lr"]


def test_evaluation_and_prediction_of_a_trained_module():
    module, data = Classifier(), {"test": loader(7, 3, seed=2), **usual_data()}
    run = run_it(module, **data)
    trainer, state = module.trainer, {"model": module.state_dict()}
    with pytest.raises(RuntimeError, match="it cannot fit"):
        trainer.test(module, data["test"])
    config = {"train": {"device": "cpu"}}
    scores = hookloop.evaluate(config, state, task=LightningTask(Classifier(), **data))
    assert scores == {name: run.metrics[name] for name in scores}
    assert scores["test/loss"] == pytest.approx(module.loss(samples(7, 2).tensors)[0].item())
    items = hookloop.predict(config, state, task=LightningTask(Classifier(), predict=loader(7, 3)))
    torch.testing.assert_close(torch.stack(list(items)), module(samples(7).tensors[0]).detach())
