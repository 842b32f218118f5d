"""The FLOP/s that one device can reach: from a table, or measured."""

import re
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import nn

from hookloop_throughput._stopwatch import synchronized_time


class _Peaks(NamedTuple):
    """TFLOP/s of dense products, summed in fp32. Data sheets often give twice this, for sparse."""

    fp32: float
    tf32: float | None
    bf16: float | None
    fp16: float


# A pattern must match the whole name, so an A10G, an H200 NVL or a MIG slice is unknown rather than
# taken for its namesake. The README names the source of each row.
_TABLE = {
    r"GB200": _Peaks(80, 1250, 2500, 2500),
    r"B200": _Peaks(75, 1125, 2250, 2250),
    r"H200|H100 80GB HBM3": _Peaks(66.9, 494.7, 989.4, 989.4),
    r"H100 NVL": _Peaks(60, 417.5, 835.5, 835.5),
    r"H100 PCIe": _Peaks(51.2, 378, 756, 756),
    r"A100-(SXM4|PCIE)-[48]0GB|A100 80GB PCIe": _Peaks(19.5, 156, 312, 312),
    r"A40": _Peaks(37.4, 74.8, 149.7, 149.7),
    r"A10": _Peaks(31.2, 62.5, 125, 125),
    r"L40S": _Peaks(91.6, 183, 362, 362),
    r"L40": _Peaks(90.5, 90.5, 181, 181),
    r"L4": _Peaks(30.3, 60, 121, 121),
    r"T4": _Peaks(8.1, None, None, 65),
    r"V100-SXM2-(16|32)GB": _Peaks(15.7, None, None, 125),
    r"V100-PCIE-(16|32)GB": _Peaks(14, None, None, 112),
    r"GeForce RTX 4090": _Peaks(82.6, 82.6, 165.2, 165.2),
    r"Instinct MI300X": _Peaks(163.4, 653.7, 1300, 1300),
}

_DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16}
_DTYPES |= {"fp16": torch.float16, "tf32": torch.float32}


def matmul_dtype(model: nn.Module, precision: str, device: torch.device) -> str:
    """The type that the model's matrix products run in: fp64, fp32, tf32, bf16 or fp16."""
    if precision != "fp32":
        return precision
    # With no autocast, it is that of the weights.
    names = (name for p in model.parameters() for name in _DTYPES if _DTYPES[name] == p.dtype)
    name = next(names, "fp32")
    if name == "fp32" and device.type == "cuda":
        has_tf32 = torch.cuda.get_device_capability(device) >= (8, 0)
        if has_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            return "tf32"
    return name


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def listed_peak(name: str, kind: str) -> float | None:
    for pattern, peaks in _TABLE.items():
        if re.fullmatch(f"(NVIDIA |Tesla |AMD )?({pattern})", name):
            tflops = peaks._asdict().get(kind)
            return tflops and tflops * 1e12
    return None


def measured_peak(device: torch.device, kind: str) -> float | None:
    """The best rate of a square matrix product. None if there is no memory for any."""
    rates = []
    with suppress(torch.OutOfMemoryError):
        for size in (256, 512, 1024, 2048, 4096, 8192):
            seconds = _time_product(size, _DTYPES[kind], device)
            rates.append(2 * size**3 / seconds)
            if seconds > 0.005:  # long enough to be at full speed, and the next takes 8 times that
                break
    if device.type == "cuda":  # these matrices are no part of the run's peak memory
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    return max(rates, default=None)


def _time_product(size: int, dtype: torch.dtype, device: torch.device) -> float:
    # Random values, as zeros draw less power and so run faster. The run's generators are not used.
    # Not every device offers a generator of one's own, so the values are drawn on the host.
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(size, size, device="cpu", generator=generator).to(device, dtype)
    product = torch.empty_like(matrix)
    times = []
    for _ in range(10):
        started = synchronized_time(device)
        torch.mm(matrix, matrix, out=product)
        times.append(synchronized_time(device) - started)
    return min(times)
