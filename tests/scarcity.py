"""Plants out-of-memory errors in a job, as a device of some size would raise them."""

import torch

from hookloop import hookimpl
from hookloop.kit import count_samples


class Scarcity:
    """Fails a batch of more than `fits` samples at `place`, where `when(run)` holds.

    "fetch" fails on the way to the device, "midway" in the forward pass, "forward" after it, and
    "backward" once the later layers have their gradients.
    """

    def __init__(self, fits, place="forward", when=lambda run: True):
        self.fits, self.place, self.when = fits, place, when
        self.retries = []

    def _check(self, run, batch, place):
        if place == self.place and count_samples(batch) > self.fits and self.when(run):
            raise torch.OutOfMemoryError("planted")

    @hookimpl(wrapper=True)
    def fetch_batch(self, run):
        self._check(run, batch := (yield), "fetch")
        return batch

    @hookimpl(wrapper=True)
    def compute_loss(self, run, batch):
        def watch(_module, _inputs, output):
            if output.requires_grad:
                output.register_hook(lambda _: self._check(run, batch, "backward"))

        leaves = [module for module in run.model.modules() if not list(module.children())]
        with (
            leaves[0].register_forward_hook(watch),
            leaves[-2].register_forward_pre_hook(lambda *_: self._check(run, batch, "midway")),
        ):
            result = yield
        self._check(run, batch, "forward")
        return result

    @hookimpl(wrapper=True)
    def predict_batch(self, run, batch):
        result = yield
        self._check(run, batch, "forward")
        return result

    @hookimpl
    def on_retry(self, run, split, batch_size):
        self.retries.append((run.step, split, batch_size))
