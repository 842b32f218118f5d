"""Finds the samples that version 0.1 gave to the model in another way, for a run that it began."""

from typing import Any

from hookloop_hf._data.samples import SourceDataset
from hookloop_hf._tokens.calls import without_nulls
from hookloop_hf._tokens.encoder import NO_LABEL
from hookloop_hf._tokens.records import Chat, LineError
from hookloop_hf._tokens.rendering import render


def is_corrected(samples: SourceDataset, index: int, tokenizer: Any) -> bool:
    """Version 0.1 gave the template a row as it was, and knew no stop token but the EOS."""
    row, record, tokens = samples.row(index), samples.record(index), samples.uncut(index)
    if not isinstance(record, Chat):
        return bool(tokens.ids[-1] != tokenizer.eos_token_id)
    given = row.get("messages") or [*row.get("prompt", ()), *row.get("completion", ())]
    if len(given) != len(record.messages):
        return True
    context = 0 if row.get("messages") else len(row["prompt"])
    learnt = [m for m in given[context:] if m.get("role") == "assistant" and m.get("weight") != 0]
    messages = [{"content": ""} | without_nulls(message) for message in given]
    try:
        text = render(tokenizer, messages, row.get("tools"))
    except LineError:
        return True
    return (
        len(learnt) != len(record.turns)
        or tokens.ids != tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        or any(b not in (a, NO_LABEL) for a, b in zip(tokens.ids, tokens.labels, strict=True))
    )
