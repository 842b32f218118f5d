"""Lets a model that one launch has adapted in place serve the next one in the same process.

That is the usual way from Python: `hookloop.train` and then `hookloop.evaluate`, with one model.
"""

import gc
from typing import Any

from torch import nn

from hookloop import ConfigError
from hookloop_hf._model.blueprint import Blueprint

_BLUEPRINT = "_hookloop_blueprint"
_WRAPPER = "_hookloop_wrapper"


def remember(task: object, model: nn.Module, adapted: nn.Module, blueprint: Blueprint) -> None:
    vars(adapted)[_BLUEPRINT] = blueprint
    # This makes a cycle, which would keep a model that nobody holds from going with its run.
    held = [*gc.get_referents(task), *getattr(task, "__dict__", {}).values()]
    if any(each is model for each in held):
        vars(model)[_WRAPPER] = adapted


def recall(found: Any) -> tuple[Blueprint, Any] | None:
    """Returns how an earlier launch adapted `found`, and peft's wrapper, or None if it is plain."""
    if not hasattr(found, "peft_config"):
        vars(found).pop(_WRAPPER, None)  # Its adapters have been merged.
        return None
    adapted = vars(found).get(_WRAPPER, found)
    if _BLUEPRINT not in vars(adapted):
        raise ConfigError(
            "plugins.hf: the task's model has peft's adapters already. Have build_model load the "
            "plain model, and give their options in plugins.hf.lora. To start from trained "
            "adapters, merge them first, as `hookloop export-hf --merge` does."
        )
    return vars(adapted)[_BLUEPRINT], adapted
