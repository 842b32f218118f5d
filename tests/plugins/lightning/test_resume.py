"""A module that is interrupted, and checkpoints that move between hookloop and Lightning."""

import copy
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    WeightedRandomSampler,
    get_worker_info,
)
from torchmetrics import MeanMetric

from hookloop import ConfigError
from lit import Classifier, Gan, fit, loader, logged, run_it, samples
from processes import in_a_process
from support import plugin, rows, weights

SAVING = {"plugins": {"checkpoint": {"every": 1, "background": False}}}


class Noisy(Dataset):
    """It augments its samples, and notes which it has loaded."""

    def __init__(self):
        self.data = samples(22)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        with Path("loaded").open("a") as file:
            print(index, file=file)
        inputs, label = self.data[index]
        return inputs + 0.1 * torch.randn(4), label


def launch(folder, *plugins, module=lambda: Classifier(dropout=0.2), train=None, **options):
    train = train() if train else DataLoader(Noisy(), 4, shuffle=True)
    module = module()
    data = {"train": train} | ({} if isinstance(module, Gan) else {"val": loader(11, 3, seed=1)})
    return run_it(module, *plugins, folder=folder, sections=SAVING, **data, **options)


def kill_at(step):
    return plugin(
        on_gradients=lambda run: run.step == step and os.kill(os.getpid(), signal.SIGKILL)
    )


def assert_same(resumed, whole):
    assert torch.equal(weights(resumed), weights(whole))
    assert rows(resumed) == rows(whole)
    assert logged(resumed.model) == logged(whole.model)
    assert resumed.model.global_step == whole.model.global_step


def with_own_generator():
    return DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(1))


def weighted():
    return DataLoader(Noisy(), 4, sampler=WeightedRandomSampler(range(1, 23), 18))


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (3, {}),
        (6, {}),
        (9, {"train": with_own_generator}),
        (7, {"train": weighted}),
        (4, {"train_options": {"accumulate": 2}}),
        (3, {"module": lambda: Gan(noise=0.5), "train": lambda: loader(22, 4)}),
    ],
)
def test_a_kill_changes_nothing(step, options, caplog):
    assert in_a_process(lambda: launch("run", kill_at(step), **options)).code == -signal.SIGKILL
    assert_same(launch("run", **options), launch("whole", **options))
    assert "WARNING" not in caplog.text


def test_it_resumes_at_the_next_sample_with_any_workers():
    def with_workers():
        return DataLoader(Noisy(), 4, num_workers=2, persistent_workers=True)

    in_a_process(lambda: launch("run", kill_at(9), train=with_workers))
    Path("loaded").unlink()
    resumed = launch("run", train=lambda: DataLoader(Noisy(), 4))
    assert Path("loaded").read_text().split() == [str(index) for index in range(12, 22)]
    assert_same(resumed, launch("whole", train=lambda: DataLoader(Noisy(), 4)))


def test_a_pause_in_a_validation_leaves_nothing_in_the_modules_lists_and_metrics():
    pause = plugin(on_eval_batch_end=lambda run: run.pause("a test"))
    assert launch("run", pause).ending == "paused"
    assert_same(launch("run"), launch("whole"))


class Remembering(Classifier):
    """It keeps a tensor of its own in checkpoints, and leaves its frozen head out of them."""

    def __init__(self):
        super().__init__()
        self.head.requires_grad_(False)
        self.kept = type("Opaque", (), {"total": torch.zeros(())})()

    def training_step(self, batch, batch_idx):
        self.kept.total = self.kept.total + batch[1].sum()
        return super().training_step(batch, batch_idx) * (1 + self.kept.total / 10)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["total"] = self.kept.total
        del checkpoint["state_dict"]["head.weight"]

    def on_load_checkpoint(self, checkpoint):
        self.kept.total = checkpoint["total"]
        assert "head.weight" not in checkpoint["state_dict"]
        checkpoint["state_dict"]["head.weight"] = self.head.weight


class Counting(pl.Callback):
    def on_train_start(self, trainer, module):
        self.batches = 0

    def on_train_batch_end(self, *_):
        self.batches += 1


