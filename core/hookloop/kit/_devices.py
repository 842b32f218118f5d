"""What a device can do, found by asking it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def widest_float(device: "torch.device") -> "torch.dtype":
    """`torch.float64`, or `torch.float32` on a device that has no float64, such as MPS."""
    import torch

    if device.type not in ("cpu", "cuda"):
        try:
            torch.ones(1, dtype=torch.float64, device=device)
        except (TypeError, RuntimeError):
            return torch.float32
    return torch.float64


def can_pin(device: "torch.device") -> bool:
    """Whether the back end has pinned memory, from which it copies while the host goes on."""
    import torch

    if device.type in ("cpu", "mps"):  # MPS shares the host's memory.
        return False
    try:
        torch.empty(1, device="cpu").pin_memory()
    except RuntimeError:
        return False
    return True
