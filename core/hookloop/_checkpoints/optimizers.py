"""The state of one optimizer and its scheduler, keyed by parameter name.

Each setting is stored twice: as it was built and as it is now. On a resume, one that is built
differently has been changed by the user and keeps its new value; any other gets the saved one.
"""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hookloop._checkpoints.encoding import decode, encode, same
from hookloop._checkpoints.optimizer_tensors import load_optimizer_state, optimizer_state
from hookloop._optim.optimizers import SPEED_OPTIONS
from hookloop._optim.rates import step_quietly
from hookloop._optim.schedules import FactorScheduler


class OptimizerState:
    """Owns the settings with which an optimizer and its scheduler were built."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, scheduler: LRScheduler | None
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self._scheduler = scheduler
        self._built = copy.deepcopy(self._settings())

    def _names(self) -> list[list[str]]:
        known: dict[Tensor, str] = {p: name for name, p in self._model.named_parameters()}
        return [
            [known.get(p, f"group{g}.{i}") for i, p in enumerate(group["params"])]
            for g, group in enumerate(self._optimizer.param_groups)
        ]

    def _settings(self) -> dict[str, Any]:
        groups = [
            {key: value for key, value in group.items() if key not in SPEED_OPTIONS}
            | {"params": names}
            for group, names in zip(self._optimizer.param_groups, self._names(), strict=True)
        ]
        scheduler = self._scheduler.state_dict() if self._scheduler else None
        return {
            "groups": encode(groups, "the optimizer's param_groups"),
            "scheduler": encode(scheduler, "the scheduler's state_dict()"),
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "class": type(self._optimizer).__name__,
            **optimizer_state(self._optimizer, self._names()),
            "settings": self._settings(),
            "built": self._built,
        }

    def restore(self, saved: Mapping[str, Any] | None, step: int) -> None:
        """With nothing `saved`, or another class's, the optimizer starts afresh at `step`."""
        if saved is not None and saved["class"] != type(self._optimizer).__name__:
            saved = None
        as_before = saved is not None and same(saved["built"], self._built)
        if saved is not None:
            if as_before:
                self._add_later_groups(saved["settings"]["groups"])
            load_optimizer_state(self._optimizer, self._names(), saved)
            self._restore_groups(saved, rates=as_before or self._scheduler is None)
        if isinstance(self._scheduler, FactorScheduler):
            self._scheduler.seek(step)
        elif self._scheduler is not None and saved is not None and as_before:
            self._scheduler.load_state_dict(decode(saved["settings"]["scheduler"]))
        elif self._scheduler is not None:
            for _ in range(step):
                step_quietly(self._scheduler)

    def _add_later_groups(self, groups: list[dict[str, Any]]) -> None:
        """Those that a plugin added in mid-run, as when it unfreezes a layer."""
        for group in decode(groups[len(self._optimizer.param_groups) :]):
            parameters = [self._model.get_parameter(name) for name in group["params"]]
            self._optimizer.add_param_group(group | {"params": parameters})

    def _restore_groups(self, saved: Mapping[str, Any], *, rates: bool) -> None:
        then, now = (dict(enumerate(side["groups"])) for side in (saved["built"], self._built))
        rows = zip(
            self._optimizer.param_groups, self._names(), saved["settings"]["groups"], strict=False
        )
        for index, (group, names, values) in enumerate(rows):
            if values["params"] != names:
                continue
            old, new = then.get(index, {}), now.get(index, {})
            for key, value in values.items():
                if key != "params" and (rates or key != "lr") and same(old.get(key), new.get(key)):
                    group[key] = decode(value)
