"""Writes predictions to a file as they come, so that memory does not grow with their number."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from hookloop import ConfigError
from hookloop.kit import atomic_replace, children
from hookloop_checkpoint._tensors import DTYPE_NAMES, as_bytes, safetensors_layout

_USE_JSON = "Name a .jsonl file with -o instead."


def write_predictions(items: Iterable[Any], path: Path) -> int:
    """Returns the number of items. `path` is replaced only once all are written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_replace(path) as draft, draft.open("wb") as file:
        if path.suffix == ".safetensors":
            return _write_tensors(items, file, path.parent)
        return _write_lines(items, file)


def _write_lines(items: Iterable[Any], file: IO[bytes]) -> int:
    count = 0
    for item in items:
        file.write(json.dumps(_as_json(item), allow_nan=False).encode() + b"\n")
        count += 1
    return count


def _as_json(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if (fields := children(value)) is None:
        raise ConfigError(
            f"JSON cannot hold a {type(value).__name__}. Have predict_batch return tensors, "
            "numbers and texts, in lists and dicts."
        )
    return {str(key): _as_json(item) for key, item in fields.items()}


def _write_tensors(items: Iterable[Any], file: IO[bytes], folder: Path) -> int:
    """The header needs the number of rows, so each entry's rows wait in a file without a name."""
    count, first = 0, {}
    with ExitStack() as stack:
        rows: dict[str, IO[bytes]] = {}
        for item in items:
            tensors = _as_tensors(item)
            kinds = {name: (tuple(each.shape), each.dtype) for name, each in tensors.items()}
            if count == 0:
                first = kinds
                rows = {n: stack.enter_context(tempfile.TemporaryFile(dir=folder)) for n in kinds}
            if kinds != first:
                raise ConfigError(
                    f"safetensors needs items of one shape and type, but sample 0 has {first} and "
                    f"sample {count} has {kinds}. {_USE_JSON}"
                )
            for name, tensor in tensors.items():
                rows[name].write(as_bytes(tensor).numpy().data)
            count += 1
        stacked = {
            name: torch.empty(count, *shape, dtype=dtype, device="meta")
            for name, (shape, dtype) in first.items()
        }
        header, ordered = safetensors_layout(stacked)
        file.write(header)
        rows_of = {stacked[name]: rows[name] for name in stacked}
        for tensor in ordered:
            rows_of[tensor].seek(0)
            shutil.copyfileobj(rows_of[tensor], file)
    return count


def _as_tensors(item: Any) -> dict[str, Tensor]:
    tensors = {}
    for name, value in (item if isinstance(item, Mapping) else {"predictions": item}).items():
        try:
            tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        except (TypeError, ValueError):
            tensor = None
        if tensor is None or tensor.dtype not in DTYPE_NAMES:
            kind = getattr(value, "dtype", type(value).__name__)
            raise ConfigError(f"safetensors cannot hold '{name}', which is a {kind}. {_USE_JSON}")
        tensors[str(name)] = tensor
    return tensors
