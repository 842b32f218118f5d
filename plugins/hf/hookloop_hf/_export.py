"""`hookloop export-hf`."""

import argparse
import json
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import attrs
import torch
from torch import Tensor

from hookloop import ConfigError
from hookloop.kit import read_config
from hookloop_hf._model.blueprint import FOLDER, Blueprint, StoredProcessor, frozen_wrapper_weights
from hookloop_hf._model.dtypes import ExportDtype
from hookloop_hf._model.loading import load_model, load_tokenizer
from hookloop_hf._model.lora import Lora
from hookloop_hf._model.merging import merge_adapters
from hookloop_hf._model.options import Pretrained
from hookloop_hf._model.saving import Result, causal_lm_result

_RELEASED_OPTIONS = {"model", "revision", "dtype", "model_options", "lora", "chat_template"}
"""Every config.yaml of hf-causal-lm has these. One of an earlier version lacks some others."""
_LEFT_OUT = "hookloop:left_out"
"""The entry by which a checkpoint says that it does not hold the frozen weights."""


def export_hf(argv: list[str]) -> int | None:
    """Write a checkpoint of a Hugging Face model as a folder for from_pretrained."""
    parser = argparse.ArgumentParser("hookloop export-hf", description=export_hf.__doc__)
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder")
    parser.add_argument("output", metavar="FOLDER", type=Path, help="a new folder")
    parser.add_argument(
        "--checkpoint", metavar="last|best|STEP|FILE", default="last",
        help="FILE is one that `hookloop export` wrote. Default: last",
    )  # fmt: skip
    parser.add_argument(
        "--merge", action="store_true", help="fold the adapters into a model that needs no peft"
    )
    parser.add_argument(
        "--dtype", choices=get_args(ExportDtype),
        help="base is the one in which the model was published. Default: the run's export_dtype",
    )  # fmt: skip
    args = parser.parse_args(argv)
    options = _options_of(args.run)
    if args.dtype:
        options = attrs.evolve(options, export_dtype=args.dtype)
    if args.output.exists():
        raise ConfigError(f"{args.output} exists. Name a new folder.")
    if args.merge and options.lora is None:
        raise ConfigError(f"{args.run} trained the whole model. Leave out --merge.")
    try:
        from hookloop_checkpoint import CheckpointError, load
    except ImportError:
        raise ConfigError("reading a checkpoint takes hookloop-checkpoint. Install it.") from None

    which = args.checkpoint.removeprefix("step-")
    try:
        if which in ("last", "best") or which.isdecimal():
            state = load(args.run, int(which) if which.isdecimal() else which)
        else:
            state = load(args.checkpoint)
        result = _result(args.run, options, state["model"], merge=args.merge)
        result.save(result.weights(), args.output)
    except (CheckpointError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    what = f"step {state['step']}" if "step" in state else args.checkpoint
    print(f"Wrote the model of {what} to {args.output}.")
    for name, own in state.get("rank", {}).get("plugins", {}).items():
        if isinstance(own, dict) and isinstance(own.get("weights"), dict) and own["weights"]:
            print(
                f"These are the trained weights. For those of '{name}', give --checkpoint the file "
                f"that `hookloop export --weights {name}` writes."
            )
    return None


def _options_of(run: Path) -> Pretrained | Blueprint:
    """From the run's folder alone, so that an export needs none of the data."""
    try:
        task = read_config(run).get("task", {})
    except (OSError, ConfigError):
        raise ConfigError(f"{run} has no config.yaml. Name a run folder.") from None
    if (run / FOLDER).is_dir():
        return Blueprint.read(run)
    if not task.keys() >= _RELEASED_OPTIONS:
        raise ConfigError(
            f"{run} is no run of hf-causal-lm, or of the plugin hf with checkpoints. Name one."
        )
    given = {name: task[name] for name in attrs.fields_dict(Pretrained) if name in task}
    try:
        lora = given.pop("lora")
        return Pretrained(**given, lora=None if lora is None else Lora(**lora))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{run / 'config.yaml'}: {error}") from None


def _result(
    run: Path, options: Pretrained | Blueprint, saved: Mapping[str, Any], *, merge: bool
) -> Result:
    if isinstance(options, Blueprint):
        model, prefix = options.rebuild(run), options.path and f"{options.path}."
        known = model.state_dict(prefix=prefix) | frozen_wrapper_weights(run)
    else:
        model, prefix = load_model(options), ""
        known = model.state_dict()
    weights = _with_left_out(saved, known)
    own = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
    try:
        model.load_state_dict(own)
    except RuntimeError as error:
        raise ConfigError(
            f"the checkpoint's weights do not fit the model that its config describes. {error}"
        ) from None
    if merge:
        # A sum in bf16 would round away what a wider result can hold.
        model = merge_adapters(model if options.export_dtype == "trained" else model.float())
    if isinstance(options, Pretrained):
        return causal_lm_result(model, options, load_tokenizer(options))
    wrapper = {name: weights[name] for name in options.wrapper_weights if name in weights}
    return options.result(model, wrapper, StoredProcessor(run))


def _with_left_out(saved: Mapping[str, Any], known: Mapping[str, Tensor]) -> dict[str, Any]:
    """Takes from `known` the frozen weights of which a checkpoint has only the CRC-32."""
    weights = dict(saved)
    if _LEFT_OUT not in weights:
        return weights
    checksums = json.loads(weights.pop(_LEFT_OUT).numpy().tobytes())
    for name in filter(known.__contains__, checksums):
        raw = known[name].contiguous().view(-1).view(torch.uint8).numpy().data
        if zlib.crc32(raw) != checksums[name]:
            raise ConfigError(
                f"the checkpoint leaves out {name}, which was frozen then, and the run's folder "
                "no longer has those values. Export a later checkpoint."
            )
        weights[name] = known[name]
    return weights
