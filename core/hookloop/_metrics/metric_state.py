"""Reads, writes and merges the state of a torchmetrics object, without importing that package.

Its own `sync` is not used. That waits for every rank, although a rank may never have seen the
object, and it cannot merge the states that a checkpoint holds of other ranks.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hookloop._model.search import reachable
from hookloop.kit import children, map_leaves

State = list[dict[str, Any]]
"""The attributes of each metric in an object. A collection or a wrapper has several metrics."""

_UPDATES = "_update_count"


def is_metric(value: object) -> bool:
    return isinstance(value, nn.Module) and hasattr(value, "compute") and bool(_members(value))


def metrics_in(roots: Mapping[str, object]) -> dict[str, Any]:
    """The metric objects that the roots hold, each under its path."""
    modules = ((path, each) for path, each in reachable(roots) if isinstance(each, nn.Module))
    parts = (part for path, module in modules for part in module.named_modules(prefix=path))
    return {path: part for path, part in parts if is_metric(part)}


def _members(metric: nn.Module) -> list[Any]:
    return [part for part in metric.modules() if hasattr(part, "_reductions")]


def has_updates(metric: Any) -> bool:
    return any(member.update_called for member in _members(metric))


def take_state(metric: Any) -> State:
    """Returns the state, and resets the object."""
    state = [
        {name: _copy(getattr(member, name)) for name in (*member._reductions, _UPDATES)}
        for member in _members(metric)
    ]
    metric.reset()
    return state


def put_state(metric: Any, state: State | None) -> None:
    """Gives the object a copy of `state`, which its updates then leave as it is."""
    metric.reset()
    for member, values in zip(_members(metric), state, strict=True) if state else ():
        for name, value in values.items():
            setattr(member, name, _copy(value))


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return list(value) if isinstance(value, list) else value


def moved(states: Any, device: torch.device | str) -> Any:
    return map_leaves(lambda x: x.detach().to(device) if isinstance(x, Tensor) else x, states)


def beside(metric: Any, state: State) -> State:
    """`state` on the devices of the object's metrics."""
    pairs = zip(_members(metric), state, strict=True)
    return [moved(values, member.device) for member, values in pairs]


def merged(metric: Any, states: Sequence[State]) -> State:
    """Combines states by the reductions that the object has declared for several ranks."""
    if len(states) == 1:
        return states[0]
    return [
        {_UPDATES: sum(part[_UPDATES] for part in parts)}
        | {n: _reduce([part[n] for part in parts], how) for n, how in member._reductions.items()}
        for member, *parts in zip(_members(metric), *states, strict=True)
    ]


def _reduce(values: list[Any], reduction: Any) -> Any:
    if isinstance(values[0], list):
        return [item for value in values for item in value]
    if getattr(reduction, "__name__", None) == "dim_zero_cat":
        return reduction(values)
    return torch.stack(values) if reduction is None else reduction(torch.stack(values))


def computed(name: str, metric: Any, state: State) -> dict[str, float]:
    """The object's result for `state`. The parts of a dict or a vector are `NAME/KEY`."""
    members = _members(metric)
    syncs = [member._to_sync for member in members]
    put_state(metric, state)
    try:
        for member in members:
            member._to_sync = False
        return dict(_numbers(name, metric.compute()))
    except Exception as error:
        error.add_note(f"Raised while the metric '{name}' was computed.")
        raise
    finally:
        for member, sync in zip(members, syncs, strict=True):
            member._to_sync = sync
        metric.reset()


def _numbers(name: str, result: Any) -> Iterator[tuple[str, float]]:
    result = result.tolist() if isinstance(result, Tensor) else result
    if (parts := children(result)) is None:
        yield name, float(result)
    else:
        for key, part in parts.items():
            yield from _numbers(f"{name}/{key}", part)
