"""Warns where a stream or a loader makes its samples with the model that is being trained."""

import logging
from collections.abc import Generator
from contextlib import closing

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import get_worker_info

from hookloop._data.source import LoadedBatch

logger = logging.getLogger("hookloop")


class StalenessCheck:
    """Owns the watch on the model during a launch's first read of the training data.

    Such data is read ahead of the loop, so whatever the model makes for it is an update old.
    """

    def __init__(self, model: nn.Module) -> None:
        self.pending = True
        self._model = model

    def watch(
        self, batches: Generator[LoadedBatch, None, None]
    ) -> Generator[LoadedBatch, None, None]:
        """A worker that is forked in the first read inherits the watch."""
        self.pending, has_warned = False, False
        own = {id(module) for module in self._model.modules()}

        def note_call(module: nn.Module, _inputs: object) -> None:
            nonlocal has_warned
            if torch.compiler.is_compiling() or has_warned or id(module) not in own:
                return
            if any(parameter.requires_grad for parameter in module.parameters()):
                has_warned = True
                _warn()

        with closing(batches):
            with register_module_forward_pre_hook(note_call):
                first = next(batches, None)
            if first is not None:
                yield first
                del first
                yield from batches


def _warn() -> None:
    if (worker := get_worker_info()) is None or worker.id == 0:
        logger.warning(
            "the training data calls the model, but it is read ahead of the loop. So its samples "
            "come from earlier weights than they train, and a resume cannot repeat them. Make "
            "them in the build_rollout hook, which has each step's own weights."
        )
