"""A job in other trainers, each with its default logging, and fused AdamW unless told."""

import tempfile

import ignite.engine
import ignite.handlers
import lightning
import torch
import transformers

import hookloop
from by_hookloop import SIX, config
from hookloop_lightning import LightningTask
from jobs import CLIP_NORM, LOG_EVERY


def ignite_loop(job, model, *, fused):
    optimizer, scheduler = job.optimizer_and_scheduler(model, fused=fused)

    def step(_engine, batch):
        loss = model(*batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        return loss.detach()

    events, engine = ignite.engine.Events, ignite.engine.Engine(step)
    due = events.ITERATION_COMPLETED(every=LOG_EVERY)
    ignite.handlers.ProgressBar().attach(engine, output_transform=float, event_name=due)
    engine.add_event_handler(events.ITERATION_COMPLETED(once=job.steps), engine.terminate)
    engine.run(job.loader(), max_epochs=job.steps)


def lightning_module(job, model, *, logs):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            loss = self.model(*batch)
            if logs:
                self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer, scheduler = job.optimizer_and_scheduler(model, fused=True)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return Module()


def lightning_task_loop(job, model):
    """The very module and loader that Lightning gets, under hookloop with six plugins."""
    task = LightningTask(lightning_module(job, model, logs=True), train=job.loader())
    with tempfile.TemporaryDirectory() as folder:
        sections = config(job, SIX, folder)
        del sections["optimizer"], sections["schedule"]
        hookloop.train(sections, task=task)


def lightning_loop(job, model, *, barebones):
    with tempfile.TemporaryDirectory() as folder:
        lightning.Trainer(
            default_root_dir=folder,
            accelerator="cpu",
            max_steps=job.steps,
            gradient_clip_val=CLIP_NORM,
            enable_checkpointing=False,
            barebones=barebones,  # otherwise it logs every 50 steps
        ).fit(lightning_module(job, model, logs=not barebones), job.loader())


def trainer_loop(job, model):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return job.loader()

        def compute_loss(self, model, inputs, **_):
            return model(*inputs)

        def _get_num_items_in_batch(self, *_):
            return None

        def floating_point_ops(self, _inputs):
            return 0

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=job.steps,
            max_grad_norm=CLIP_NORM,
            logging_steps=LOG_EVERY,
            save_strategy="no",
        )
        optimizers = job.optimizer_and_scheduler(model, fused=True)
        Trainer(model, arguments, train_dataset=job.data, optimizers=optimizers).train()
