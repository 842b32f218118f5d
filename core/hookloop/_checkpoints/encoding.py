"""Rewrites a state as tensors and JSON values, and back, so that storage needs no pickle.

What JSON would lose (a tuple, an integer key, a NaN) becomes a one-entry dict tagged with `$`.
A value that has a form besides, such as a class of its own, is wrapped in a `Formed`.
"""

import base64
import functools
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hookloop._checkpoints.forms import (
    Formed,
    LostFormError,
    form_of,
    in_form,
    key_forms,
    plain_scalar,
)
from hookloop._distributed.shards import shard_beside
from hookloop.kit import is_sharded


def encode(value: object, where: str, owner: object = None) -> Any:
    """A copy of `value` that shares only its tensors.

    `where` names it in a message, and `owner` is the object whose state it is.
    """
    if value is None or type(value) in (bool, int, str):
        return value
    encoded = _encode_content(value, where, owner)
    try:
        form = form_of(value, owner)
    except LostFormError as error:
        return Formed(encoded, {}, (where, str(error)))
    if isinstance(value, Mapping) and _is_json_object(value):
        form |= key_forms(value)
    if type(value) is OrderedDict and (metadata := vars(value).get("_metadata")):
        form["metadata"] = _module_versions(metadata)
    return Formed(encoded, form) if form else encoded


def _module_versions(metadata: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """A module's `state_dict()` carries these, and some layers misread one that lacks them."""
    return {
        module: {key: value for key, value in facts.items() if isinstance(value, int | dict)}
        for module, facts in metadata.items()
    }


def _is_json_object(mapping: Mapping[Any, Any]) -> bool:
    has_text_keys = all(isinstance(key, str) and key[:1] != "$" for key in mapping)
    return has_text_keys and not isinstance(mapping, Counter)


def _encode_content(value: object, where: str, owner: object) -> Any:
    def inner(item: object, place: str = "") -> Any:
        return encode(item, where + place, owner)

    if isinstance(value, Tensor):
        if is_lazy(value):
            return torch.empty(0, dtype=value.dtype)
        if value.is_sparse:
            value = value.detach()  # Coalescing would change the rounding of later sums.
            return {"$sparse": [value._indices(), value._values(), list(value.shape)]}
        return value.detach()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        tag = "$ndarray" if isinstance(value, np.ndarray) else "$scalar"
        return {tag: inner(torch.from_numpy(np.array(value)))}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$float": str(value)}
    if value is None:
        return None
    if isinstance(value, int | str):
        return plain_scalar(value)
    if isinstance(value, Enum):
        return _encode_content(value.value, where, owner)
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        if _is_json_object(value):
            return {plain_scalar(key): inner(item, f"[{key!r}]") for key, item in value.items()}
        pairs = [[inner(key), inner(item, f"[{key!r}]")] for key, item in value.items()]
        return {"$counter" if isinstance(value, Counter) else "$dict": pairs}
    if isinstance(value, list | tuple | set | deque):
        items = [inner(item, f"[{index}]") for index, item in enumerate(value)]
        if isinstance(value, deque):
            return {"$deque": [items, value.maxlen]}
        if isinstance(value, list):
            return items
        return {"$set" if isinstance(value, set) else "$tuple": items}
    raise TypeError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. "
        "Give tensors, arrays, numbers and text, in lists, tuples and dicts."
    )


_TAGS: dict[str, Callable[[Any], object]] = {
    "$sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
    "$ndarray": lambda tensor: tensor.numpy(),
    "$scalar": lambda tensor: tensor.numpy()[()],
    "$float": float,
    "$bytes": base64.b64decode,
    "$counter": lambda pairs: Counter(dict(pairs)),
    "$dict": dict,
    "$deque": lambda parts: deque(*parts),
    "$set": set,
    "$tuple": tuple,
}


def decode(value: Any, like: Any = None, *, any_shape: bool = False, owner: object = None) -> Any:
    """If `like` is sharded, so are tensors of its shape, or with `any_shape` those stored so."""
    inner = functools.partial(decode, like=like, any_shape=any_shape, owner=owner)
    if isinstance(value, Formed):
        return in_form(inner(value.value), value.form, owner)
    if isinstance(value, list):
        return [inner(item) for item in value]
    if hasattr(value, "shape"):  # a tensor, or a stand-in that reads rows from storage
        is_tensor = isinstance(value, Tensor)
        fits = is_sharded(like) and (not is_tensor if any_shape else value.shape == like.shape)
        if fits and not is_sharded(value):
            return shard_beside(value, like)
        return value if is_tensor else value[:]
    if not isinstance(value, Mapping):
        return value
    decoded = {key: inner(item) for key, item in value.items()}
    tag = next(iter(decoded), None)
    return _TAGS[tag](decoded[tag]) if tag in _TAGS else decoded


def without_form(encoded: Any) -> Any:
    return encoded.value if isinstance(encoded, Formed) else encoded


def same(first: Any, second: Any) -> bool:
    """Whether two encoded values are equal, whatever their forms."""
    first, second = without_form(first), without_form(second)
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first.cpu(), second.cpu())
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    return not isinstance(first, Tensor) and not isinstance(second, Tensor) and first == second
