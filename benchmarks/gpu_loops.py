"""The two contenders of gpu.py, which train the same GPT on any device, in any precision."""

import copy
import os
import time

import attrs
import torch
from torch.utils.data import DataLoader

import hookloop
from by_hookloop import Task, config
from hookloop import hookimpl
from hookloop_lm import GPT
from jobs import CLIP_NORM, LOG_EVERY, Job, Pairs

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@attrs.frozen
class Setting:
    device: torch.device
    precision: str
    compiled: bool

    def __str__(self):
        return f"{self.precision}, {'compiled' if self.compiled else 'eager'}"

    def now(self):
        """The time at which the device has done all that it was given."""
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()


def gpt_job(*, vocab_size, context, layers, heads, width, batch_size, warm_up, timed_steps):
    """Its tokens are random, and the low ones far more common, so there is something to learn."""
    samples = batch_size * (warm_up + timed_steps + 1)
    draws = torch.rand(samples, context + 1, generator=torch.Generator().manual_seed(0))
    windows = (vocab_size * draws**8).long()
    per_token = 6 * (layers * (12 * width**2 + 2 * context * width) + vocab_size * width)
    torch.manual_seed(0)
    model = GPT(vocab_size=vocab_size, context=context, layers=layers, heads=heads, width=width)
    return Job(
        layers=lambda: copy.deepcopy(model),  # That is far quicker than drawing the weights again.
        data=Pairs(windows[:, :-1], windows[:, 1:]),
        batch_size=batch_size,
        warm_up=warm_up,
        timed_steps=timed_steps,
        turn=timed_steps,
        shuffle=False,
        flops=batch_size * context * per_token,  # as lm counts them
    )


def by_hand(job, setting, after_step=lambda step: None):
    """Fused AdamW, pinned batches, and no wait for the device except to log.

    Returns the model and the optimizer.
    """
    device, half = setting.device, HALF_TYPES.get(setting.precision)
    model = job.model().to(device)
    forward = torch.compile(model) if setting.compiled else model
    optimizer, scheduler = job.optimizer_and_scheduler(model, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=half is torch.float16)
    loader = DataLoader(job.data, job.batch_size, pin_memory=device.type == "cuda")
    for step, batch in zip(range(1, job.steps + 1), loader, strict=False):
        inputs, labels = (each.to(device, non_blocking=True) for each in batch)
        with torch.autocast(device.type, half, enabled=half is not None):
            loss = forward(inputs, labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        if step % LOG_EVERY == 0:
            print(step, loss.item())
        after_step(step)
    return model, optimizer


def save_by_hand(model, optimizer, path):
    with open(path, "wb") as file:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
        file.flush()
        os.fsync(file.fileno())


def by_hookloop(job, setting, folder, declared, *plugins):
    """Trains with the `declared` plugins and those passed in, and returns the run."""
    sections = config(job, declared, folder)
    sections["train"] |= {"device": str(setting.device), "precision": setting.precision}
    sections["train"] |= {"compile": setting.compiled}
    return hookloop.train(sections, task=Task(job, job.model()), plugins=plugins)


@attrs.frozen
class AfterStep:
    """A plugin that calls `action` with the run."""

    observer = True
    action: object

    @hookimpl
    def on_step_end(self, run):
        self.action(run)
