"""The optimizer inside a wrapper, such as SAM's, whose state the wrapper's `state_dict` omits."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hookloop._checkpoints.members import members_of
from hookloop._checkpoints.optimizer_tensors import load_optimizer_state, optimizer_state
from hookloop.kit import leaves


def inner_states(wrapper: Optimizer, names: list[list[str]]) -> dict[str, Any]:
    """By attribute. `names` are those of the wrapper's parameters, group by group."""
    if not (inner := _inner_optimizers(wrapper)):
        return {}
    covered = _tensors_in(wrapper.state_dict())
    return {
        attribute: optimizer_state(optimizer, names)
        for attribute, optimizer in inner.items()
        if not _tensors_in(list(optimizer.state.values())) <= covered
    }


@contextmanager
def restoring_inner(
    wrapper: Optimizer, names: list[list[str]], saved: Mapping[str, Any]
) -> Iterator[None]:
    """Encloses the loading of the wrapper's own state.

    `load_state_dict` makes new groups and a new state, so what the two shared is joined again.
    Otherwise the schedule would no longer reach the inner optimizer.
    """
    inner = _inner_optimizers(wrapper)
    shared = [
        (optimizer, part)
        for optimizer in inner.values()
        for part in ("param_groups", "state")
        if getattr(optimizer, part) is getattr(wrapper, part, None)
    ]
    yield
    for attribute, state in saved.get("inner", {}).items():
        if attribute in inner:
            load_optimizer_state(inner[attribute], names, state | {"settings": saved["settings"]})
    for optimizer, part in shared:
        if getattr(optimizer, part) is not getattr(wrapper, part):
            setattr(optimizer, part, getattr(wrapper, part))


def _inner_optimizers(wrapper: Optimizer) -> dict[str, Optimizer]:
    """One with other parameters, such as a rank's share of them, is the wrapper's to save."""
    members = members_of(wrapper, Optimizer).items()
    return {name: each for name, each in members if _ids(each) == _ids(wrapper)}


def _ids(optimizer: Optimizer) -> list[int]:
    return [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]


def _tensors_in(state: object) -> set[int]:
    return {id(leaf) for _, leaf in leaves(state) if isinstance(leaf, Tensor)}
