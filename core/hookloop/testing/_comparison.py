"""Compares the state of two runs, for `check_plugin`, `verify-resume` and users' own tests."""

import hashlib
import math
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from hookloop.kit import local_shard


def snapshot(state: Mapping[str, object]) -> dict[str, object]:
    """Records nested dicts and lists as one flat dict, whose keys are dotted paths.

    A tensor is recorded as a short text with a hash of its type, shape and bits, so the result is
    small, pickles, and stays as it is while the run goes on. Of a sharded tensor, this rank's part
    is recorded. Entries named `perf/...` are times, and are left out.
    """
    found: dict[str, object] = {}
    for keys, value in _leaves(state, ()):
        path = ".".join(keys)
        # Keys may have dots of their own, so two values can come to share a path.
        found[path] = (found[path], value) if path in found else value
    return found


def differences(
    one: Mapping[str, object], other: Mapping[str, object], ignore: Collection[str] = ()
) -> dict[str, tuple[object, object]]:
    """Returns both values for each path at which two snapshots differ, in the first one's order.

    A NaN equals a NaN. Where a snapshot lacks the path, its value is given as "absent". `ignore`
    has patterns of paths to pass over, such as `state.timer.*`.
    """
    patterns = [ignore] if isinstance(ignore, str) else ignore
    return {
        path: (one.get(path, "absent"), other.get(path, "absent"))
        for path in {**one, **other}
        if not (path in one and path in other and one[path] == other[path])
        and not any(fnmatchcase(path, pattern) for pattern in patterns)
    }


def _leaves(value: object, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not str(key).startswith("perf/"):
                yield from _leaves(item, (*keys, str(key)))
    elif isinstance(value, Tensor):
        yield keys, _describe(value)
    else:
        yield keys, "nan" if isinstance(value, float) and math.isnan(value) else value


def _describe(tensor: Tensor) -> str:
    part = local_shard(tensor).detach().cpu().to_dense().resolve_conj().resolve_neg()
    values = part.reshape(-1).clone(memory_format=torch.contiguous_format)
    digest = hashlib.sha256(f"{part.dtype} {list(part.shape)}".encode())
    if values.numel():
        digest.update(values.view(torch.uint8).numpy().data)
    start = "".join(f"{value:.7g}" for value in values[:1].tolist())
    return f"[{start}{', ...' if values.numel() > 1 else ''}] (hash {digest.hexdigest()[:12]})"
