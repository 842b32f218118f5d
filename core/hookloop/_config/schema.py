"""The sections of the YAML. The config reference is generated from these docstrings."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
from attrs.validators import ge, gt, lt, optional

DEFAULT_USE = {"optimizer": "adamw", "schedule": "constant"}

_NO_MATHS = {"maths": False}


def _device_name(_options: object, _field: object, value: str) -> None:
    if not re.fullmatch(r"[a-z_][a-z0-9_]*(:[0-9]+)?", value.lower()):
        raise ValueError(f"'{value}' is no device. Write one such as auto, cpu, cuda or cuda:1.")


def _size(_options: object, _field: object, value: object) -> None:
    if isinstance(value, int) and value < 1:
        raise ValueError(f"must be 1 or more, not {value}.")


def _not_beside_auto(options: Any, _field: object, value: object) -> None:
    if value is not None and options.micro_batch_size == "auto":
        raise ValueError("'micro_batch_size: auto' sizes the batches too. Choose one of the two.")


def _interval(_options: object, _field: object, value: object) -> None:
    if isinstance(value, int) and value < 1:
        raise ValueError(
            f"must be 1 or more, not {value}. Leave it out to validate at the end only."
        )


@attrs.frozen(kw_only=True)
class RunOptions:
    """Owns the `run` section: where the run is kept, and its seed."""

    dir: Path = attrs.field(metadata=_NO_MATHS)
    """The run folder, relative to the working directory. Default: `runs/` and the config's name."""
    seed: int = attrs.field(default=0, validator=[ge(0), lt(2**32)])
    """Fixes the initial weights, the data order and every random draw."""


@attrs.frozen(kw_only=True)
class CompileOptions:
    """Owns `train.compile`, where it is more than a flag."""

    mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = (
        "default"
    )
    """The `mode` of `torch.compile`."""
    blocks: tuple[str, ...] = ()
    """The class names of the modules that are compiled one by one. Default: the whole model."""


