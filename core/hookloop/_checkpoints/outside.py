"""Trained parameters that are not in the model, such as a loss's own temperature."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hookloop._checkpoints.encoding import decode, encode
from hookloop._config.problems import ConfigError
from hookloop._model.search import parameter_paths, reachable

logger = logging.getLogger("hookloop")


class OutsideParameters:
    """Owns the search for such parameters among the attributes of the task and the plugins.

    Each is stored under the name that its optimizer's state has for it, with the path at which it
    was found. The path finds it again where it was added to the optimizer in mid-run.
    """

    def __init__(self, plugins: Mapping[str, object]) -> None:
        self._plugins = plugins

    def state_dict(self, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        paths = parameter_paths(self._plugins)
        state = {
            "values": {name: parameter.detach() for name, parameter in parameters.items()},
            "paths": {name: paths[p] for name, p in parameters.items() if p in paths},
            "frozen": [name for name, p in parameters.items() if not p.requires_grad],
            "buffers": self._buffers_beside(parameters),
        }
        encoded: dict[str, Any] = encode(state, "the parameters outside the model")
        return encoded

    def find(self, name: str, state: Mapping[str, Any] | None) -> Tensor:
        path = state["paths"].get(name) if state else None
        for parameter, place in parameter_paths(self._plugins).items():
            if place == path:
                return parameter
        raise ConfigError(
            f"the run added the parameter '{path or name}' to its optimizer, and this launch has "
            "none of that name. Make it with the model, or as an attribute of the task or a "
            "plugin, before training starts."
        )

    def load_by_path(self, state: Mapping[str, Any] | None) -> None:
        """Loads the parameters in `state` where no optimizer lists them."""
        if state is not None:
            found = {path: parameter for parameter, path in parameter_paths(self._plugins).items()}
            held = {name: found[path] for name, path in state["paths"].items() if path in found}
            self.load_state_dict(held, state)

    @torch.no_grad()
    def load_state_dict(
        self, parameters: Mapping[str, Tensor], state: Mapping[str, Any] | None
    ) -> None:
        state = state or {"values": {}, "paths": {}, "buffers": {}}
        paths = parameter_paths(self._plugins)
        saved_as = {path: name for name, path in state["paths"].items()}
        for name, parameter in parameters.items():
            path = paths.get(parameter, name)
            if _fill(parameter, state["values"].get(name := saved_as.get(path, name))):
                parameter.requires_grad_(name not in state["frozen"])
            else:
                logger.warning("the checkpoint has no value for '%s', so it starts afresh", path)
        for path, buffer in self._buffers_beside(parameters).items():
            _fill(buffer, state["buffers"].get(path))

    def _buffers_beside(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A module that is trained outside the model may keep running statistics too."""
        trained = set(parameters.values())
        buffers: dict[str, Tensor] = {}
        for path, value in reachable(self._plugins):
            if isinstance(value, nn.Module) and not trained.isdisjoint(value.parameters()):
                buffers |= dict(value.named_buffers(path))
        return buffers


def _fill(tensor: Tensor, saved: Any) -> bool:
    value = decode(saved, like=tensor)
    if fits := value is not None and value.shape == tensor.shape:
        tensor.copy_(value)
    return fits
