"""The model's part of a checkpoint: its weights, and what has been frozen or put in eval mode."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from hookloop._checkpoints.weights import encode_weights, load_weights
from hookloop._optim.modes import OptimizerModes


class ModelState:
    """Owns the switches with which the model was built, so that only changes to them are saved.

    A switch is a parameter's `requires_grad` or a module's `training`. A plugin may change either
    in mid-run, and no `state_dict` holds them.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built = self._switches()

    def weights(self) -> Any:
        return encode_weights(self._model)

    def weight_entries(self, modes: OptimizerModes) -> dict[str, Any]:
        """`model` has the weights that are scored, so every reader of a checkpoint gets those.

        Where an optimizer trains from others, they go beside it as `training_weights`.
        """
        if not modes.is_training:
            return {"model": self.weights()}
        named, switched = (
            self._model.named_parameters(remove_duplicate=False),
            set(modes.parameters()),
        )
        same = {name for name, parameter in named if parameter not in switched}
        with modes.evaluating():
            scored = copy.deepcopy({k: v for k, v in self.weights().items() if k not in same})
        weights = self.weights()
        if modes.was_left_in_eval:
            return {"model": weights}
        return {"model": weights | scored, "training_weights": {k: weights[k] for k in scored}}

    def load_weights(self, saved: Mapping[str, Any]) -> None:
        load_weights(self._model, saved)

    def changed_switches(self) -> dict[str, bool]:
        return dict(sorted(self._switches().items() - self._as_built.items()))

    def load_switches(self, switches: Mapping[str, bool]) -> None:
        owners = dict(self._model.named_parameters()) | dict(self._model.named_modules())
        for key, value in switches.items():
            name, _, switch = key.rpartition(":")
            setattr(owners[name], switch, value)

    def _switches(self) -> dict[str, bool]:
        model = self._model
        frozen = {f"{name}:requires_grad": p.requires_grad for name, p in model.named_parameters()}
        return frozen | {f"{name}:training": part.training for name, part in model.named_modules()}
