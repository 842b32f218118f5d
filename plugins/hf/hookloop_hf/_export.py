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
from hookloop_hf._model.blueprint import FOLDER, Blueprint, StoredProcessor
from hookloop_hf._model.dtypes import ExportDtype
from hookloop_hf._model.loading import load_model, load_tokenizer
from hookloop_hf._model.lora import Lora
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
    if not task.keys() >= _RELEASED_OPTIONS:
        if not (run / FOLDER).is_dir():
            raise ConfigError(
                f"{run} is no run of hf-causal-lm, or of the plugin hf with checkpoints. Name one."
            )
        return Blueprint.read(run)
    given = {name: task[name] for name in attrs.fields_dict(Pretrained) if name in task}
    try:
        lora = given.pop("lora")
        return Pretrained(**given, lora=None if lora is None else Lora(**lora))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{run / 'config.yaml'}: {error}") from None


def _result(
    run: Path, options: Pretrained | Blueprint, weights: Mapping[str, Any], *, merge: bool
) -> Result:
    if isinstance(options, Blueprint):
        model, path = options.rebuild(run), options.path
    else:
        model, path = load_model(options), ""
    _load_weights(model, weights, path and f"{path}.")
    if merge:
        # A sum in bf16 would round away what a wider result can hold.
        model = _merged(model if options.export_dtype == "trained" else model.float())
    if isinstance(options, Pretrained):
        return causal_lm_result(model, options, load_tokenizer(options))
    wrapper = {name: weights[name] for name in options.wrapper_weights if name in weights}
    return options.result(model, wrapper, StoredProcessor(run))


def _load_weights(model: Any, weights: Mapping[str, Any], prefix: str) -> None:
    own = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
    if _LEFT_OUT in weights:
        own.pop(_LEFT_OUT, None)
        own |= _left_out(model, json.loads(weights[_LEFT_OUT].numpy().tobytes()), prefix)
    try:
        model.load_state_dict(own)
    except RuntimeError as error:
        raise ConfigError(f"the checkpoint's weights do not fit the model. {error}") from None


def _left_out(model: Any, checksums: Mapping[str, int], prefix: str) -> dict[str, Tensor]:
    """The model's own weights, where a checkpoint has only their CRC-32."""
    found = {k: v for k, v in model.state_dict().items() if prefix + k in checksums}
    for name, weight in found.items():
        raw = weight.contiguous().view(-1).view(torch.uint8).numpy().data
        if zlib.crc32(raw) != checksums[prefix + name]:
            raise ConfigError(
                f"the checkpoint leaves out {name}, which was frozen then, and the run's folder "
                "no longer has those values. Export a later checkpoint."
            )
    return found


def _merged(model: Any) -> Any:
    if (head := model.get_output_embeddings()) is not None:
        ends = model.get_input_embeddings(), head
        whole = [end.weight for end in ends if hasattr(end, "modules_to_save")]
        as_one = len(whole) == 2 and whole[0] is whole[1]
        if any(hasattr(end, "base_layer") for end in ends) or (whole and not as_one):
            _untie(model.get_base_model())
    try:
        return model.merge_and_unload()
    except (RuntimeError, ValueError, NotImplementedError) as error:
        raise ConfigError(f"these adapters cannot be merged. Leave out --merge. {error}") from None


def _untie(model: Any) -> None:
    """Tied embeddings that were adapted apart can no longer be one matrix."""
    head = model.get_output_embeddings()
    head = getattr(head, "base_layer", getattr(head, "original_module", head))
    head.weight = type(head.weight)(head.weight.detach().clone())
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
