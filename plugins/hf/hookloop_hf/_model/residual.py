"""Adapters that start as a part of the base, as those of PiSSA and OLoRA do.

Such a start takes `s B0 A0` out of each weight and leaves a residual. The trained layer is then
`W - s B0 A0 + s B A`, which is the published `W` with a plain adapter of twice the rank:
`[B, -B0] [A; A0]`. That adapter is the one to write, since it needs no altered base.
"""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import attrs
import torch
from torch import Tensor

from hookloop import ConfigError


@attrs.frozen(eq=False)
class _InitialAdapter:
    """One layer's `A0` and `B0`, which stay on the CPU."""

    a: Tensor
    b: Tensor


def alters_base(init: object) -> bool:
    return bool(re.fullmatch(r"olora|pissa(_niter_\d+)?", str(init)))


@contextmanager
def same_draws(init: object) -> Iterator[None]:
    """PiSSA's fast SVD is random, and no checkpoint holds the residual that it leaves."""
    with torch.random.fork_rng(devices=[], enabled=alters_base(init)):
        if alters_base(init):
            torch.default_generator.manual_seed(0)
        yield


def keep_initial_adapters(model: Any) -> None:
    if not alters_base(model.active_peft_config.init_lora_weights):
        return
    for layer in model.modules():
        if "default" in layer._modules.get("lora_A", ()):
            a, b = (half["default"].weight.detach() for half in (layer.lora_A, layer.lora_B))
            layer.initial_adapter = _InitialAdapter(a.cpu().clone(), b.cpu().clone())
    model.disable_adapter = _refuse_to_disable


def _refuse_to_disable() -> NoReturn:
    raise ConfigError(
        "disable_adapter() would not give the base model, because init_lora_weights has moved a "
        "part of the base into the adapters. Leave out that option."
    )


def on_published_base(model: Any, weights: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    """Returns peft's config and `weights` as they would be had the base not been altered.

    `weights` have the names that they have in `model`, and may include the base's.
    """
    config, weights = copy.deepcopy(model.active_peft_config), dict(weights)
    if not alters_base(config.init_lora_weights):
        return config, weights
    for name, layer in model.named_modules():
        if (initial := vars(layer).get("initial_adapter")) is None:
            continue
        a, b = f"{name}.lora_A.default.weight", f"{name}.lora_B.default.weight"
        weights[a] = torch.cat([weights[a], initial.a])
        weights[b] = torch.cat([weights[b], -initial.b], dim=1)
        if (base := f"{name}.base_layer.weight") in weights:
            taken = layer.scaling["default"] * initial.b @ initial.a
            restored = weights[base] + (taken.T if layer.fan_in_fan_out else taken)
            weights[base] = restored.to(weights[base].dtype)
    factor = 2**0.5 if config.use_rslora else 2  # keeps the scale as the rank doubles
    config.init_lora_weights = True
    config.r, config.lora_alpha = 2 * config.r, factor * config.lora_alpha
    config.rank_pattern = {key: 2 * r for key, r in config.rank_pattern.items()}
    config.alpha_pattern = {key: factor * alpha for key, alpha in config.alpha_pattern.items()}
    return config, weights
