"""`hookloop export-hf`."""

import argparse
import sys
from pathlib import Path
from typing import Any

import attrs

from hookloop import ConfigError
from hookloop.kit import read_config
from hookloop_hf._model.loading import load_model, load_tokenizer
from hookloop_hf._model.lora import Lora
from hookloop_hf._model.options import Pretrained
from hookloop_hf._model.saving import save, whole_weights


def export_hf(argv: list[str]) -> int | None:
    """Write a checkpoint of an hf-causal-lm run as a folder for from_pretrained."""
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
    args = parser.parse_args(argv)
    options = _options_of(args.run)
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
        model = _restored(options, state["model"], merge=args.merge)
        save(model, whole_weights(model, keep=True), load_tokenizer(options), args.output)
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


def _options_of(run: Path) -> Pretrained:
    """From the run's config.yaml alone, so that an export needs none of the data."""
    try:
        task = read_config(run)["task"]
        given = {name: task[name] for name in attrs.fields_dict(Pretrained)}
    except (OSError, ConfigError, KeyError, TypeError):
        raise ConfigError(f"{run} has no config.yaml of an hf-causal-lm run. Name one.") from None
    try:
        lora = given.pop("lora")
        return Pretrained(**given, lora=lora and Lora(**lora))
    except ValueError as error:
        raise ConfigError(f"{run / 'config.yaml'}: {error}") from None


def _restored(options: Pretrained, weights: dict[str, Any], *, merge: bool) -> Any:
    model: Any = load_model(options)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise ConfigError(f"the checkpoint's weights do not fit the model. {error}") from None
    if not merge:
        return model
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if any(hasattr(end, "base_layer") or hasattr(end, "modules_to_save") for end in ends):
        _untie(model.get_base_model())
    return model.merge_and_unload()


def _untie(model: Any) -> None:
    """Tied embeddings that were adapted apart can no longer be one matrix."""
    head = model.get_output_embeddings()
    head = getattr(head, "base_layer", getattr(head, "original_module", head))
    head.weight = type(head.weight)(head.weight.detach().clone())
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
