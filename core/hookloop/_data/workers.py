"""Runs DataLoader workers that outlive a signal to the whole process group.

Schedulers and terminals signal every process of a job. A worker that died of that would take
down the step that the loop is about to finish and save.
"""

import functools
import multiprocessing
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from hookloop._config.problems import ConfigError
from hookloop._data.source import Batching
from hookloop._data.worker_process import WORKERS, WorkerContext, init_worker

_MOST_LOADERS = 1000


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
    with ExitStack() as stack:
        for each in (loader, *_held_by(loader)):
            if isinstance(each, DataLoader) and getattr(each, "num_workers", 0) > 0:
                stack.enter_context(_with_own_workers(each))
        if isinstance(loader, DataLoader) and loader.num_workers > 0:
            yield from _from_workers(loader)
        else:
            yield from loader


def _held_by(loader: object) -> Iterator[object]:
    """A prefetcher holds a DataLoader, and a mixer a list of them, to start when it sees fit."""
    for value in getattr(loader, "__dict__", {}).values():
        yield from value[:_MOST_LOADERS] if type(value) is list else [value]


@contextmanager
def _with_own_workers(loader: DataLoader[Any]) -> Iterator[None]:
    context, init = loader.multiprocessing_context, loader.worker_init_fn
    method = (context or multiprocessing).get_start_method()
    # Two splits may share the loader, and a library such as loky has a start method of its own.
    if isinstance(context, WorkerContext) or method not in WORKERS:
        yield
        return
    loader.multiprocessing_context = WorkerContext(method)
    loader.worker_init_fn = functools.partial(init_worker, init)
    try:
        yield
    finally:
        loader.multiprocessing_context, loader.worker_init_fn = context, init


def _from_workers(loader: DataLoader[Any]) -> Iterator[Any]:
    items = iter(loader)
    workers = getattr(items, "_workers", ())
    try:
        yield from items
    except ConfigError as error:  # torch has put the worker's traceback in the message
        raise ConfigError(str(error).rpartition("ConfigError: ")[2].strip()) from error
    except (SystemExit, KeyboardInterrupt):
        for worker in workers:  # They may be stuck, and torch would wait five seconds for each.
            worker.terminate()
        raise
    finally:
        # Persistent workers too: a resumed launch could not repeat what theirs have drawn.
        loader._iterator = None
        if hasattr(items, "_shutdown_workers"):
            items._shutdown_workers()
        for worker in workers:  # One that is stuck and holds the GIL has not heard the request.
            worker.kill()
            worker.join()
