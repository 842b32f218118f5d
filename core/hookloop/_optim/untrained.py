"""Warns of parameters that get a gradient and are not trained."""

import logging

from torch import nn

logger = logging.getLogger("hookloop")


class UntrainedParameters:
    """Owns whether that warning has been given."""

    def __init__(self, model: nn.Module, *, speaks: bool) -> None:
        self._model = model
        self._due = speaks

    def check(self) -> None:
        """Between steps, a gradient that is left is one that no optimizer has used."""
        named = self._model.named_parameters() if self._due else ()
        if name := next((name for name, p in named if p.grad is not None), None):
            self._due = False
            logger.warning(
                "'%s' gets a gradient but is in no optimizer, so it is not trained. Freeze it, "
                "or pass it to add_param_group: one that was built frozen is left out.",
                name,
            )
