"""The model's part of a checkpoint: its weights, and what has been frozen or put in eval mode."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from hookloop._checkpoints.frozen import LEFT_OUT, FrozenWeights
from hookloop._checkpoints.weights import encode_weights, load_weights
from hookloop._optim.modes import OptimizerModes


class ModelState:
    """Owns the switches with which the model was built, so that only changes to them are saved.

    A switch is a parameter's `requires_grad` or a module's `training`. A plugin may change either
    in mid-run, and no `state_dict` holds them.
    """

    def __init__(self, model: nn.Module, frozen: FrozenWeights) -> None:
        self._model = model
        self._frozen = frozen
        self._as_built = self._switches()

    def weights(self) -> Any:
        return encode_weights(self._model)

    def weight_entries(self, modes: OptimizerModes) -> dict[str, Any]:
        """`model` has the weights that are scored, so every reader of a checkpoint gets those.

        Where an optimizer trains from others, they go beside it as `training_weights`.
        """
        if not modes.is_training:
            return {"model": self.without_frozen(self.weights())}
        named, switched = (
            self._model.named_parameters(remove_duplicate=False),
            set(modes.parameters()),
        )
        same = {name for name, parameter in named if parameter not in switched}
        with modes.evaluating():
            scored = copy.deepcopy({k: v for k, v in self.weights().items() if k not in same})
        weights = self.weights()
        if modes.was_left_in_eval:
            return {"model": self.without_frozen(weights)}
        stored = self.without_frozen(weights | scored)
        return {"model": stored, "training_weights": {k: weights[k] for k in scored if k in stored}}

    def without_frozen(self, weights: dict[str, Any]) -> dict[str, Any]:
        """What a checkpoint stores of `weights`. Every rank calls it."""
        return self._frozen.leave_out(weights)

    def load_weights(self, saved: Mapping[str, Any]) -> None:
        kept = self._frozen.check_left_out(saved)
        load_weights(self._model, {k: v for k, v in saved.items() if k != LEFT_OUT}, kept)

    def changed_switches(self) -> dict[str, bool]:
        return dict(sorted(self._switches().items() - self._as_built.items()))

    def load_switches(self, switches: Mapping[str, bool]) -> None:
        owners = dict(self._model.named_parameters()) | dict(self._model.named_modules())
        for key, value in switches.items():
            name, _, switch = key.rpartition(":")
            if name in owners:  # A part that is added when the training starts is not there yet.
                setattr(owners[name], switch, value)

    def _switches(self) -> dict[str, bool]:
        model = self._model
        frozen = {f"{name}:requires_grad": p.requires_grad for name, p in model.named_parameters()}
        return frozen | {f"{name}:training": part.training for name, part in model.named_modules()}
