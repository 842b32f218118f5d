"""Shares the machine's devices and cores among the trials that run at once."""

import logging
import os

import torch

logger = logging.getLogger("hookloop.sweep")


def slot_variables(parallel: int, ranks: int, device: str) -> list[dict[str, str]]:
    """For each trial that may run at once, the variables that give it its part of the machine.

    `device` is the trials' `train.device`. One with a number, such as `cuda:1`, is left as it is.
    """
    if parallel == 1:
        return [{}]
    threads = max(1, torch.get_num_threads() // (parallel * ranks))
    shared = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads)}
    variable, devices = _visible_devices(device.lower())
    if len(devices) < ranks:  # A trial that has too few devices says so itself.
        return [shared] * parallel
    if len(devices) < parallel * ranks:
        logger.warning(
            "%d trials at a time need %d devices to have their own, and this machine shows %d. "
            "Trials will share a device and its memory.",
            *(parallel, parallel * ranks, len(devices)),
        )
    groups = [devices[first : first + ranks] for first in range(0, len(devices) - ranks + 1, ranks)]
    return [shared | {variable: ",".join(groups[slot % len(groups)])} for slot in range(parallel)]


def _visible_devices(device: str) -> tuple[str, list[str]]:
    """The variable that hides devices from a process, and what it calls each visible one."""
    if device in ("auto", "cuda"):
        is_hip = "HIP_VISIBLE_DEVICES" in os.environ
        variable, count = (
            f"{'HIP' if is_hip else 'CUDA'}_VISIBLE_DEVICES",
            torch.cuda.device_count(),
        )
    elif device == "xpu":
        variable, count = "ZE_AFFINITY_MASK", torch.xpu.device_count()
    else:
        return "", []
    listed = os.environ.get(variable)
    names = [name.strip() for name in listed.split(",")] if listed else map(str, range(count))
    return variable, list(names)[:count]