@pytest.mark.parametrize("module", [Remembering, Classifier])
def test_checkpoint_hooks_and_callbacks_keep_their_state(module):
    def both(folder, *plugins):
        callbacks = [Counting(), pl.callbacks.EarlyStopping("val_loss")]
        if module is Classifier:  # This one swaps the weights in a checkpoint for their average.
            callbacks.append(pl.callbacks.WeightAveraging())
        return launch(folder, *plugins, module=module, callbacks=callbacks), callbacks

    in_a_process(lambda: both("run", kill_at(8)))
    (resumed, callbacks), (whole, unbroken) = both("run"), both("whole")
    assert_same(resumed, whole)
    assert callbacks[0].batches == 12
    assert callbacks[1].state_dict() == unbroken[1].state_dict()


def test_an_object_in_a_checkpoint_is_the_new_modules_and_a_change_to_it_is_warned_of(caplog):
    class Scaling(Classifier):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["data"] = {"range": range(3), "calls": range(self.calls), "n": self.calls}

        def on_load_checkpoint(self, checkpoint):
            loaded.append(checkpoint["data"])

    loaded = []
    launch("run", plugin(on_step_end=lambda run: run.pause("a test")), module=Scaling)
    (warning,) = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert warning.startswith("checkpoint['data']['calls'] is a range that changes")
    launch("run", module=Scaling)
    assert loaded == [{"range": range(3), "calls": range(0), "n": 1}]


def test_a_longer_run_goes_on_as_if_it_had_been_long():
    class Plain(Classifier):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    launch("run", module=Plain, train_options={"steps": 4})
    resumed, whole = (launch(name, module=Plain) for name in ("run", "whole"))
    assert torch.equal(weights(resumed), weights(whole))
    assert logged(resumed.model) == logged(whole.model)


class Stateless(Classifier):
    """Lightning itself can resume this one, which keeps nothing in plain attributes."""

    def training_step(self, batch):
        return self.loss(batch)[0]

    def on_train_epoch_end(self):
        pass


