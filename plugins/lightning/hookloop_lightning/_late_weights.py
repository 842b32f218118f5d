"""Weights in a checkpoint that the newly built module has no place for yet.

Lightning loads the weights after `on_load_checkpoint`, which may resize a buffer for them. Core
loads them before it. A module may also add a part, such as a teacher, when the training starts.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import prune
from torch.utils.hooks import RemovableHandle

from hookloop import ConfigError


class LateWeights:
    """Owns those weights, which it takes out of what core loads until the module can have them."""

    def __init__(self, module: Any) -> None:
        self.waiting: dict[str, Any] = {}
        self.left_out: set[str] = set()
        """Those that the module's hooks have taken out of the checkpoint, and so do without."""
        self._module = module
        self._as_built: set[str] = set()
        self._missing: set[str] = set()
        self._hook: RemovableHandle | None = None

    def watch(self) -> None:
        """This follows the building of the model, and comes before core loads any checkpoint."""
        self._as_built = set(self._module.state_dict())
        self._hook = self._module.register_load_state_dict_pre_hook(self._set_aside)

    def stop_watching(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def added(self) -> list[str]:
        """The names of the weights that the module has gained since it was built."""
        return [name for name in self._module.state_dict() if name not in self._as_built]

    def _set_aside(self, module: nn.Module, weights: dict[str, Any], *_: object) -> None:
        _prune_as_in(weights, module)
        own = module.state_dict()
        self._missing = own.keys() - weights.keys()
        self.waiting = {name: each for name, each in weights.items() if not _fits(name, each, own)}
        for name in self.waiting:
            del weights[name]
        weights.update({name: own[name] for name in own.keys() - weights.keys()})

    def load(self, edited: Mapping[str, Any]) -> None:
        """Loads what now has its place, and over it the weights that a hook has `edited`."""
        own = self._module.state_dict() if self.waiting or edited else {}
        fitting = [name for name, each in self.waiting.items() if _fits(name, each, own)]
        if weights := {name: self.waiting.pop(name) for name in fitting} | dict(edited):
            self._module.load_state_dict(weights, strict=False)
            self._missing -= weights.keys()

    def finish(self) -> None:
        """Loads the rest, or refuses it."""
        self.load({})
        rest = {name: each for name, each in self.waiting.items() if name not in self.left_out}
        missing, self.waiting, self._missing = self._missing, {}, set()
        if not (rest or missing):
            return
        own = self._module.state_dict()
        weights = {name: each for name, each in own.items() if name not in missing} | rest
        try:  # A layer may resize itself as it loads.
            self._module.load_state_dict(weights, strict=self._module.strict_loading)
        except RuntimeError as error:
            raise ConfigError(f"the checkpoint's weights do not fit the module. {error}") from error


def _fits(name: str, weight: object, own: dict[str, Any]) -> bool:
    if name not in own:
        return False
    target = own[name]
    has_shape = isinstance(target, Tensor) and not (
        is_lazy(target) or name.endswith("_extra_state")
    )
    return not has_shape or target.shape == getattr(weight, "shape", None)


def _prune_as_in(weights: dict[str, Any], module: nn.Module) -> None:
    """Pruning, as by Lightning's ModelPruning, turns a parameter into an original and a mask."""
    for name, _ in list(module.named_parameters()):
        if name not in weights and {f"{name}_orig", f"{name}_mask"} <= weights.keys():
            path, _dot, own_name = name.rpartition(".")
            prune.identity(module.get_submodule(path), own_name)
