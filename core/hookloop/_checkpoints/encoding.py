"""Rewrites a state as tensors and JSON values, and back, so that storage needs no pickle.

What JSON would lose (a tuple, an integer key, a NaN) becomes a one-entry dict tagged with `$`.
"""

import base64
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookloop._distributed.shards import shard_beside
from hookloop.kit import is_sharded


def encode(value: object, where: str) -> Any:
    """A copy of `value` that shares only its tensors. `where` names it in an error."""
    if isinstance(value, Tensor):
        if value.is_sparse:
            value = value.detach().coalesce()
            return {"$sparse": [value.indices(), value.values(), list(value.shape)]}
        return value.detach()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        tag = "$ndarray" if isinstance(value, np.ndarray) else "$scalar"
        return {tag: torch.from_numpy(np.array(value, order="C"))}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$float": str(value)}
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        is_counter = isinstance(value, Counter)
        if not is_counter and all(isinstance(key, str) and key[:1] != "$" for key in value):
            return {key: encode(item, f"{where}[{key!r}]") for key, item in value.items()}
        pairs = [[encode(k, where), encode(v, f"{where}[{k!r}]")] for k, v in value.items()]
        return {"$counter" if is_counter else "$dict": pairs}
    if isinstance(value, list | tuple | set | deque):
        items = [encode(item, f"{where}[{index}]") for index, item in enumerate(value)]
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


def decode(value: Any, like: Any = None, *, any_shape: bool = False) -> Any:
    """If `like` is sharded, so are tensors of its shape, or with `any_shape` those stored so."""
    if isinstance(value, list):
        return [decode(item, like, any_shape=any_shape) for item in value]
    if hasattr(value, "shape"):  # a tensor, or a stand-in that reads rows from storage
        is_tensor = isinstance(value, Tensor)
        fits = is_sharded(like) and (not is_tensor if any_shape else value.shape == like.shape)
        if fits and not is_sharded(value):
            return shard_beside(value, like)
        return value if is_tensor else value[:]
    if not isinstance(value, Mapping):
        return value
    decoded = {key: decode(item, like, any_shape=any_shape) for key, item in value.items()}
    tag = next(iter(decoded), None)
    return _TAGS[tag](decoded[tag]) if tag in _TAGS else decoded


def same(first: Any, second: Any) -> bool:
    """Whether two encoded values are equal."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first.cpu(), second.cpu())
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    return not isinstance(first, Tensor) and not isinstance(second, Tensor) and first == second
