"""Nested values in one safetensors file, with their structure as JSON in its header. No pickle."""

import enum
import functools
import json
import sys
from collections import deque, namedtuple
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import attrs
import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from hookloop.kit import atomic_replace
from hookloop_debug._nested import Ancestors, split_batch


def save(path: Path, value: object, device: torch.device) -> list[str]:
    """Returns what could not be stored, and will load as None."""
    writer = _Encoder(device)
    structure = json.dumps(writer.encode(value, ""))
    with atomic_replace(path, fsync=False, sole_writer=True) as draft:
        save_file(writer.tensors, draft, {"structure": structure})
    return writer.lost


def load(path: Path, device: torch.device) -> Any:
    """Tensors that were on the run's device come back on `device`."""
    with safe_open(path, "pt") as file:
        structure = json.loads(file.metadata()["structure"])
        return _decode(structure, functools.cache(file.get_tensor), device)


@attrs.define
class _Encoder:
    """Turns a nested value into JSON, and owns the tensors that the JSON refers to by name."""

    device: torch.device
    tensors: dict[str, Tensor] = attrs.field(factory=dict)
    lost: list[str] = attrs.field(factory=list)
    _names: dict[object, tuple[str, Tensor]] = attrs.field(factory=dict)
    _storages: set[int] = attrs.field(factory=set)

    def encode(self, value: Any, path: str, within: Ancestors = ()) -> Any:
        """A JSON scalar, or a list of a tag and its arguments."""

        def each(pairs: Any) -> list[Any]:
            prefix, around = path and f"{path}.", (*within, id(value))
            return [self.encode(item, f"{prefix}{key}", around) for key, item in pairs]

        if id(value) in within:
            return self._record_unstorable(value, path)
        cls = f"{type(value).__module__}:{type(value).__qualname__}"
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufUSO":
            if value.dtype.kind in "USO":
                return ["array", self.encode(value.tolist(), path), value.dtype.str]
            return ["numpy", self._add(torch.from_numpy(np.array(value, order="C")), path)]
        if isinstance(value, enum.Enum):
            return ["enum", cls, self.encode(value.value, path)]
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        if isinstance(value, PurePath):
            return ["path", str(value)]
        if isinstance(value, Mapping):
            return ["mapping", cls, each(enumerate(value)), each(value.items())]
        if isinstance(value, deque):
            return ["deque", each(enumerate(value)), value.maxlen]
        for kind in (list, tuple, set):
            if isinstance(value, kind) and not hasattr(value, "_fields"):
                return [kind.__name__, each(enumerate(value))]
        if (items := split_batch(value)) is not None:
            tag = "named" if isinstance(value, tuple) else "record"
            return [tag, cls, list(items), each(items.items())]
        return self._record_unstorable(value, path)

    def _record_unstorable(self, value: object, path: str) -> Any:
        self.lost.append(f"{path} ({type(value).__name__})")

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        value = tensor.detach()
        if value.is_nested:
            return ["nested", self.encode(value.unbind(), path), value.layout == torch.jagged]
        if value.layout != torch.strided:
            value = value.to_sparse_coo().coalesce()
            parts = self.encode([value.indices(), value.values()], path)
            return ["sparse", parts, list(value.shape)]
        if value.is_complex():
            return ["complex", self.encode(torch.view_as_real(value.resolve_conj()), path)]
        return ["tensor", self._add(value, path), value.device == self.device, tensor.requires_grad]

    def _add(self, tensor: Tensor, name: str) -> str:
        view = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if view not in self._names:  # tied weights are stored once
            while name in self.tensors:
                name += "'"
            host = tensor.cpu().contiguous()
            storage = host.untyped_storage()
            if storage.data_ptr() in self._storages or storage.nbytes() != host.nbytes:
                host = host.clone()  # safetensors refuses tensors that share memory
            self._storages.add(host.untyped_storage().data_ptr())
            self.tensors[name] = host
            # The tensor is kept alive, so that no other tensor gets its address.
            self._names[view] = name, tensor
        return self._names[view][0]


def _decode(value: Any, read: Callable[[str], Tensor], device: torch.device) -> Any:
    def one(item: Any) -> Any:
        return _decode(item, read, device)

    match value:
        case ["tensor", name, on_device, requires_grad]:
            return read(name).to(device if on_device else "cpu").requires_grad_(requires_grad)
        case ["nested", parts, jagged]:
            layout = torch.jagged if jagged else torch.strided
            return torch.nested.nested_tensor(list(one(parts)), layout=layout)
        case ["sparse", parts, shape]:
            indices, values = one(parts)
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        case ["complex", pairs]:
            return torch.view_as_complex(one(pairs))
        case ["numpy", name]:
            return read(name).numpy()[()]
        case ["array", items, dtype]:
            return np.array(one(items), dtype)
        case ["enum", name, item]:
            cls = _find_class(name)
            return cls(one(item)) if cls and issubclass(cls, enum.Enum) else one(item)
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["path", text]:
            return Path(text)
        case ["deque", items, limit]:
            return deque(map(one, items), limit)
        case ["list" | "tuple" | "set" as tag, items]:
            return {"list": list, "tuple": tuple, "set": set}[tag](map(one, items))
        case [tag, name, keys, items]:
            pairs = dict(zip(map(one, keys), map(one, items), strict=True))
            return _container(tag, _find_class(name), pairs)
    return value


def _find_class(name: str) -> Any:
    """Among the modules that the task has imported: reading a file imports nothing."""
    module, _, qualified = name.partition(":")
    found: object = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None


def _container(tag: str, cls: Any, items: dict[Any, Any]) -> object:
    """A class that cannot be found, such as a function's own, gets a stand-in with its fields."""
    if tag == "mapping":
        try:
            return cls(items) if cls and issubclass(cls, Mapping) else items
        # Some mappings, such as a defaultdict, take other arguments.
        except TypeError:
            return items
    if tag == "named":
        same = getattr(cls, "_fields", None) == tuple(items)
        cls = cls if same else namedtuple("Batch", items, rename=True)
        return cls._make(items.values())
    if cls is None or cls is SimpleNamespace:
        return SimpleNamespace(**items)
    record = object.__new__(cls)  # its converters and checks have run already
    for name, item in items.items():
        object.__setattr__(record, name, item)
    return record
