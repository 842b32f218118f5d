"""The tokens at which a model stops generating."""

from pathlib import Path
from typing import Any


def write_stop_tokens(model: Any, tokenizer: Any, folder: Path) -> None:
    """`folder` has the saved model, which stops where its base does."""
