"""Chooses the device that `train.device` names."""

import torch

from hookloop._config.problems import suggest
from hookloop._config.tree import Node
from hookloop._distributed.launchers import own_gpu

_USUAL = ("auto", "cpu", "cuda", "mps", "xpu")


def choose_device(name: str, declared: Node, ranks: int) -> torch.device:
    """The device has its number, unless it is the CPU or MPS, and is made torch's current one."""
    name = _best_type(ranks) if name.lower() == "auto" else name
    device = parse_device(name, declared)
    if device.type == "cpu":
        return torch.device("cpu")
    if ranks > 1 and (device.index is not None or device.type == "mps"):
        own = "'auto'" if device.type == "mps" else f"'auto', '{device.type}'"
        raise declared.error(f"{ranks} ranks cannot share '{name}'. Use {own} or 'cpu'.")
    backend = getattr(torch, device.type, None)
    present = backend.device_count() if backend and hasattr(backend, "device_count") else 0
    if backend is None or (device.index or 0) >= present:
        found = f"torch {torch.__version__} finds {present} {device.type} devices here"
        raise declared.error(f"'{name}' is not available: {found}. Use 'auto' or 'cpu'.")
    if device.type == "mps":
        return device
    index = own_gpu(backend) if ranks > 1 else device.index
    if hasattr(backend, "init"):
        backend.init()
    if index is None:
        index = backend.current_device() if hasattr(backend, "current_device") else 0
    if hasattr(backend, "set_device"):
        backend.set_device(index)
    return torch.device(device.type, index)


def _best_type(ranks: int) -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.mps.is_available() and ranks == 1 else "cpu"


def parse_device(name: str, declared: Node) -> torch.device:
    """The plugins must have been imported, as one of them may add the device type to torch."""
    try:
        return torch.device(name.lower())
    except RuntimeError:
        hint = "Did you mean 'cuda'?" if "gpu" in name.lower() else suggest(name, _USUAL)
        raise declared.error(
            f"torch knows no device '{name}'. {hint} If a package adds it to torch, import that "
            "package in the task's file."
        ) from None
