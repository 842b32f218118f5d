"""Settles which kernels a model uses, once for the whole launch."""

from typing import Any

import torch
from torch import nn

from hookloop import ConfigError, Run


def settle_kernels(model: nn.Module, run: Run, *, wanted: bool) -> None:
    """Gives each model that was loaded with kernels from the hub those for training, or torch's.

    transformers chooses kernels for the device and the mode of the moment, and again at each
    `train()` and `eval()`. A model is built on the CPU, so it would get the accelerator's kernels
    only at its first validation, which would then fail on a node that cannot reach the hub.
    """
    import transformers

    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and module.use_kernels:
            if wanted or module.kernel_config is not None:
                _use_hub_kernels(module, run)
            else:
                _use_torch(module)


def _use_hub_kernels(model: Any, run: Run) -> None:
    from kernels import Mode  # type: ignore[import-untyped]

    mode = Mode.TRAINING | Mode.TORCH_COMPILE if run.config.train.compile else Mode.TRAINING
    try:
        model.set_use_kernels(True, mode=mode, device_map={"": str(run.device)})
    except Exception as error:  # from the hub's client, or from a kernel's own code
        raise ConfigError(
            f"kernels from the hub cannot be loaded for {run.device}. Leave out use_kernels, or "
            f"fetch them where the hub can be reached. {type(error).__name__}: {error}"
        ) from error
    # `train()` looks at this flag alone. Its public setter would also take the kernels away.
    model._use_kernels = False


def _use_torch(model: Any) -> None:
    model._kernels_device = torch.device("cpu")  # A reset fails on a device type that is not known.
    model.use_kernels = False
