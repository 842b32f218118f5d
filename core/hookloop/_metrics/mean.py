"""A value with its weight, and the reading of what `compute_loss` returns."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import attrs
from torch import Tensor


@attrs.frozen(eq=False, init=False)
class Mean:
    """`value` is a mean over `weight` things, such as the tokens of a batch that have a label.

    Means combine by their weights, so a result does not depend on how the data was batched. A
    weight of zero adds no value and no gradient, even where the value is NaN.
    """

    value: Tensor | float
    weight: Tensor | float

    def __init__(self, value: Tensor | float, weight: Tensor | float) -> None:
        # torch.compile fails on the __init__ that attrs writes for a frozen class.
        object.__setattr__(self, "value", value)
        object.__setattr__(self, "weight", weight)


LossResult = Tensor | Mean | Mapping[str, Tensor | Mean | float]


def add_to_loss(result: LossResult, term: Tensor, name: str | None = None) -> LossResult:
    """Returns what `compute_loss` returned, with `term` added to its loss.

    It is for a wrapper of that hook: `return add_to_loss((yield), penalty)`. The term gets the
    loss's weight, and with a `name` it is also logged on its own, as `train/NAME` and `val/NAME`.
    """
    check_scalar(name or "term", term)
    if result is None or (isinstance(result, Mapping) and "loss" not in result):
        return result  # An evaluation need not have a loss. In training, core refuses this.
    # A task's wrong loss gets the same error as it would without this.
    as_mean("loss", result["loss"] if isinstance(result, Mapping) else result, 1)
    entries: dict[str, Any] = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if name in entries:
        raise ValueError(f"compute_loss has returned '{name}' already. Use another name.")
    loss = entries["loss"]
    if isinstance(loss, Mean):
        entries["loss"], entry = Mean(loss.value + term, loss.weight), Mean(term, loss.weight)
        entries |= {name: entry} if name else {}
    else:
        entries["loss"] = loss + term
        entries |= {name: term} if name else {}
    return entries if name or isinstance(result, Mapping) else entries["loss"]


def check_scalar(name: str, value: object) -> None:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            shape = tuple(value.shape)
            raise ValueError(f"'{name}' must be one number, not a tensor of shape {shape}.")
    elif not isinstance(value, float | int | numbers.Real):
        raise TypeError(f"'{name}' must be a number or a tensor, not {type(value).__name__}.")


def check_weight(name: str, weight: float) -> None:
    if not 0 <= weight < math.inf:
        raise ValueError(
            f"the weight of '{name}' must be finite and not negative, but is {weight}."
        )


def as_mean(name: str, value: object, weight: float | None) -> Mean:
    """`weight` is the weight of a value that is not a `Mean`, or None if that is unknown."""
    if not isinstance(value, Mean):
        check_scalar(name, value)
        if weight is None:
            raise ValueError(
                f"'{name}' has no weight: the loader's batch does not show how many samples it "
                "has, as its fields differ in their first dimension. Return Mean(value, samples)."
            )
        return Mean(value, weight)  # type: ignore[arg-type]
    check_scalar(name, value.value)
    check_scalar(f"the weight of {name}", value.weight)
    return value


def read_result(result: object, samples: int | None, *, needs_loss: bool = True) -> dict[str, Mean]:
    if not needs_loss and (result is None or isinstance(result, Mapping)):
        return {name: as_mean(name, value, samples) for name, value in (result or {}).items()}
    if result is None:
        raise TypeError("compute_loss returned None. Return a tensor, a Mean or a mapping of them.")
    if isinstance(result, Tensor) or not isinstance(result, Mapping):
        return {"loss": as_mean("loss", result, samples)}
    return {name: as_mean(name, value, samples) for name, value in _with_loss(result).items()}


def is_bare(result: object) -> bool:
    """Whether the loss in what `compute_loss` returned has no weight of its own."""
    loss = result.get("loss") if isinstance(result, Mapping) else result
    return loss is not None and not isinstance(loss, Mean)


def is_void(result: object) -> bool:
    """Whether the loss is what a task makes of no samples: 0, NaN, or a mean of weight 0."""
    if (loss := read_result(result, 1, needs_loss=False).get("loss")) is None:
        return False
    return bool(loss.weight == 0 or loss.value == 0 or loss.value != loss.value)


def _with_loss(result: Mapping[str, Any]) -> Mapping[str, Any]:
    if "loss" not in result:
        raise ValueError(f"compute_loss returned {list(result)}, with no 'loss' among them.")
    return result
