"""Reads a model and its tokenizer.

transformers takes seconds to import, so that waits until there is something to load.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hookloop import ConfigError
from hookloop_hf._model.deferred import DeferredWeights
from hookloop_hf._model.dtypes import DTYPES
from hookloop_hf._model.frozen_base import checksum_of
from hookloop_hf._model.lora import adapt
from hookloop_hf._model.options import Pretrained
from hookloop_hf._model.quiet import progress_bars
from hookloop_hf._model.vocabulary import add_tokens, grow_embeddings


def load_config(options: Pretrained) -> Any:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    config = load_base_config(options).get_text_config()
    # transformers loads these as causal models too, and their loss then falls to 0 by copying.
    masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if masked and not (config.is_encoder_decoder or getattr(config, "is_decoder", False)):
        raise ConfigError(
            f"task.model: {options.model} is an encoder, which sees the tokens that it should "
            "predict. Choose a causal model, or set task.model_options.is_decoder to true."
        )
    if ids := _added_ids(options):
        config.vocab_size = max(config.vocab_size, max(ids) + 1)
    return config


def load_base_config(options: Pretrained) -> Any:
    """The config as it was published, with `model_options` but with no added tokens."""
    return _load("AutoConfig", options, **options.model_options)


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
    add_tokens(tokenizer, options)
    return tokenizer


def load_model(options: Pretrained) -> nn.Module:
    model = load_base(options)
    return _prepared(model, options, checksum_of(model.parameters() if options.lora else ()))


def load_model_to_shard(options: Pretrained) -> tuple[nn.Module, Callable[[], None]]:
    """The model without most of its weights, and what reads those into it once it is sharded."""
    vocab_size = load_base_config(options).get_text_config().vocab_size
    weights = DeferredWeights(lambda: load_base(options), vocab_size)
    base, checksum = weights.later() if options.lora else (), checksum_of(())
    if options.lora:
        # peft makes copies of these modules, so they must have their weights by then.
        ends, named = options.lora.modules_to_save, weights.model.named_modules()
        copied = {
            part for name, each in named if name.endswith(tuple(ends)) for part in each.modules()
        }
        weights.fill(only=copied.__contains__)

    def fill() -> None:
        weights.fill()
        checksum.copy_(checksum_of(base))

    return _prepared(weights.model, options, checksum), fill


def _prepared(model: nn.Module, options: Pretrained, checksum: Tensor) -> nn.Module:
    """`model` with its added tokens and its adapters."""
    grow_embeddings(model, ids := _added_ids(options))
    if options.lora is None:
        return model
    adapted = adapt(
        model,
        options.lora,
        checksum,
        token_ids=ids,
        task_type="CAUSAL_LM",
        revision=options.revision,
    )
    # The base model was loaded in eval mode, but peft's wrapper around it is in training mode.
    return adapted.train()


def load_base(options: Pretrained) -> nn.Module:
    """The model as it was published. Its kernels are the hub's only if the user asks for them."""
    keywords = {"use_kernels": False} | options.model_options | {"dtype": DTYPES[options.dtype]}
    with progress_bars(shown=sys.stderr.isatty()):
        loaded = _load("AutoModelForCausalLM", options, output_loading_info=True, **keywords)
    model: nn.Module = loaded[0]
    made_up = [name for name, _ in model.named_parameters() if name in loaded[1]["missing_keys"]]
    if made_up and options.lora is not None:
        raise ConfigError(
            f"task.model: {options.model} lacks {made_up[0]}. It would be random, and another each "
            "time that the adapters are loaded. Choose another model, or leave out task.lora."
        )
    return model


def _added_ids(options: Pretrained) -> list[int]:
    return add_tokens(load_tokenizer(options), options) if options.adds_tokens else []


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
