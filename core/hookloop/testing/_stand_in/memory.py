"""The stand-in's tensors. Each is a plain `Tensor`, whose storage is memory of the host.

torch takes such a storage for the device's own, so only the operations here can reach the values.
"""

from typing import Any

import torch
from torch import Tensor

NAME = "stand_in"

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == NAME


def with_cpu_kernel(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the CPU's kernel on the device's tensors. That suits one that looks at no value."""
    return operation.redispatch(_CPU, *args, **kwargs)


def host_view(tensor: Tensor) -> Tensor:
    """A CPU tensor that has the same memory."""
    storage = notes_on(tensor).get("host")
    if storage is None:  # torch's older format for pickles makes tensors of bare addresses.
        storage = _storage_on(torch.device("cpu"), tensor.untyped_storage())
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def device_view(host: Tensor) -> Tensor:
    """A tensor on the device that has the same memory, and keeps it alive."""
    tensor: Tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    _point_at(tensor, host)
    return tensor


def follow(tensor: Tensor, view: Tensor) -> None:
    """Gives `tensor` the shape and memory of its host view, which an operation may have resized."""
    is_unchanged = tensor.shape == view.shape and tensor.stride() == view.stride()
    if not is_unchanged:
        _point_at(tensor, view)


def _point_at(tensor: Tensor, host: Tensor) -> None:
    storage = _device_storage(host.untyped_storage())
    layout = host.storage_offset(), host.shape, host.stride()
    with_cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset, tensor, storage, *layout)


def _device_storage(memory: torch.UntypedStorage) -> Any:
    storage = _storage_on(torch.device(NAME, 0), memory)
    vars(storage)["host"] = memory
    return storage


def _storage_on(device: torch.device, memory: torch.UntypedStorage) -> Any:
    return torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())


def new_storage(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """`UntypedStorage.__new__`, which `deepcopy` and `torch.load` call. It takes an allocator's
    place, since a back end in Python cannot have one."""
    if torch.device(kwargs.get("device") or "cpu").type == NAME:
        return _device_storage(torch.UntypedStorage(*args))
    return torch._C.StorageBase.__new__(cls, *args, **kwargs)


def notes_on(tensor: Tensor) -> dict[str, Any]:
    """What the stand-in remembers of a tensor's storage, such as that it is pinned."""
    return vars(tensor.untyped_storage())