@attrs.frozen(kw_only=True)
class TrainOptions:
    """Owns the `train` section: the run's length, its batches, and how a step is computed."""

    steps: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Train for this many steps. Of `steps`, `epochs` and `tokens`, the first reached ends it."""
    epochs: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Train for this many passes over the data."""
    tokens: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Train until the task has counted this many `tokens`, over all ranks."""
    batch_size: int = attrs.field(default=32, validator=ge(1))
    """Samples in one step, over all ranks. A loader of your own sets its own size."""
    start_batch_size: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Samples in the first step, from which the size rises linearly to `batch_size`."""
    ramp_steps: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """The steps that this rise takes. The step after them has the whole `batch_size`."""
    micro_batch_size: int | Literal["auto"] | None = attrs.field(
        default=None, validator=_size, metadata=_NO_MATHS
    )
    """Samples in one forward pass, or `auto` to shrink them as memory demands. Default: all."""
    micro_batch_tokens: int | None = attrs.field(
        default=None, validator=[_size, _not_beside_auto], metadata=_NO_MATHS
    )
    """The most tokens in one forward pass, padding included, for data with `sample_lengths`."""
    accumulate: int = attrs.field(default=1, validator=ge(1))
    """Batches in one step, for a loader of your own only."""
    shuffle: bool = True
    """Visit an indexable dataset in a new order each epoch."""
    drop_last: bool = False
    """Leave out an epoch's last step if it has fewer than `batch_size` samples."""
    workers: int = attrs.field(default=0, validator=ge(0), metadata=_NO_MATHS)
    """Processes that load data, for training and for evaluation."""
    clip_norm: float | None = attrs.field(default=None, validator=optional(gt(0)))
    """Scale the gradient down to this 2-norm where it is larger. Default: no clipping."""
    skip_nonfinite: int = attrs.field(default=0, validator=ge(0), metadata=_NO_MATHS)
    """How many steps in a row may be skipped for a non-finite loss or gradient."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The autocast type of `compute_loss`. Weights keep their own type; fp16 scales the loss."""
    tf32: bool | None = None
    """Let a GPU round fp32 products to TF32. Default: as torch, which does in convolutions only."""
    compile: bool | CompileOptions = attrs.field(default=False, metadata=_NO_MATHS)
    """Pass the model through `torch.compile`: true, or options such as `{blocks: [Block]}`."""
    device: str = attrs.field(default="auto", validator=_device_name, metadata=_NO_MATHS)
    """Any that torch knows, such as `cuda:1` or `xpu`. `auto` takes CUDA, else MPS, else `cpu`."""
    strategy: Literal["ddp", "fsdp"] = attrs.field(default="ddp", metadata=_NO_MATHS)
    """How several ranks share the model. It has no effect on one rank."""
    shard: tuple[str, ...] = attrs.field(default=(), metadata=_NO_MATHS)
    """For `fsdp`: the class names of the modules that are gathered one at a time, as blocks are."""
    shard_ranks: int | None = attrs.field(
        default=None, validator=optional(ge(1)), metadata=_NO_MATHS
    )
    """For `fsdp`: shard within groups of this many ranks, each with a copy (HSDP). Default: all."""
    gather_in_fp32: tuple[str, ...] = attrs.field(default=(), metadata=_NO_MATHS)
    """For `fsdp` in bf16 or fp16: the class names of modules whose weights all stay in fp32."""
    activation_checkpointing: tuple[str, ...] = attrs.field(default=(), metadata=_NO_MATHS)
    """The class names of modules whose activations are computed again in the backward pass."""
    meta_init: bool = False
    """Build on the meta device, and draw the weights module by module with `reset_parameters`."""
    save_frozen: bool = attrs.field(default=True, metadata=_NO_MATHS)
    """With false, checkpoints hold checksums in place of the parameters that are built frozen."""
    timeout: float = attrs.field(default=1800.0, validator=[gt(0), lt(1e8)], metadata=_NO_MATHS)
    """Seconds without progress before several ranks end the job, or a lone rank logs its stack."""
    log_every: int = attrs.field(default=10, validator=ge(1), metadata=_NO_MATHS)
    """Steps between rows of metrics. A validation, an epoch's end and the last step add a row."""


@attrs.frozen(kw_only=True)
class EvalOptions:
    """Owns the `eval` section: when to validate, and in what batches."""

    every: int | Literal["epoch"] | None = attrs.field(
        default=None, validator=_interval, metadata=_NO_MATHS
    )
    """Steps between validations, or `epoch`. There is always one after the last step."""
    at_start: bool = attrs.field(default=False, metadata=_NO_MATHS)
    """Also validate before the run's first step, as a baseline that is logged at step 0."""
    batch_size: int | None = attrs.field(
        default=None, validator=optional(ge(1)), metadata=_NO_MATHS
    )
    """Samples in one forward pass. Default: as in training."""
    max_samples: int | None = attrs.field(
        default=None, validator=optional(ge(1)), metadata=_NO_MATHS
    )
    """Score only the first so many samples of each validation set. A loader ends its last batch."""
    max_test_samples: int | None = attrs.field(
        default=None, validator=optional(ge(1)), metadata=_NO_MATHS
    )
    """The same for each test set."""


SECTION_OF = {
    **dict.fromkeys(attrs.fields_dict(EvalOptions), "eval"),
    **dict.fromkeys(attrs.fields_dict(TrainOptions), "train"),
    **dict.fromkeys(attrs.fields_dict(RunOptions), "run"),
    **dict.fromkeys(["lr", "weight_decay"], "optimizer"),
    "warmup_steps": "schedule",
}
"""Where an option that was written in another section probably belongs."""


@attrs.frozen(kw_only=True)
class Config:
    """Owns the validated config, as `run.config` offers it."""

    run: RunOptions
    train: TrainOptions
    eval: EvalOptions
    _resolved: Mapping[str, Any] = attrs.field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Every section as JSON values, with defaults filled in: what `config.yaml` holds."""
        return copy.deepcopy(dict(self._resolved))
