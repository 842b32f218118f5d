"""Lightning's checkpoint as a part of hookloop's, and as the start of a run."""

import copy
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hookloop import ConfigError
from hookloop.kit import is_sharded
from hookloop_lightning._backstage import Backstage
from hookloop_lightning._unstorable import Unstorable, put_back

_KEPT_ELSEWHERE = ("optimizer_states", "hyper_parameters", "hparams_type", "hparams_name")
"""Core stores the optimizers, and each launch builds the module with its hyperparameters."""


def stored_form(backstage: Backstage, unstorable: Unstorable) -> dict[str, Any]:
    """What `on_save_checkpoint` makes of a checkpoint, less what hookloop has already."""
    strategy, checkpoint = backstage.trainer.strategy, backstage.hooks.dump_checkpoint()
    offered, strategy.offered_weights = strategy.offered_weights, {}
    weights = checkpoint.pop("state_dict", {})
    rest = {k: v for k, v in checkpoint.items() if not k.endswith(_KEPT_ELSEWHERE)}
    rest["lr_schedulers"] = list(map(_plain_state, checkpoint.get("lr_schedulers", [])))
    return {
        "rest": unstorable.left_out(rest),
        "changed": {name: each for name, each in weights.items() if each is not offered.get(name)},
        "removed": [name for name in offered if name not in weights],
    }


def whole_form(
    backstage: Backstage, stored: Mapping[str, Any], late: Mapping[str, Any]
) -> dict[str, Any]:
    """Undoes `stored_form`, once core has restored all weights but the `late` ones."""
    module = backstage.module
    weights = module.state_dict() | late
    for name in stored["removed"]:
        weights.pop(name, None)
    if stored["changed"]:  # Loading them must not overwrite those that a hook has put aside.
        weights = copy.deepcopy(weights) | stored["changed"]
    optimizers = [optimizer.state_dict() for optimizer in backstage.trainer.optimizers]
    parts = {"state_dict": weights, "optimizer_states": optimizers}
    rest = put_back(stored["rest"], backstage.hooks.dump_checkpoint)
    return {"hyper_parameters": dict(module.hparams), **parts, **rest}


def _plain_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """A scheduler's `state_dict` often has all its attributes: functions, and inner schedulers."""
    kept = {k: v for k, v in state.items() if not (callable(v) or isinstance(v, Optimizer))}
    return {
        name: _plain_state(value.state_dict()) if hasattr(value, "state_dict") else value
        for name, value in kept.items()
    }


def load_scheduler(scheduler: Any, state: Mapping[str, Any]) -> None:
    inner = {name: each for name in state if hasattr(each := vars(scheduler).get(name), "step")}
    for name, each in inner.items():
        load_scheduler(each, state[name])
    scheduler.load_state_dict(scheduler.state_dict() | dict(state) | inner)


def read_ckpt(path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ConfigError(
            f"ckpt_path: {path} holds objects that could run code when they are loaded, or is no "
            f"checkpoint. If you trust it, allow them with torch.serialization.add_safe_globals "
            f"where the module is defined.\n{error}"
        ) from None
    except (OSError, RuntimeError, EOFError) as error:
        raise ConfigError(f"ckpt_path: {path} cannot be read: {error}") from None
    needed = ("state_dict", "optimizer_states", "loops")
    if missing := [
        key for key in needed if not isinstance(checkpoint, dict) or key not in checkpoint
    ]:
        raise ConfigError(
            f"ckpt_path: {path} has no '{missing[0]}', so training cannot carry on from it. To "
            "start from its weights, build the module with load_from_checkpoint."
        )
    return dict(checkpoint)


def place_of(checkpoint: Mapping[str, Any], backstage: Backstage) -> dict[str, int]:
    """The epoch, the batches of it that are done, and hookloop's step, which are `seek`'s."""
    loop, trainer = checkpoint["loops"]["fit_loop"], backstage.trainer
    batches = loop["epoch_loop.batch_progress"]
    epoch, done = loop["epoch_progress"]["current"]["started"] - 1, batches["current"]["processed"]
    if batches["is_last_batch"] or done >= trainer.num_training_batches or epoch < 0:
        epoch, done = epoch + 1, 0
    # No checkpoint has the gradient of a step that was being accumulated, so that step is redone.
    done -= done % trainer.accumulate_grad_batches
    is_automatic = backstage.module.automatic_optimization
    steps = checkpoint["global_step"] if is_automatic else batches["total"]["processed"]
    return {"epoch": epoch, "batches": done, "steps": steps}


def load_optimizer(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    optimizer.load_state_dict(dict(state))
    for parameter, moments in optimizer.state.items():
        for name, moment in moments.items() if is_sharded(parameter) else ():
            if isinstance(moment, Tensor) and moment.shape == parameter.shape:
                from torch.distributed.tensor import distribute_tensor  # It is slow to import.

                sharded: Any = parameter
                moments[name] = distribute_tensor(moment, sharded.device_mesh, sharded.placements)
