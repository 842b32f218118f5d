"""Puts the best checkpoint's weights in the model for as long as a test set is scored."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hookloop import Run
from hookloop.kit import is_sharded
from hookloop_checkpoint._reader import kept_weights, left_out, open_state
from hookloop_checkpoint._store import CheckpointStore
from hookloop_checkpoint._tensors import StoredTensor

logger = logging.getLogger("hookloop.checkpoint")


@contextmanager
def best_swapped_in(run: Run, split: str, state: dict[str, Any] | None) -> Iterator[None]:
    """Every rank enters it with the best checkpoint's unread `state`, if there is one."""
    if state is None:
        if run.rank == 0:
            logger.warning("no checkpoint has a finite score, so '%s' gets the last weights", split)
        yield
        return
    if run.rank == 0:
        logger.info("'%s' is scored with the best checkpoint, of step %d", split, state["step"])
        _warn_of_unfrozen(run, split, state)
    stored = dict(state["model"])
    for plugin, weights in kept_weights(state).items():
        stored |= weights if plugin in run.plugins else {}  # Validation has scored these.
    current = run.model.state_dict()
    names = [
        n for n, w in stored.items() if isinstance(w, StoredTensor) and _is_set(current.get(n))
    ]
    outside = _outside_parameters(run, state)
    trained = {name: _copy_of(current[name]) for name in names}
    trained_outside = {parameter: _copy_of(parameter) for parameter in outside}
    try:
        _load(
            run,
            {name: _read_like(stored[name], current[name]) for name in names},
            {parameter: _read_like(value, parameter) for parameter, value in outside.items()},
        )
        yield
    finally:
        _load(run, trained, trained_outside)


def _warn_of_unfrozen(run: Run, split: str, best: Mapping[str, Any]) -> None:
    """The model no longer has the values of a weight that was left out then and is saved now."""
    if not (frozen := left_out(best)):
        return
    if lost := frozen - left_out(open_state(CheckpointStore(run.dir).candidates("last")[0])):
        logger.warning(
            "the best checkpoint leaves out %s, which has been unfrozen or changed since, so '%s' "
            "gets its last value. For the true score, run `hookloop eval --checkpoint best`.",
            *(min(lost), split),
        )


def _is_set(entry: object) -> bool:
    return isinstance(entry, Tensor) and not is_lazy(entry)


def _outside_parameters(run: Run, state: Mapping[str, Any]) -> dict[Tensor, StoredTensor]:
    """The trained parameters that are not in the model, which are stored by their place."""
    found = {}
    for optimizer, saved in zip(run.optimizers, state["optimizers"], strict=False):
        values = saved.get("outside", {}).get("values", {})
        for number, group in enumerate(optimizer.param_groups):
            for place, parameter in enumerate(group["params"]):
                if isinstance(value := values.get(f"group{number}.{place}"), StoredTensor):
                    found[parameter] = value
    return found


def _copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().clone() if is_sharded(tensor) else tensor.detach().to("cpu", copy=True)


def _read_like(stored: StoredTensor, target: Any) -> Tensor:
    if not is_sharded(target):
        return stored.read()
    from torch.distributed.tensor import distribute_tensor  # slow to import

    # Each rank keeps its own rows of what it has read, so nothing is sent.
    mesh, placements = target.device_mesh, target.placements
    return distribute_tensor(stored.read(), mesh, placements, src_data_rank=None).clone()


@torch.no_grad()
def _load(run: Run, weights: Mapping[str, Tensor], outside: Mapping[Tensor, Tensor]) -> None:
    run.model.load_state_dict(weights, strict=False)
    for parameter, value in outside.items():
        parameter.copy_(value)
