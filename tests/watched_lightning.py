"""A LightningModule and its Trainer, for the tests of telemetry under Lightning."""

import importlib
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import watching

NAMESPACES = ("lightning.pytorch", "pytorch_lightning")
pl = importlib.import_module(NAMESPACES[0])

_ADVICE = (
    "many workers",
    "LeafSpec",
    "is not empty",
    "resuming from",
    "available but not used",
    "no `val_dataloader`",
    "`srun` command is available",
    "`DistributedSampler`",
    "overridden `on_before_batch_transfer`",
    "no pre-optimization state",
)


@contextmanager
def quiet_surroundings(monkeypatch):
    """No receiver or folder of the developer's, and none of Lightning's advice on tiny jobs."""
    watching.forget_the_developers_receiver(monkeypatch)
    monkeypatch.delenv("HOOKLOOP_TELEMETRY_DIR", raising=False)
    with warnings.catch_warnings():
        for text in _ADVICE:
            warnings.filterwarnings("ignore", f"(?s).*{text}")
        yield


def loader(samples=16, batch_size=4):
    inputs = torch.linspace(-1, 1, 2 * samples).reshape(samples, 2)
    return DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size)


class Line(torch.nn.Module):
    """It calls the functions in `on` with itself, each at the place of that name."""

    def __init__(self, **on):
        super().__init__()
        self.on = on
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(2, 1))

    def at(self, place):
        self.on.get(place, lambda _: None)(self)

    def loss(self, batch):
        return (self.layers(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        self.at("forward")
        loss = self.loss(batch)
        loss.register_hook(lambda _: self.at("backward"))
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.at("validation")

    def test_step(self, batch, batch_idx):
        self.at("test")

    def predict_step(self, batch, batch_idx):
        return self.layers(batch[0])

    def configure_model(self):
        self.at("model")

    def configure_optimizers(self):
        self.at("optimizers")
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        optimizer.register_step_post_hook(lambda *_: self.at("update"))
        return optimizer

    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training:
            self.at("data")
        return batch

    def on_train_batch_end(self, *_):
        self.at("batch_end")

    def on_save_checkpoint(self, checkpoint):
        self.at("gather")

    def on_load_checkpoint(self, checkpoint):
        self.at("restore")

    def teardown(self, stage):
        self.at("teardown")


class Module(Line, pl.LightningModule):
    pass


def trainer(*callbacks, namespace=pl, **options):
    saves = any(isinstance(each, namespace.callbacks.Checkpoint) for each in callbacks)
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": saves,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "max_epochs": -1 if "max_steps" in options else 1,
    }
    return namespace.Trainer(callbacks=list(callbacks), **defaults | options)


def saving_every(steps, namespace=pl):
    return namespace.callbacks.ModelCheckpoint(
        "saved", "{step}", every_n_train_steps=steps, save_top_k=-1
    )


def fail(_module=None):
    raise ValueError("no good")


def failing():
    return pytest.raises(ValueError, match="no good")
