"""A value's form: what storing it as plain tensors and JSON values would lose.

That is its class, as of a named tuple or an enum, a defaultdict's factory, and a tensor's layout
and device.
"""

import logging
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from hookloop._checkpoints.class_names import CONTAINERS, can_be_found
from hookloop._checkpoints.layouts import layout_of, with_layout
from hookloop._checkpoints.members import members_of
from hookloop.kit import is_sharded

logger = logging.getLogger("hookloop")

Form = dict[str, Any]
"""JSON values, except for the classes under "class" and "keys"."""

_BASES: tuple[type, ...] = (int, float, str, bytes, *CONTAINERS)
_PLAIN = {*_BASES, bool, type(None), Counter, np.ndarray}
_FACTORIES = {cls.__name__: cls for cls in (*_BASES, bool, Counter, OrderedDict)}


@attrs.frozen
class Formed:
    """An encoded value with its form. Storage never sees one: `FormTable` takes them apart."""

    value: Any
    form: Form
    loss: tuple[str, str] | None = None
    """Where the value is in the state, and what even its form cannot restore."""


class LostFormError(Exception):
    """A value cannot be given back as it is. The message completes "The value is ..."."""


def form_of(value: Any, owner: object) -> Form:
    """Empty for a plain value. `owner` is the object whose state `value` is part of."""
    cls = type(value)
    if cls in _PLAIN or (isinstance(value, np.generic) and value.dtype.kind in "biufc"):
        return {}
    if isinstance(value, Tensor):
        return _tensor_form(value)
    if cls is defaultdict:
        return _factory_form(value.default_factory, owner)
    if cls is not OrderedDict and not _can_be_rebuilt(value):
        raise LostFormError(f"a {cls.__name__}, which cannot be made again from its items alone")
    return {"class": cls}


def key_forms(keys: Iterable[str]) -> Form:
    """For the keys of a dict that is stored as a JSON object, such as members of a StrEnum."""
    classes = {plain_scalar(key): type(key) for key in keys if type(key) is not str}
    return {"keys": classes} if classes else {}


def plain_scalar(value: Any) -> Any:
    """A number or a text without its subclass, whose `__str__` may give something else."""
    if isinstance(value, str):
        return str.__str__(value)
    return value if isinstance(value, bool) else int(value)


def _tensor_form(tensor: Tensor) -> Form:
    if is_lazy(tensor):
        return {"lazy": True, "parameter": isinstance(tensor, nn.Parameter)}
    cls, is_parameter = type(tensor), isinstance(tensor, nn.Parameter)
    is_special = cls not in (Tensor, nn.Parameter) and not is_sharded(tensor)
    if is_special and vars(tensor):
        raise LostFormError(f"a {cls.__name__}, a tensor with attributes of its own")
    form = {
        "layout": layout_of(tensor),
        "device": tensor.device.type != "cpu" and not is_sharded(tensor) and tensor.device.type,
        "class": is_special and cls,
        "parameter": is_parameter,
        "requires_grad": tensor.is_leaf and tensor.requires_grad,
    }
    return {key: fact for key, fact in form.items() if fact}


def _factory_form(factory: Any, owner: object) -> Form:
    if factory is None or factory in _FACTORIES.values():
        return {"factory": factory and factory.__name__}
    # A lambda has no name to find it by, but its owner will have made it again by the next launch.
    for name, held in members_of(owner, defaultdict).items():
        if held.default_factory is factory:
            return {"factory_of": name}
    raise LostFormError("a defaultdict whose factory a checkpoint cannot name")


def _can_be_rebuilt(value: Any) -> bool:
    if isinstance(value, Enum):
        return True
    if not can_be_found(type(value)):
        return False
    try:
        rebuilt = _rebuild(type(value), _without_class(value))
    except Exception:  # whatever the user's constructor raises
        return False
    ours, theirs = getattr(value, "__dict__", {}), getattr(rebuilt, "__dict__", {})
    settings = [name for name, item in ours.items() if isinstance(item, int | float | str)]
    if not ours.keys() <= theirs.keys() or any(ours[name] != theirs[name] for name in settings):
        return False
    return bool(len(rebuilt) == len(value) if hasattr(value, "__len__") else rebuilt == value)


def _without_class(value: Any) -> Any:
    if isinstance(value, int | str):
        return plain_scalar(value)
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, deque):
        return deque(value, value.maxlen)
    return next(base(value) for base in _BASES if isinstance(value, base))


def _rebuild(cls: Any, plain: Any) -> Any:
    if issubclass(cls, Tensor):
        return plain.as_subclass(cls)
    if issubclass(cls, deque):
        return cls(plain, plain.maxlen)
    return cls._make(plain) if issubclass(cls, tuple) and hasattr(cls, "_make") else cls(plain)


def in_form(plain: Any, form: Form, owner: object) -> Any:
    """Returns the decoded value `plain` in its original form, or warns and returns it as it is."""
    try:
        if "keys" in form:
            classes = form["keys"]
            plain = {_as(classes[k], k) if k in classes else k: item for k, item in plain.items()}
        if isinstance(plain, Tensor):
            return _tensor_in_form(plain, form)
        if "factory" in form:
            return defaultdict(_FACTORIES.get(form["factory"]), plain)
        if "factory_of" in form:
            return defaultdict(_held_factory(form["factory_of"], owner), plain)
        value = _as(form["class"], plain) if "class" in form else plain
    except LostFormError as error:
        name = type(plain).__name__
        logger.warning("the checkpoint holds %s, so it comes back as a plain %s", error, name)
        return plain
    if "metadata" in form and isinstance(value, OrderedDict):
        vars(value)["_metadata"] = form["metadata"]
    return value


def _tensor_in_form(tensor: Tensor, form: Form) -> Tensor:
    if form.get("lazy"):
        lazy: Any = UninitializedParameter if form["parameter"] else UninitializedBuffer
        unshaped: Tensor = lazy(dtype=tensor.dtype)
        return unshaped
    if len(form.get("layout", ())) == tensor.ndim > 0:
        tensor = with_layout(tensor, form["layout"])
    if "device" in form and not is_sharded(tensor):
        tensor = tensor.to(torch.device(form["device"]))
    if "class" in form:
        tensor = _as(form["class"], tensor)
    if form.get("parameter"):
        return nn.Parameter(tensor, form.get("requires_grad", False))
    return tensor.detach().requires_grad_() if form.get("requires_grad") else tensor


def _held_factory(attribute: str, owner: object) -> Any:
    if (held := members_of(owner, defaultdict).get(attribute)) is None:
        raise LostFormError(
            f"a defaultdict whose factory is that of {type(owner).__name__}.{attribute}, which "
            "must be set in __init__ or on_run_start and is not"
        )
    return held.default_factory


def _as(cls: type, plain: Any) -> Any:
    try:
        return _rebuild(cls, plain)
    except Exception as error:  # whatever the user's constructor raises
        raise LostFormError(f"a {cls.__name__}, which refuses the saved value ({error})") from error
