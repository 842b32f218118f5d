"""The plugins' part of a checkpoint: the `state_dict()` of each that has one."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hookloop._checkpoints.encoding import decode, encode
from hookloop._checkpoints.layouts import align_fused_state
from hookloop._checkpoints.members import members_of
from hookloop._plugins.registry import Registry

logger = logging.getLogger("hookloop")


class PluginStates:
    """Asks the plugins for their state, and gives it back to them. The plugins own it."""

    def __init__(self, registry: Registry, model: nn.Module) -> None:
        self._registry = registry
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for plugin in self._registry.plugins:
            if plugin.has_state:

                def ask(instance: Any = plugin.instance, name: str = plugin.name) -> None:
                    where = f"the state_dict() of '{name}'"
                    states[name] = encode(instance.state_dict(), where, instance)

                self._registry.guards.plain(plugin, "state_dict", ask)()
        return states

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        parameter = next(self._model.parameters(), None)
        stateful = {plugin.name: plugin for plugin in self._registry.plugins if plugin.has_state}
        for name, plugin in stateful.items():
            if name in states:
                instance = plugin.instance
                state = decode(states[name], like=parameter, any_shape=True, owner=instance)
                load = instance.load_state_dict
                self._registry.guards.plain(plugin, "load_state_dict", load)(state)
                # The parameters' layout may have changed, or the checkpoint may have no forms.
                for optimizer in members_of(instance, Optimizer).values():
                    align_fused_state(optimizer)
            else:
                logger.info("the checkpoint has no state for '%s', which starts afresh", name)
        for name in states.keys() - stateful.keys():
            logger.info("the checkpoint has state for '%s', which no plugin takes", name)
