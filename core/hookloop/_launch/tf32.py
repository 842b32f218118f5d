"""TF32: fp32 matrix products on tensor cores, whose inputs are rounded to 10 bits of mantissa."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.backends import cuda, cudnn, mkldnn

from hookloop._config.schema import TrainOptions

logger = logging.getLogger("hookloop")


def set_tf32(allowed: bool) -> Callable[[], None]:
    """Sets it for products, convolutions and recurrent layers. Returns a function that undoes it.

    torch has an old and a new form of each setting. Writing the old one sets both, and reading it
    raises if the two disagree. So this writes the old and reads the new. The old form for products
    covers the CPU's too, and inductor reads it.
    """
    operations: list[Any] = [cuda.matmul, mkldnn.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    on_gpu, on_cpu, in_cudnn, _ = before = [operation.fp32_precision for operation in operations]
    cuda.matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    operations[1].fp32_precision = "ieee"

    def undo() -> None:
        old_form = "medium" if on_cpu == "bf16" else "high" if on_gpu == "tf32" else "highest"
        torch.set_float32_matmul_precision(old_form)
        cudnn.allow_tf32 = in_cudnn == "tf32"
        for operation, precision in zip(operations, before, strict=True):
            operation.fp32_precision = precision

    return undo


def hint_at_tf32(options: TrainOptions, model: nn.Module, device: torch.device) -> None:
    """Speaks if a GPU's tensor cores are going unused, and no one has chosen that."""
    if device.type != "cuda" or options.tf32 is not None or options.precision != "fp32":
        return
    has_tf32 = torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    uses_fp32 = any(parameter.dtype == torch.float32 for parameter in model.parameters())
    if has_tf32 and uses_fp32 and cuda.matmul.fp32_precision != "tf32":
        logger.info(
            "this GPU multiplies matrices faster with train.tf32: true, which rounds their entries "
            "to about 3 digits, or with train.precision: bf16. To keep full fp32 and hide this "
            "hint, set train.tf32: false"
        )
