"""Runs DataLoader workers that outlive a signal to the whole process group.

Schedulers and terminals signal every process of a job. A worker that died of that would take
down the step that the loop is about to finish and save.
"""

import signal
from collections.abc import Generator, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from hookloop._config.problems import ConfigError
from hookloop._data.source import Batching
from hookloop._distributed.signals import SIGNALS


def in_workers(
    dataset: Dataset[Any], batching: Batching, keys: Iterable[Any] | None = None
) -> DataLoader[Any]:
    """A loader of the items of `dataset`, untouched and in order."""
    return DataLoader(
        dataset,
        sampler=keys,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=batching.workers,
        pin_memory=batching.pin_memory,
        generator=torch.Generator().manual_seed(batching.seed),  # or it draws from the global one
    )


def _unchanged(item: Any) -> Any:
    return item


def iterate(loader: Iterable[Any]) -> Generator[Any, None, None]:
    """Closing the generator ends the workers."""
    if not isinstance(loader, DataLoader) or loader.num_workers == 0:
        yield from loader
        return
    # A child inherits the mask, so there is no instant at which a signal can reach it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        items = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield from items
    except ConfigError as error:  # torch has put the worker's traceback in the message
        raise ConfigError(str(error).rpartition("ConfigError: ")[2].strip()) from error
    finally:
        # Persistent workers too: a resumed launch could not repeat what theirs have drawn.
        loader._iterator = None
        _end(items)


def _end(items: Any) -> None:
    """torch and Python both end a stuck worker with SIGTERM, and would wait for ours for ever."""
    if hasattr(items, "_shutdown_workers"):
        items._shutdown_workers()
        for worker in items._workers:
            worker.kill()
            worker.join()
