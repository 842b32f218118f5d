"""Changes how one module is called, without a wrapper that would rename its parameters."""

import operator
from abc import ABC, abstractmethod
from typing import Any

from torch import nn


class StandInForward(ABC):
    """Owns the place of one module's `forward`, until it is removed."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._own_forward = vars(module).get("forward")
        self._forward = module.forward
        module.forward = self

    @abstractmethod
    def __call__(self, *args: object, **kwargs: object) -> object: ...

    def remove(self) -> None:
        if vars(self._module).get("forward") is self:
            del self._module.forward
            if self._own_forward is not None:
                self._module.forward = self._own_forward

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, such as an average of it, gets the plain `forward`."""
        return operator.getitem, ([self._forward], 0)
