"""Checks a sample that was tokenized beforehand, and finds the tokens to learn."""

from typing import Any

from hookloop_hf._tokens.encoder import NO_LABEL
from hookloop_hf._tokens.records import LineError, Tokens, shown

LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def tokens_of(sample: dict[str, Any]) -> Tokens:
    ids = _numbers(sample, "input_ids")
    if min(ids, default=0) < 0:
        raise LineError(f'"input_ids" has {min(ids)}, which is no token. Mark it in "labels".')
    learnt = [True] * len(ids)
    for key in sample.keys() & LOSS_MASKS:
        learnt = [on and also for on, also in zip(learnt, _mask(sample, key), strict=True)]
    labels = _numbers(sample, "labels") if "labels" in sample else ids
    is_real = _mask(sample, "attention_mask") if "attention_mask" in sample else [True] * len(ids)
    kept = [at for at, real in enumerate(is_real) if real]
    if not kept:
        raise LineError('"input_ids" has no tokens, or only padding. Remove the sample.')
    for at in kept:
        if labels[at] not in (ids[at], NO_LABEL):
            raise LineError(
                f'"labels" has {labels[at]} at index {at}, where "input_ids" has {ids[at]}. Give '
                f"each label as its own token's id, not shifted, or as {NO_LABEL} for no loss."
            )
    return Tokens([ids[at] for at in kept], [learnt[at] and labels[at] != NO_LABEL for at in kept])


def _numbers(sample: dict[str, Any], key: str, kinds: tuple[type, ...] = (int,)) -> list[int]:
    values = sample[key]
    if not isinstance(values, list) or not {*map(type, values)} <= {*kinds}:
        raise LineError(f'"{key}" must be a flat list of whole numbers, not {shown(values)}.')
    if len(values) != len(sample["input_ids"]):
        raise LineError(
            f'"{key}" has {len(values)} values, but "input_ids" has {len(sample["input_ids"])}. '
            "Give one for each token."
        )
    return values


def _mask(sample: dict[str, Any], key: str) -> list[bool]:
    values = _numbers(sample, key, (int, bool, float))
    if others := {*values} - {0, 1}:
        raise LineError(f'"{key}" must hold only 0 and 1, not {min(others)}.')
    return [bool(value) for value in values]
