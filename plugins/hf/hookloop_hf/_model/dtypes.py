"""The type in which a model's weights are written."""

import copy
import logging
import re
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

logger = logging.getLogger("hookloop.hf")

ExportDtype = Literal["trained", "base", "fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def published_dtype(config: Any) -> torch.dtype:
    """A config that names no type is older than models in half precision."""
    return config.dtype or config.get_text_config().dtype or torch.float32


def fits(weights: dict[str, Tensor], dtype: torch.dtype) -> bool:
    """Warns if a weight is too large for `dtype`, in which it would become infinite."""
    for name, weight in weights.items():
        if weight.is_floating_point() and (weight.to(dtype).isinf() & weight.isfinite()).any():
            logger.warning(
                "%s is too large for %s, so the weights are written as they were trained. "
                "Choose bf16, which has the range of fp32.",
                *(name, dtype),
            )
            return False
    return True


def cast(weights: dict[str, Tensor], dtype: torch.dtype, model: Any) -> dict[str, Tensor]:
    """Weights that `from_pretrained` would load in fp32 all the same are not rounded."""
    exempt = set(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        exempt |= set(model._keep_in_fp32_modules or ())
    done: dict[Tensor, Tensor] = {}  # Tied weights stay one tensor.
    for name, weight in weights.items():
        if weight not in done:
            stays = not weight.is_floating_point() or any(re.search(e, name) for e in exempt)
            done[weight] = weight if stays else weight.to(dtype)
    return {name: done[weight] for name, weight in weights.items()}


def write_config(config: Any, dtype: torch.dtype, folder: Path) -> None:
    """`save_pretrained` records the type of the live model, whatever weights it is given."""
    config = copy.deepcopy(config)
    _set_dtype(config, dtype)
    config.save_pretrained(folder)


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _set_dtype(part, dtype)