class Distilling(Stateless):
    """It gains a teacher and a metric at the start, and a buffer of its grows."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(1))

    def on_fit_start(self):
        self.teacher, self.gap = copy.deepcopy(self.head).requires_grad_(False), MeanMetric()

    def on_load_checkpoint(self, checkpoint):
        self.bank = torch.empty_like(checkpoint["state_dict"]["bank"])

    def training_step(self, batch):
        gap = (self.teacher.weight - self.head.weight).square().sum()
        self.bank = torch.cat([self.bank, batch[1]])
        self.gap.update(gap.detach())
        self.log("gap", self.gap, on_step=False, on_epoch=True)
        return self.loss(batch)[0] + gap * self.bank.mean()


class Pruned(Stateless):
    def configure_callbacks(self):
        return pl.callbacks.ModelPruning("l1_unstructured", use_lottery_ticket_hypothesis=False)


class Unfreezing(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer)


class Finetuned(Stateless):
    def configure_callbacks(self):
        return Unfreezing()

    def training_step(self, batch):
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
        return self.loss(batch)[0]

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), 0.05)


def briefly(folder, module, *plugins):
    sections = {"plugins": {"checkpoint": {}}}
    return run_it(module, *plugins, folder=folder, train=loader(11, 4), sections=sections)


def pause_at(step):
    return plugin(on_step_end=lambda run: run.step == step and run.pause("a test"))


@pytest.mark.parametrize("module", [Distilling, Pruned, Finetuned])
def test_a_module_that_changes_its_form_resumes(module, caplog):
    briefly("run", module(), pause_at(4))
    assert_same(briefly("run", module()), briefly("whole", module()))
    assert "cannot restore" not in caplog.text


class InStrides(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (samples(16)[index] for index in range(worker.id, 16, worker.num_workers))


def test_a_stream_is_not_resumed_with_other_workers():
    def job(folder, workers, *plugins):
        data = DataLoader(InStrides(), 2, num_workers=workers)
        return run_it(Gan(), *plugins, folder=folder, train=data, sections=SAVING)

    job("run", 1, pause_at(3))
    with pytest.raises(ConfigError, match="the training loader's workers"):
        job("run", 2)
    assert_same(job("run", 1), job("whole", 1))


def test_weights_that_never_fit_are_refused_and_parts_for_training_are_not_missed():
    briefly("run", Distilling())
    assert briefly("run", Distilling()).ending == "already_finished"
    briefly("other", Stateless(), pause_at(2))
    (wider := Stateless()).register_buffer("more", torch.zeros(1))
    with pytest.raises(ConfigError, match=r'(?s)do not fit.*Missing key.*"more"'):
        briefly("other", wider)
    with pytest.raises(ConfigError, match=r"(?s)do not fit.*size mismatch for head\.weight"):
        briefly("other", Stateless(hidden=3))
    assert_same(briefly("other", Stateless()), briefly("whole", Stateless()))


def test_the_data_modules_attributes_and_a_meter_come_back():
    class Data(pl.LightningDataModule):
        noise = 0.0

        def train_dataloader(self):
            return loader(7, 4)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.noise += 0.1
            return [batch[0] + self.noise, batch[1]]

        def val_dataloader(self):
            return []

    class Metered(Stateless):
        def training_step(self, batch):
            self.meter.total += batch[1].mean().item()
            return self.loss(batch)[0] * self.meter.total

    def metered(folder, *plugins):
        (module := Metered()).meter = SimpleNamespace(total=1.0)
        return run_it(module, *plugins, folder=folder, datamodule=Data(), sections=SAVING)

    metered("run", pause_at(3))
    assert_same(metered("run"), metered("whole"))


@pytest.mark.parametrize(
    ("module", "saving", "file", "step"),
    [
        (Stateless, {"every_n_epochs": 1}, "epoch=0-step=6", 6),
        (Stateless, {"every_n_train_steps": 4}, "epoch=1-step=8", 8),
        (Stateless, {"every_n_train_steps": 6}, "epoch=0-step=6", 6),
        (Finetuned, {"every_n_epochs": 1}, "epoch=1-step=12", 12),
        (Gan, {"every_n_train_steps": 3}, "epoch=1-step=12", 8),
    ],
)
def test_it_carries_on_from_a_ckpt(module, saving, file, step):
    saver, theirs = pl.callbacks.ModelCheckpoint("saved", save_top_k=-1, **saving), module()
    fit(theirs, loader(22, 4), callbacks=[saver], enable_checkpointing=True, max_epochs=3)
    options = {"train": loader(22, 4), "ckpt_path": f"saved/{file}.ckpt", "sections": SAVING}
    options["train_options"] = {"epochs": 3}
    run_it(module(), pause_at(step + 2), **options)
    Path(options["ckpt_path"]).unlink()  # From here on the run has checkpoints of its own.
    run = run_it(module(), **options)
    assert torch.equal(weights(run), weights(theirs))
    assert (rows(run)[0]["step"], run.step, run.model.global_step) == (
        step + 1,
        18,
        theirs.global_step,
    )


def test_a_ckpt_that_cannot_serve_is_refused():
    fit(Stateless(), loader(8, 4)).save_checkpoint("weights.ckpt", weights_only=True)
    torch.save({"state_dict": {}, "code": Counting()}, "code.ckpt")
    for name, message in {
        "weights": "load_from_checkpoint",
        "code": "run code",
        "no": "be read",
    }.items():
        with pytest.raises(ConfigError, match=message):
            run_it(Stateless(), train=loader(8, 4), ckpt_path=f"{name}.ckpt", folder=name)


def test_lightning_carries_on_from_what_hookloop_has_trained():
    pause = plugin(on_epoch_end=lambda run: run.pause("a test"))
    run = run_it(Stateless(hidden=5), pause, train=loader(22, 4))
    run.model.trainer.save_checkpoint("out.ckpt")
    loaded = Stateless.load_from_checkpoint("out.ckpt")
    assert torch.equal(weights(loaded), weights(run))
    fit(loaded, loader(22, 4), ckpt_path="out.ckpt")
    fit(unbroken := Stateless(hidden=5), loader(22, 4))
    assert torch.equal(weights(loaded), weights(unbroken))
