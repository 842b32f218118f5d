"""Reads a model and its tokenizer, and writes them back as `from_pretrained` expects.

transformers takes seconds to import, so that waits until there is something to load.
"""

import itertools
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import attrs
import torch
from torch import Tensor, nn

from hookloop import ConfigError
from hookloop.kit import atomic_replace, is_sharded
from hookloop_hf._lora import Lora, adapt

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def _check_model(_task: object, _field: object, model: str | Path) -> None:
    if Path(model).is_absolute() and not Path(model, "config.json").is_file():
        raise ValueError(
            f"{model} is no folder with a config.json. Name one that save_pretrained wrote. An "
            "adapter must be merged first, by `hookloop export-hf --merge`."
        )


def _check_template(_task: object, _field: object, path: Path | None) -> None:
    if path is not None and not Path(path).is_file():
        raise ValueError(f"{path} is no file. Name one that holds a Jinja template.")


def _check_model_options(_task: object, _field: object, options: Mapping[str, Any]) -> None:
    for name in ("revision", "trust_remote_code", "dtype", "torch_dtype"):
        if name in options:
            raise ValueError(f"set task.{name.removeprefix('torch_')} in place of '{name}'.")


@attrs.define(kw_only=True, eq=False)
class Pretrained:
    """The options that make the model, which are all that an export needs."""

    model: str | Path = attrs.field(validator=_check_model)
    """A name on the Hugging Face hub, or a folder, with the model and its tokenizer."""
    revision: str | None = None
    """The branch, tag or commit on the hub. Default: `main`."""
    trust_remote_code: bool = attrs.field(default=False, metadata={"maths": False})
    """Run the Python code that comes with the model."""
    dtype: Literal["fp32", "bf16"] = "fp32"
    """The type of the model's weights. bf16 suits a frozen base, whose adapters stay in fp32."""
    model_options: dict[str, Any] = attrs.field(factory=dict, validator=_check_model_options)
    """Further keywords for `from_pretrained`, as in `{attn_implementation: eager}`."""
    lora: Lora | None = None
    """Train adapters, as in `{r: 16}`, or `{}` for the defaults. Unset, every weight trains."""
    chat_template: Path | None = attrs.field(default=None, validator=_check_template)
    """A Jinja file that replaces the tokenizer's chat template, in the result too."""


def load_config(options: Pretrained) -> Any:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    config = _load("AutoConfig", options, **options.model_options).get_text_config()
    # transformers loads these as causal models too, and their loss then falls to 0 by copying.
    masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if masked and not (config.is_encoder_decoder or getattr(config, "is_decoder", False)):
        raise ConfigError(
            f"task.model: {options.model} is an encoder, which sees the tokens that it should "
            "predict. Choose a causal model, or set task.model_options.is_decoder to true."
        )
    return config


def load_tokenizer(options: Pretrained) -> Any:
    tokenizer = _load("AutoTokenizer", options)
    # Without its files, transformers makes up a tokenizer that has special tokens only.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise ConfigError(f"task.model: {options.model} has no tokenizer. Save one beside it.")
    if options.chat_template is not None:
        try:
            tokenizer.chat_template = Path(options.chat_template).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"task.chat_template cannot be read as UTF-8: {error}") from None
    return tokenizer


def load_model(options: Pretrained) -> nn.Module:
    # With kernels from the hub, transformers would change to them at the first validation, and
    # would fail there on a device type that it does not know.
    keywords = {"use_kernels": False} | options.model_options | {"dtype": _DTYPES[options.dtype]}
    with _progress_bars(shown=sys.stderr.isatty()):
        loaded = _load("AutoModelForCausalLM", options, output_loading_info=True, **keywords)
    model: nn.Module = loaded[0]
    missing = loaded[1]["missing_keys"]
    if options.lora is None:
        return model
    if made_up := [name for name, _ in model.named_parameters() if name in missing]:
        raise ConfigError(
            f"task.model: {options.model} lacks {made_up[0]}. It would be random, and another each "
            "time that the adapters are loaded. Choose another model, or leave out task.lora."
        )
    return adapt(model, options.lora, options.revision)


def _load(loader: str, options: Pretrained, **keywords: Any) -> Any:
    import transformers

    folder = Path(options.model)
    try:
        return getattr(transformers, loader).from_pretrained(
            # An adapter names its base, and must find it from any working directory.
            str(folder.absolute() if folder.is_dir() else options.model),
            revision=options.revision,
            trust_remote_code=options.trust_remote_code,
            **keywords,
        )
    except Exception as error:  # each format's reader has its own for a damaged file
        text = str(error).strip().partition("\nModel type should be one of")[0]
        reason = f"{type(error).__name__}: {text}"
        raise ConfigError(f"task.model: {options.model} cannot be loaded. {reason}") from error


def whole_weights(model: nn.Module, *, keep: bool) -> dict[str, Tensor]:
    """Joins FSDP's shards one tensor at a time, so every rank must call it."""
    weights: dict[str, Tensor] = {}
    joined: dict[Tensor, Tensor] = {}  # transformers knows tied weights by their shared memory
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor not in joined:
            whole = tensor.detach().full_tensor() if is_sharded(tensor) else tensor
            joined[tensor] = whole.detach().cpu() if keep else tensor
        weights[name] = joined[tensor]
    return weights if keep else {}


def save(model: Any, weights: dict[str, Tensor], tokenizer: Any, folder: Path) -> Path | None:
    """`folder` appears whole or not at all. One that was there is moved, to the path returned."""
    # peft would ask the hub whether the embeddings were resized, and they never are.
    extra = {"save_embedding_layers": False} if hasattr(model, "peft_config") else {}
    with atomic_replace(folder, fsync=False, sole_writer=True) as draft:
        with _progress_bars(shown=False):
            model.save_pretrained(str(draft), state_dict=weights, **extra)
        tokenizer.save_pretrained(str(draft))
        names = (folder.with_name(f"{folder.name}-earlier-{n}") for n in itertools.count(1))
        moved = None
        if folder.exists():
            moved = folder.rename(next(name for name in names if not name.exists()))
    return moved


@contextmanager
def _progress_bars(*, shown: bool) -> Iterator[None]:
    """transformers draws its bars into logs too, and across the loop's own."""
    import transformers

    switch: Any = transformers.utils.logging
    hidden = not shown and switch.is_progress_bar_enabled()
    if hidden:
        switch.disable_progress_bar()
    try:
        yield
    finally:
        if hidden:
            switch.enable_progress_bar()
