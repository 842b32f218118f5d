"""Writes a model's settings for generation, which `save_pretrained` may refuse to."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def generation_settings_apart(model: Any, folder: Path) -> Iterator[None]:
    """Hides those settings while the block saves `model` or its config, and then writes them.

    transformers refuses to save a model if they are set in its config, as much older code does,
    or if one has no effect, such as a temperature with no sampling. That must not cost the weights.
    """
    import transformers

    misplaced = model.config._get_generation_parameters()
    settings = model.generation_config if model.can_generate() else None
    model.config.update(dict.fromkeys(misplaced))
    if settings is not None:
        model.generation_config = transformers.GenerationConfig()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        model.config.update(misplaced)
        if settings is not None:
            model.generation_config = settings
    if settings is not None:
        settings = copy.deepcopy(settings)
        vars(settings).update(misplaced)
        settings.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
