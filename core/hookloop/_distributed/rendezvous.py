"""Starts the process group, in which the ranks find each other."""

import atexit
import secrets
import time
from datetime import timedelta

import torch
import torch.distributed as dist


def start_process_group(rank: int, size: int, device: torch.device, timeout: float) -> None:
    if size == 1 or dist.is_initialized():
        return
    # torch should time out later than the watchdog, which can tell who is stuck and where.
    patience = timedelta(seconds=2 * timeout + 60)
    store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=patience))
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=dist.PrefixStore(_agree_on_name(store, rank, size, timeout), store),
        rank=rank,
        world_size=size,
        timeout=patience,
    )
    # The group outlives the launch, because a sharded `run.model` needs it for as long as it lives.
    atexit.register(_destroy_group)


def _agree_on_name(store: dist.Store, rank: int, size: int, timeout: float) -> str:
    """Returns a name that this set of processes shares, and that no earlier set had.

    torchrun's store outlives a restart. Under an old name, a rank would read the address that a
    dead peer had left there.
    """
    mine = secrets.token_hex(8)
    store.set(f"hookloop/hello/{rank}", mine)
    deadline = time.monotonic() + max(timeout, 600)
    if rank > 0:
        name: str = store.get(f"hookloop/answer/{mine}").decode()
        store.set(f"{name}/joined/{rank}", "")
        return name
    while missing := [
        peer for peer in range(1, size) if not store.check([f"{mine}/joined/{peer}"])
    ]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank {missing[0]} has not joined the job. Has it started?")
        for key in (f"hookloop/hello/{peer}" for peer in missing):
            if store.check([key]):
                store.set(f"hookloop/answer/{store.get(key).decode()}", mine)
        time.sleep(0.01)
    return mine


def _destroy_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
