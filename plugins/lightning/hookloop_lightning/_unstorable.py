"""Objects of the user's own classes in a checkpoint. Lightning pickles them, and hookloop does not.

They are nearly always settings, such as a fitted scaler. So they are left out, and a resume takes
those that the newly built module puts at the same places.
"""

import logging
import pickle
import zlib
from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np
from torch import Tensor, nn

from hookloop.kit import children, leaves, with_children

logger = logging.getLogger("hookloop")

_LEFT_OUT = "hookloop:left out"

Path = tuple[Any, ...]


def _parts(value: Any) -> dict[Any, Any] | None:
    if not isinstance(value, dict | list | tuple):
        return None
    has_plain_keys = not isinstance(value, dict) or all(map(_is_plain, value))
    return children(value) if has_plain_keys else None


def _is_plain(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc" or isinstance(value, str)
    if isinstance(value, set | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, Tensor | int | float | str | bytes | Enum | None)


def _replaced(value: Any, replace: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    if (parts := _parts(value)) is None:
        return replace(path, value)
    items = {key: _replaced(part, replace, (*path, key)) for key, part in parts.items()}
    return value if all(items[key] is parts[key] for key in parts) else with_children(value, items)


def _is_marker(value: object) -> bool:
    return isinstance(value, str) and value == _LEFT_OUT


class Unstorable:
    """Owns a checksum of each such object from the launch's first checkpoint, to see it change."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._first: dict[Path, int | None] = {}

    def left_out(self, checkpoint: dict[str, Any]) -> Any:
        return _replaced(checkpoint, self._leave_out)

    def _leave_out(self, path: Path, value: Any) -> Any:
        if _is_plain(value):
            return value
        is_restored = any(value is part for part in self._module.modules())
        checksum = None if is_restored else _checksum(value)
        if self._first.setdefault(path, checksum) not in (checksum, None):
            self._first[path] = None
            logger.warning(
                "checkpoint%s is a %s that changes during the training. hookloop does not pickle, "
                "so a resume starts it afresh. Save its content as tensors, numbers and text.",
                *("".join(f"[{key!r}]" for key in path), type(value).__name__),
            )
        return _LEFT_OUT


def put_back(stored: dict[str, Any], make_checkpoint: Callable[[], dict[str, Any]]) -> Any:
    if not any(_is_marker(leaf) for _, leaf in leaves(stored, split=_parts)):
        return stored
    fresh = dict(leaves(make_checkpoint(), split=_parts))
    return _replaced(stored, lambda path, leaf: fresh.get(path) if _is_marker(leaf) else leaf)


def _checksum(value: object) -> int | None:
    try:
        return zlib.crc32(pickle.dumps(value))
    except Exception:  # whatever the user's object raises
        return None
