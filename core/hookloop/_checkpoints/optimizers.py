"""The state of one optimizer and its scheduler, keyed by parameter name.

Each setting is stored twice: as it was built and as it is now. On a resume, one that is built
differently has been changed by the user and keeps its new value; any other gets the saved one.
"""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from hookloop._checkpoints.encoding import decode, encode, same
from hookloop._checkpoints.inner_optimizers import inner_states, restoring_inner
from hookloop._checkpoints.optimizer_tensors import load_optimizer_state, optimizer_state
from hookloop._checkpoints.outside import OutsideParameters
from hookloop._optim.optimizers import SPEED_OPTIONS
from hookloop._optim.schedules import FactorScheduler
from hookloop._optim.scheduling import Joining, Schedule

_EXTRAS = ("outside", "joined", "written", "by_epoch", "inner")
"""The entries that are stored only where they hold something."""
_OF_ANY_OPTIMIZER = ("name", "lr", "initial_lr")
"""The settings of a group that keep their meaning under another class of optimizer."""


class OptimizerState:
    """Owns the settings with which an optimizer and its scheduler were built."""

    def __init__(self, model: nn.Module, schedule: Schedule, outside: OutsideParameters) -> None:
        self._model = model
        self._schedule = schedule
        self._optimizer = schedule.optimizer
        self._outside = outside
        self._built = copy.deepcopy(self._settings())

    def _names(self) -> list[list[str]]:
        known: dict[Tensor, str] = {p: name for name, p in self._model.named_parameters()}
        return [
            [known.get(p, f"group{g}.{i}") for i, p in enumerate(group["params"])]
            for g, group in enumerate(self._optimizer.param_groups)
        ]

    def _outside_parameters(self) -> dict[str, Tensor]:
        inside = set(self._model.parameters())
        return {
            name: parameter
            for group, names in zip(self._optimizer.param_groups, self._names(), strict=True)
            for name, parameter in zip(names, group["params"], strict=True)
            if parameter not in inside
        }

    def _settings(self) -> dict[str, Any]:
        groups = [
            {key: value for key, value in group.items() if key not in SPEED_OPTIONS}
            | {"params": names}
            for group, names in zip(self._optimizer.param_groups, self._names(), strict=True)
        ]
        scheduler = self._schedule.scheduler
        return {
            "groups": encode(groups, "the optimizer's param_groups"),
            "scheduler": encode(
                scheduler and scheduler.state_dict(), "the scheduler's state_dict()"
            ),
        }

    def state_dict(self) -> dict[str, Any]:
        outside, schedule = self._outside_parameters(), self._schedule
        extras = {
            "outside": outside and self._outside.state_dict(outside),
            "joined": [list(joining) for joining in schedule.joinings],
            "written": schedule.written()
            if isinstance(schedule.scheduler, FactorScheduler)
            else [],
            "by_epoch": schedule.clock.interval == "epoch",
            "inner": inner_states(self._optimizer, self._names()),
        }
        return {
            "class": type(self._optimizer).__name__,
            **optimizer_state(self._optimizer, self._names()),
            "settings": self._settings(),
            "built": self._built,
            **{key: value for key, value in extras.items() if value},
        }

    def restore(self, saved: Mapping[str, Any] | None, *, changed: bool) -> None:
        """With nothing `saved`, or another class's, the optimizer starts afresh.

        `changed` says that the run's length or its maths is not what it was.
        """
        if saved is None:
            self._schedule.lay_out()
            self._schedule.note_rates()
            return
        same_class = saved["class"] == type(self._optimizer).__name__
        self._add_later_parameters(saved, same_class=same_class)
        if outside := self._outside_parameters():
            self._outside.load_state_dict(outside, saved.get("outside"))
        if same_class:
            own = {key: value for key, value in saved.items() if key not in _EXTRAS}
            with restoring_inner(self._optimizer, self._names(), saved):
                load_optimizer_state(self._optimizer, self._names(), own)
        settings = self._settings_to_restore(saved, same_class=same_class)
        rates = {index: values.pop("lr") for index, values in settings.items() if "lr" in values}
        for index, values in settings.items():
            self._optimizer.param_groups[index].update(values)
        self._restore_rates(saved, rates, changed=changed or not same_class)

    def _add_later_parameters(self, saved: Mapping[str, Any], *, same_class: bool) -> None:
        """Puts back what a plugin added in mid-run, as when it unfroze a layer."""
        optimizer, built = self._optimizer, saved["built"]["groups"]
        inside = dict(self._model.named_parameters())
        taken = {p for group in optimizer.param_groups for p in group["params"]}

        def free(names: list[str]) -> list[Tensor]:
            outside = saved.get("outside")
            found = (inside[n] if n in inside else self._outside.find(n, outside) for n in names)
            return [parameter for parameter in found if parameter not in taken]

        groups, joined = (
            decode(saved["settings"]["groups"]),
            dict(enumerate(saved.get("joined", []))),
        )
        for then, now, group in zip(built, groups, optimizer.param_groups, strict=False):
            group["params"] += free(now["params"][len(then["params"]) :])
        for number, group in enumerate(groups[len(built) :]):
            if parameters := free(group["params"]):
                kept = {k: v for k, v in group.items() if same_class or k in _OF_ANY_OPTIMIZER}
                optimizer.add_param_group(kept | {"params": parameters})
                if number in joined:
                    self._schedule.joinings.append(Joining(*joined[number]))

    def _settings_to_restore(
        self, saved: Mapping[str, Any], *, same_class: bool
    ) -> dict[int, dict[str, Any]]:
        """For each group that was built as before: the saved settings that are still wanted."""
        pairs = zip(saved["built"]["groups"], self._built["groups"], strict=False)
        return {
            index: {
                key: decode(value)
                for key, value in saved["settings"]["groups"][index].items()
                if key != "params"
                and (same_class or key in _OF_ANY_OPTIMIZER)
                and same(then.get(key), now.get(key))
            }
            for index, (then, now) in enumerate(pairs)
            if then["params"] == now["params"]
        }

    def _restore_rates(
        self, saved: Mapping[str, Any], rates: Mapping[int, Any], *, changed: bool
    ) -> None:
        """`rates` has the saved rate of each group whose base rate the user has not changed."""
        schedule, groups = self._schedule, self._optimizer.param_groups
        scheduler, built = schedule.scheduler, self._built
        carries_on = scheduler is None or (
            not isinstance(scheduler, FactorScheduler)
            and len(rates) == len(built["groups"]) == len(saved["built"]["groups"])
            and same(saved["built"]["scheduler"], built["scheduler"])
            and saved.get("by_epoch", False) == (schedule.clock.interval == "epoch")
            and (not changed or schedule.is_all_in_state())
        )
        if carries_on:
            for index, rate in rates.items():
                groups[index]["lr"] = rate
            if scheduler is not None:
                scheduler.load_state_dict(decode(saved["settings"]["scheduler"]))
        else:
            schedule.lay_out()
        schedule.note_rates()
        # A rate that was written by hand after the last step has not been used yet.
        later = dict(enumerate(decode(saved["settings"]["groups"])))
        for index in saved.get("written", ()):
            if index in rates or len(built["groups"]) <= index < len(groups):
                groups[index]["lr"] = later[index]["lr"]
