"""Writes a model and its tokenizer as `from_pretrained` expects them."""

import itertools
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from hookloop import Run
from hookloop.kit import atomic_replace, is_sharded
from hookloop_hf._model import dtypes
from hookloop_hf._model.generation import generation_settings_apart
from hookloop_hf._model.loading import load_base_config
from hookloop_hf._model.options import Pretrained
from hookloop_hf._model.quiet import progress_bars, quiet_loading
from hookloop_hf._model.residual import on_published_base
from hookloop_hf._tokens.stops import write_stop_tokens

logger = logging.getLogger("hookloop.hf")

_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|(token_adapter|base_layer|original_module)\.")


@attrs.frozen(kw_only=True, eq=False)
class Result:
    """Owns what goes into a folder for `from_pretrained`."""

    model: Any
    """A `PreTrainedModel`, or peft's wrapper around one."""
    write_rest: Callable[[Path], None]
    """Writes what goes with the model, such as its tokenizer."""
    dtype: torch.dtype | None = None
    """None keeps each weight's own."""
    with_base: bool = False
    """Whether adapters need a base that was never published, which then goes beside them."""

    def weights(self, *, keep: bool = True) -> dict[str, Tensor]:
        """Under FSDP every rank must call this."""
        if self.with_base and is_adapted(self.model):
            return whole_weights(state_with_base(self.model), keep=keep)
        return whole_weights(self.model.state_dict(keep_vars=True), keep=keep)

    def save(self, weights: dict[str, Tensor], folder: Path) -> Path | None:
        """`folder` appears whole or not at all. An earlier one is moved, to the path returned."""
        with atomic_replace(folder, fsync=False, sole_writer=True) as draft:
            with progress_bars(shown=False):
                self._write_model(weights, draft)
            self.write_rest(draft)
            names = (folder.with_name(f"{folder.name}-earlier-{n}") for n in itertools.count(1))
            moved = None
            if folder.exists():
                moved = folder.rename(next(name for name in names if not name.exists()))
        return moved

    def _write_model(self, weights: dict[str, Tensor], folder: Path) -> None:
        model, adapters = self.model, None
        if is_adapted(model):
            adapters, weights = on_published_base(model, weights)
        dtype = self.dtype if self.dtype and dtypes.fits(weights, self.dtype) else None
        if dtype:
            weights = dtypes.cast(weights, dtype, model)
        if adapters is not None and not loads_adapters(model.get_base_model()):
            _write_adapters(model, adapters, weights, folder / "adapter")
            _write_merged(model.get_base_model(), base_weights(weights), dtype, folder)
            return
        if adapters is not None:
            _write_adapters(model, adapters, weights, folder)
            if not self.with_base:
                return
            model, weights = model.get_base_model(), base_weights(weights)
        with generation_settings_apart(model, folder):
            model.save_pretrained(str(folder), state_dict=weights)
            if dtype:
                dtypes.write_config(model.config, dtype, folder)


def is_adapted(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def loads_adapters(model: Any) -> bool:
    """wav2vec2 and its kin mean something else by `load_adapter`, and fail on peft's files."""
    from transformers import PreTrainedModel

    return type(model).load_adapter is PreTrainedModel.load_adapter


def state_with_base(model: Any) -> dict[str, Tensor]:
    """Goes round the hook on peft's wrapper that leaves the base out."""
    state: dict[str, Tensor] = model.base_model.state_dict(prefix="base_model.", keep_vars=True)
    return state


def base_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An adapted model's weights, without the adapters and named as they were before."""
    return {
        _PEFT_WRAPPERS.sub("", name): weight
        for name, weight in weights.items()
        if "default" not in name.split(".")
    }


def whole_weights(state: Mapping[str, Any], *, keep: bool) -> dict[str, Tensor]:
    """Joins FSDP's shards one tensor at a time, so every rank must call it."""
    weights: dict[str, Tensor] = {}
    joined: dict[Tensor, Tensor] = {}  # transformers knows tied weights by their shared memory
    for name, tensor in state.items():
        if tensor not in joined:
            whole = tensor.detach().full_tensor() if is_sharded(tensor) else tensor
            joined[tensor] = whole.detach().cpu() if keep else tensor
        weights[name] = joined[tensor]
    return weights if keep else {}


def _write_adapters(model: Any, config: Any, weights: dict[str, Tensor], folder: Path) -> None:
    in_training, model.peft_config["default"] = model.peft_config["default"], config
    try:
        # peft would ask the hub whether the embeddings were resized. Their new rows are among the
        # adapters, and the resized base goes beside them.
        model.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=False)
    finally:
        model.peft_config["default"] = in_training
    if config.use_dora:
        _rename_magnitudes(folder / "adapter_model.safetensors")


def _rename_magnitudes(file: Path) -> None:
    """transformers passes over DoRA's magnitudes as peft names them. Both read the longer name."""
    from safetensors.torch import load, save_file

    weights = load(file.read_bytes()).items()
    renamed = {re.sub(r"(magnitude_vector)$", r"\1.weight", name): each for name, each in weights}
    save_file(renamed, file, metadata={"format": "pt"})


def _write_merged(
    like: Any, base: Mapping[str, Tensor], dtype: torch.dtype | None, folder: Path
) -> None:
    """Merges the adapters in `folder` into a copy of the base, since the model may still train."""
    import peft

    copies = {name: weight.clone() for name, weight in base.items()}
    with quiet_loading():
        model = type(like).from_pretrained(
            None,
            config=like.config,
            state_dict=copies,
            dtype=dtype or like.dtype,
            use_kernels=False,
        )
        adapted = peft.PeftModel.from_pretrained(model, folder / "adapter", torch_device="cpu")
    adapted.merge_and_unload().save_pretrained(str(folder))


def write_to_run(run: Run, result: Result) -> None:
    weights = result.weights(keep=run.rank == 0)
    if run.rank == 0 and run.holds_dir():
        folder = run.dir / "hf"
        if moved := result.save(weights, folder):
            logger.info("the earlier result has moved to %s", moved)
        logger.info("the result is in %s, for from_pretrained", folder)


def causal_lm_result(model: Any, options: Pretrained, tokenizer: Any) -> Result:
    def write_rest(folder: Path) -> None:
        tokenizer.save_pretrained(str(folder))
        write_stop_tokens(model, tokenizer, folder)

    dtype, grown = dtypes.DTYPES.get(options.export_dtype), False
    if options.export_dtype == "base":
        dtype = dtypes.published_dtype(load_base_config(options))
    if options.adds_tokens:
        published = load_base_config(options).get_text_config()
        grown = model.config.get_text_config().vocab_size > published.vocab_size
    return Result(model=model, write_rest=write_rest, dtype=dtype, with_base=grown)


def write_result(run: Run, options: Pretrained, tokenizer: Any) -> None:
    write_to_run(run, causal_lm_result(run.model, options, tokenizer))
