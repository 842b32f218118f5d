"""What trials and options are called.

A trial's name follows from its values. So it finds its own `remote` prefix again even when the
sweep's folder is lost, and never another trial's.
"""

import hashlib
import json
import re
from collections.abc import Collection

from hookloop_sweep._record import SEED, Point

_LONGEST = 80


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def short_keys(keys: Collection[str]) -> dict[str, str]:
    """`lr` for `optimizer.lr`: as few of each key's last parts as tell it from the others."""
    found = {}
    for key in keys:
        parts = key.removesuffix(".use").split(".")
        ends = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        others = [f".{other.removesuffix('.use')}" for other in keys if other != key]
        found[key] = next((e for e in ends if not any(o.endswith(f".{e}") for o in others)), key)
    return found


def spelt(point: Point) -> str:
    names = short_keys(point)
    return " ".join(f"{names[key]}={text}" for key, text in point.items())


def grid_name(point: Point) -> str:
    """As in `lr=1e-4_seed=0`. If that is too long or has other symbols, it ends in a hash."""
    names = short_keys(point)
    whole = "_".join(f"{names[key]}={text}" for key, text in point.items())
    safe = re.sub(r"[^a-zA-Z0-9_.=-]+", "-", whole).replace("=-", "=").replace("-_", "_")
    is_plain = re.fullmatch(r"[a-zA-Z0-9_.=-]+", whole) and len(whole) <= _LONGEST
    return whole if is_plain else f"{safe[: _LONGEST - 7].strip('.-')}-{digest(point)[:6]}"


def drawn_name(number: int, setting: Point, seed: Point) -> str:
    """As in `017-3fa9c2_seed=0`, for a search's setting of that number."""
    return f"{number:03}-{digest(setting)[:6]}" + (f"_{grid_name(seed)}" if SEED in seed else "")
