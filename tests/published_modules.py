"""Trains the LightningModules of five published packages, on made-up data: `tox -e published`.

Each must end with the weights and metrics of Lightning's Trainer, given the same batches and draws.
With its own shuffled loader, each must also survive a kill in mid-epoch, bit for bit.
"""

import contextlib
import importlib
import io
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import warnings

import numpy as np
import pandas as pd
import torch

import hookloop
from hookloop import hookimpl
from hookloop_lightning import LightningTask

EPOCHS = 3


def waves(series, length):
    times = np.tile(np.arange(length), series)
    names = np.repeat(np.arange(series), length)
    noise = np.random.default_rng(0).normal(0, 0.1, len(times))
    return pd.DataFrame({"unique_id": names, "ds": times, "y": np.sin(times / 3 + names) + noise})


def chemprop_job():
    """Graph batches, metric objects, and a schedule that reads the trainer."""
    from chemprop import data, models, nn

    molecules = [f"{'C' * carbons}{group}" for carbons in range(1, 7) for group in "ONFS"]
    points = [data.MoleculeDatapoint.from_smi(m, np.array([len(m) / 5])) for m in molecules]
    train, val = (
        data.MoleculeDataset(points[::2] + points[1::4]),
        data.MoleculeDataset(points[3::4]),
    )
    parts = nn.BondMessagePassing(d_h=12, dropout=0.1), nn.MeanAggregation()
    module = models.MPNN(*parts, nn.RegressionFFN(input_dim=12, hidden_dim=12), warmup_epochs=1)
    loaders = data.build_dataloader(train, 4, seed=0), data.build_dataloader(val, 4, shuffle=False)
    return module, *loaders


def neuralforecast_job():
    """The other namespace, windows drawn in the step, `all_gather`, and a list of outputs."""
    from neuralforecast.models import NHITS
    from neuralforecast.tsdataset import TimeSeriesDataModule, TimeSeriesDataset

    module = NHITS(3, 9, max_steps=15, mlp_units=[[12, 12]] * 3, windows_batch_size=8)
    module.val_size, module.test_size = 6, 0  # Its own `fit` would set these.
    series = TimeSeriesDataset.from_df(waves(10, 36))[0]
    data = TimeSeriesDataModule(series, batch_size=2, valid_batch_size=4)
    return module, data.train_dataloader(), data.val_dataloader()


def scvi_job():
    """Manual optimization with two optimizers, and a loader whose sampler gives whole batches."""
    import scvi

    scvi.settings.seed = 0
    cells = scvi.data.synthetic_iid(batch_size=20, n_genes=12, n_proteins=0, n_regions=0)
    scvi.model.SCVI.setup_anndata(cells, batch_key="batch")
    model = scvi.model.SCVI(cells, n_hidden=12, n_latent=3)
    module = scvi.train.AdversarialTrainingPlan(model.module, adversarial_classifier=True)
    loader = scvi.dataloaders.AnnDataLoader
    manager = model.adata_manager
    return module, loader(manager, batch_size=8, shuffle=True), loader(manager, batch_size=16)


def pytorch_forecasting_job():
    """A plateau schedule, metrics as losses, hooks on checkpoints, and outputs that are dicts."""
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    series = TimeSeriesDataSet(
        waves(3, 22),
        *("ds", "y", ["unique_id"]),
        max_encoder_length=8,
        max_prediction_length=2,
        time_varying_unknown_reals=["y"],
    )
    module = TemporalFusionTransformer.from_dataset(
        series, hidden_size=8, optimizer="adam", reduce_on_plateau_patience=1
    )
    train = series.to_dataloader(train=True, batch_size=8)
    return module, train, series.to_dataloader(train=False, batch_size=16)


def darts_job():
    """A module that a model builds inside its own `fit`, with collections of metrics."""
    from darts import TimeSeries
    from darts.models import NBEATSModel
    from torchmetrics import MeanAbsoluteError

    series = TimeSeries.from_values(waves(1, 48)["y"].to_numpy("float32"))
    sizes = {"num_stacks": 2, "layer_widths": 12, "batch_size": 8, "dropout": 0.1}
    model = NBEATSModel(8, 2, **sizes, torch_metrics=MeanAbsoluteError(), random_state=0)
    given = {}
    model._train = given.update  # This stops its `fit` just before the Trainer's.
    model.fit(series, val_series=series)
    data = given["datamodule"]
    return given["model"], data.train_dataloader(), data.val_dataloader()


JOBS = {name[:-4]: job for name, job in list(globals().items()) if name.endswith("_job")}


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def build(name):
    seed_all(0)
    return JOBS[name]()


class Frozen:
    """A loader's batches, the same for both trainers."""

    def __init__(self, loader):
        self.batches = list(loader)

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


class Watcher:
    observer = True

    def __init__(self, kill_at=None):
        self.seeds, self.kill_at = [], kill_at

    @hookimpl
    def on_batch_start(self, run):
        self.seeds.append(run.batch_seed)
        if run.step == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    @hookimpl
    def on_eval_batch_start(self, run):
        self.seeds.append(run.batch_seed)


def under_hookloop(folder, module, train, val, watcher):
    config = {
        "run": {"dir": folder},
        "train": {"epochs": EPOCHS, "device": "cpu"},
        "eval": {"every": "epoch"},
        "plugins": {"checkpoint": {"every": 1, "background": False}},
    }
    hookloop.train(config, task=LightningTask(module, train=train, val=val), plugins=[watcher])
    return outcome(module)


def under_lightning(module, train, val, seeds):
    home = next(c.__module__ for c in type(module).__mro__ if c.__name__ == "LightningModule")
    pl = importlib.import_module(home.partition(".core.")[0])

    def reseed(*_):
        seed_all(seeds.pop(0))

    hooks = {"on_train_batch_start": reseed, "on_validation_batch_start": reseed}
    pl.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        num_sanity_val_steps=0,
        callbacks=[pl.callbacks.LambdaCallback(**hooks)],
        logger=False,
        enable_checkpointing=False,
    ).fit(module, train, val)
    return outcome(module)


def outcome(module):
    weights = {
        name: each.tolist() for name, each in module.state_dict().items() if torch.is_tensor(each)
    }
    metrics = {name: float(value) for name, value in module.trainer.callback_metrics.items()}
    return {"weights": repr(weights), "global_step": module.global_step, **metrics}


def differences(first, second):
    return [key for key in {**first, **second} if repr(first.get(key)) != repr(second.get(key))]


def frozen(name):
    module, train, val = build(name)
    return module, Frozen(train), Frozen(val)


def check(name):
    watcher = Watcher()
    ours = under_hookloop("frozen", *frozen(name), watcher)
    against_trainer = differences(ours, under_lightning(*frozen(name), watcher.seeds))

    job = build(name)
    killer = Watcher(kill_at=len(job[1]) + 2)
    child = multiprocessing.get_context("fork").Process(
        target=under_hookloop, args=("killed", *job, killer)
    )
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    resumed, whole = (under_hookloop(f, *build(name), Watcher()) for f in ("killed", "whole"))
    return ours, against_trainer, differences(resumed, whole)


def main(names):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    failed = False
    for name in names:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            ours, unlike, changed = check(name)
        failed |= bool(unlike or changed)
        print(
            f"{name}: {ours['global_step']} steps and {len(ours) - 2} metrics. Unlike the "
            f"Trainer's: {unlike or 'nothing'}. Changed by a kill: {changed or 'nothing'}."
        )
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(JOBS)))
