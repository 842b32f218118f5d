"""Adds tokens to a tokenizer, and rows for them to a model's embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from hookloop_hf._model.lora import embedding_layers
from hookloop_hf._model.options import Tuning


def add_tokens(tokenizer: Any, options: Tuning) -> list[int]:
    """Returns the ids of the options' tokens. One that the tokenizer has already keeps its id."""
    from transformers import AddedToken

    known = tokenizer.get_added_vocab()
    for texts, special in ((options.add_tokens, False), (options.add_special_tokens, True)):
        # An uncased tokenizer would otherwise turn "<Tool>" into "<tool>".
        new = [AddedToken(t, normalized=False, special=special) for t in texts if t not in known]
        if new:
            tokenizer.add_tokens(new, special_tokens=special)
    texts = [*options.add_tokens, *options.add_special_tokens]
    return sorted(set(tokenizer.convert_tokens_to_ids(texts)))


@torch.no_grad()
def grow_embeddings(model: Any, ids: Sequence[int]) -> None:
    """Gives each of `ids` a row, unless the embeddings have rows to spare.

    A new row is the mean of the old ones. Its logit is then the mean of theirs, so the model's
    predictions hardly move, and every launch and rank has the same row whatever its seed.
    """
    if not ids or max(ids) < (known := len(model.get_input_embeddings().weight)):
        return
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # for any other table that the model resizes
        model.resize_token_embeddings(max(ids) + 1, mean_resizing=False)
    for weight in nn.ModuleList(embedding_layers(model).values()).parameters():
        if len(weight) == max(ids) + 1:
            weight[known:] = weight[:known].mean(0, dtype=torch.float32)
