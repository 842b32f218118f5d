"""Looks up what was published with a task's model: its tokenizer or processor, and its config."""

import logging
from pathlib import Path
from typing import Any

from hookloop import ConfigError
from hookloop_hf._model.quiet import quiet_loading

logger = logging.getLogger("hookloop.hf")


def held_processor(given: object, task: object) -> Any:
    """The tokenizer or processor that the task works with, if it can be seen, or else None."""
    holders = task, getattr(task, "collate", None)
    held = [getattr(each, name, None) for each in holders for name in ("processor", "tokenizer")]
    return next((each for each in (given, *held) if hasattr(each, "save_pretrained")), None)


def find_processor(given: object, task: object, source: str, revision: str | None) -> Any:
    """Returns None for a model that has none, such as one of time series."""
    if isinstance(given, str | Path):
        try:
            return _load_processor(str(given))
        except Exception as error:  # Each format's reader has its own for a damaged file.
            reason = f"{type(error).__name__}: {error}"
            raise ConfigError(f"plugins.hf.processor: {given} cannot be loaded. {reason}") from None
    if given is not None and not hasattr(given, "save_pretrained"):
        raise ConfigError(f"plugins.hf.processor: {given!r} is no name, folder or tokenizer.")
    if (held := held_processor(given, task)) is not None or not source:
        return held
    try:
        return _load_processor(source, revision=revision)
    except Exception:
        logger.info("the result will have no tokenizer, unless plugins.hf.processor names one")
        return None


def _load_processor(name: str, **options: Any) -> Any:
    import transformers

    auto: Any = transformers.AutoProcessor
    with quiet_loading():
        processor = auto.from_pretrained(name, trust_remote_code=False, **options)
    # Without its files, transformers makes up a tokenizer that has special tokens only.
    if hasattr(processor, "get_added_vocab") and len(processor) <= len(processor.get_added_vocab()):
        raise FileNotFoundError("it has no tokenizer.")
    return processor


def load_published_config(model: Any, revision: str | None) -> Any:
    """Or None. The model's own config has the type and the sizes that the task chose."""
    if not model.name_or_path:
        return None
    try:
        with quiet_loading():
            return type(model.config).from_pretrained(
                model.name_or_path, revision=revision, local_files_only=True
            )
    except (OSError, ValueError):
        return None
