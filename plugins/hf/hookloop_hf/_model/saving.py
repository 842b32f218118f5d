"""Writes a model and its tokenizer as `from_pretrained` expects them."""

import itertools
import logging
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hookloop import Run
from hookloop.kit import atomic_replace, is_sharded
from hookloop_hf._model.loading import progress_bars
from hookloop_hf._model.options import Pretrained
from hookloop_hf._tokens.stops import write_stop_tokens

logger = logging.getLogger("hookloop.hf")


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
        with progress_bars(shown=False):
            model.save_pretrained(str(draft), state_dict=weights, **extra)
        tokenizer.save_pretrained(str(draft))
        write_stop_tokens(model, tokenizer, draft)
        names = (folder.with_name(f"{folder.name}-earlier-{n}") for n in itertools.count(1))
        moved = None
        if folder.exists():
            moved = folder.rename(next(name for name in names if not name.exists()))
    return moved


def write_result(run: Run, options: Pretrained, tokenizer: Any) -> None:
    weights = whole_weights(run.model, keep=run.rank == 0)
    if run.rank == 0 and run.holds_dir():
        folder = run.dir / "hf"
        if moved := save(run.model, weights, tokenizer, folder):
            logger.info("the earlier result has moved to %s", moved)
        logger.info("the result is in %s, for from_pretrained", folder)
