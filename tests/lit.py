"""Small LightningModules, and ways to train one under hookloop and under Lightning's Trainer."""

import logging
import random
import warnings

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

import hookloop
from hookloop_lightning import LightningTask
from support import plugin


def samples(count, seed=0):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs.sum(1) > 0).float())


def loader(count, size, seed=0, **options):
    return DataLoader(samples(count, seed), size, **options)


class Classifier(pl.LightningModule):
    """It has the usual idioms: forked names, metric objects, a list of outputs and a counter."""

    def __init__(self, hidden: int = 8, dropout: float = 0.0, lr: float = 0.05):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(hidden, 1)
        self.sharpness = nn.Parameter(torch.ones(1))
        self.train_accuracy, self.val_auroc = BinaryAccuracy(), BinaryAUROC()
        self.scores, self.predictions, self.calls = [], [], 0

    def forward(self, inputs):
        return self.head(self.body(inputs)).flatten()

    def loss(self, batch):
        logits = self(batch[0]) * self.sharpness
        return nn.functional.binary_cross_entropy_with_logits(logits, batch[1]), logits

    def training_step(self, batch, batch_idx):
        loss, logits = self.loss(batch)
        self.calls += 1
        self.scores.append(logits.detach())
        self.train_accuracy(logits.sigmoid(), batch[1])
        self.log("train_loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("train_accuracy", self.train_accuracy, on_step=False, on_epoch=True)
        self.log("highest", logits.max(), on_step=False, on_epoch=True, reduce_fx="max")
        return loss * (1 + 1 / self.calls)

    def on_train_epoch_end(self):
        self.log("mean_score", self.all_gather(torch.cat(self.scores)).mean())
        self.scores.clear()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss, logits = self.loss(batch)
        self.predictions.append(logits)
        self.val_auroc.update(logits.sigmoid(), batch[1].long())
        self.log_dict({"val_loss": loss, "positive": batch[1].mean()})
        self.log("seen", float(len(logits)), reduce_fx="sum", sync_dist=True)

    def on_validation_epoch_end(self):
        self.log("val_auroc", self.val_auroc)
        self.log("spread", self.all_gather(torch.cat(self.predictions)).flatten().std())
        self.predictions.clear()

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch)[0])

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, self.hparams.lr, total_steps=self.trainer.estimated_stepping_batches + 1
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Gan(pl.LightningModule):
    """Manual optimization, with a generator that adds up the gradients of two batches."""

    def __init__(self, noise: float = 0.0):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization, self.noise = False, noise
        self.generator, self.critic = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, inputs):
        return self.generator(inputs + self.noise * torch.randn_like(inputs))

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        self.toggle_optimizer(for_critic)
        loss = (self.critic(self(batch[0])).tanh() - self.critic(batch[0]).tanh()).mean()
        for_critic.zero_grad()
        self.manual_backward(loss)
        self.clip_gradients(for_critic, 0.3, "norm")
        for_critic.step()
        self.untoggle_optimizer(for_critic)

        with self.toggled_optimizer(for_generator):
            self.manual_backward(-self.critic(self(batch[0])).tanh().mean(), retain_graph=True)
            if batch_idx % 2:
                for_generator.step()
                for_generator.zero_grad()
        self.log("critic_loss", loss, on_step=False, on_epoch=True)
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in self.children()]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[1], 1, 0.5)]


def run_it(module, *plugins, folder="run", train_options=(), sections=(), **task):
    config = {
        "run": {"dir": folder},
        "train": {"device": "cpu", "epochs": 2, "log_every": 1, **dict(train_options)},
        "eval": {"every": "epoch"} if task.keys() & {"val", "datamodule"} else {},
        **dict(sections),
    }
    return hookloop.train(config, task=LightningTask(module, **task), plugins=plugins)


def seed_recorder():
    """A plugin, and a callback that gives the batches under a Trainer the seeds that it saw."""
    seeds = []

    def note(run):
        seeds.append(run.batch_seed)

    def reseed(*_):
        random.seed(seed := seeds.pop(0))
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)

    callback = pl.callbacks.LambdaCallback(
        on_train_batch_start=reseed, on_validation_batch_start=reseed
    )
    return plugin(on_batch_start=note, on_eval_batch_start=note), callback


def quietly(work):
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(action="ignore"):
            return work()
    finally:
        logging.disable(logging.NOTSET)


def fit(module, train=None, val=None, *, namespace=pl, datamodule=None, ckpt_path=None, **options):
    """Returns the real Trainer that has fitted `module`."""
    off = dict.fromkeys(
        ["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    defaults = {"accelerator": "cpu", "max_epochs": 2, "num_sanity_val_steps": 0, "logger": False}

    def work():
        trainer = namespace.Trainer(**off | defaults | options)
        trainer.fit(module, train, val, datamodule=datamodule, ckpt_path=ckpt_path)
        return trainer

    return quietly(work)


def logged(module):
    return {name: float(value) for name, value in module.trainer.callback_metrics.items()}
