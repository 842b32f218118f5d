"""Starts the process group, in which the ranks find each other."""

import atexit
import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from hookloop._config.problems import ConfigError
from hookloop._distributed.network import gloo_advice, store_advice
from hookloop._distributed.topology import Topology

_TO_CONNECT = timedelta(seconds=60)
"""How long gloo may take to connect ranks that have met. It waits up to five times as long."""


def start_process_group(rank: int, size: int, device: torch.device, timeout: float) -> None:
    if size == 1 or dist.is_initialized():
        return
    # torch should time out later than the watchdog, which can tell who is stuck and where.
    patience = timedelta(seconds=2 * timeout + 60)
    store = _open_store(rank, size, patience)
    store = dist.PrefixStore(_agree_on_name(store, rank, size, timeout), store)
    with _trial_connection(store, rank, size):
        dist.init_process_group(
            _backends_for(device),
            store=store,
            rank=rank,
            world_size=size,
            timeout=patience,
        )
    # The group outlives the launch, because a sharded `run.model` needs it for as long as it lives.
    atexit.register(_destroy_group)
    if device.type == "cuda":
        _require_own_gpus(device)


def _backends_for(device: torch.device) -> str:
    """An accelerator's own, such as NCCL or XCCL, with gloo beside it for the CPU's tensors."""
    own = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    return "gloo" if own == "gloo" else f"cpu:gloo,{device.type}:{own}"


def _open_store(rank: int, size: int, patience: timedelta) -> dist.Store:
    if not 0 <= rank < size:
        raise ConfigError(
            f"RANK is {rank}, but with WORLD_SIZE={size} it runs from 0 to {size - 1}."
        )
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if not (host and port):
        raise ConfigError(
            f"RANK and WORLD_SIZE make this one of {size} ranks. Also set MASTER_ADDR to the host "
            "of rank 0, and MASTER_PORT to a free port there, the same for all ranks."
        )
    try:
        store: dist.Store = next(dist.rendezvous("env://", rank, size, timeout=patience))[0]
    except dist.DistNetworkError as error:
        error.add_note(store_advice(rank, host, port))
        raise
    return store


@contextmanager
def _trial_connection(store: dist.Store, rank: int, size: int) -> Iterator[object]:
    """With the real group's time-out, a rank that the others cannot reach would wait for hours.

    The trial stays open in the block, because another rank may not have finished its own.
    """
    try:
        trial = dist.ProcessGroupGloo(dist.PrefixStore("trial", store), rank, size, _TO_CONNECT)
    except RuntimeError as error:
        error.add_note(gloo_advice(rank))
        raise
    yield trial


def _require_own_gpus(device: torch.device) -> None:
    """NCCL cannot connect two ranks on one GPU. A rank cannot tell alone if it shares its own."""
    mine = f"{torch.cuda.get_device_properties(device).uuid} on {socket.gethostname()}"
    holders: dict[str, int] = {}
    for rank, gpu in enumerate(Topology().gather(mine)):
        if (first := holders.setdefault(gpu, rank)) != rank:
            raise ConfigError(
                f"ranks {first} and {rank} both have the GPU {gpu}. Start no more ranks "
                "on a node than it has GPUs. Give each its LOCAL_RANK, or show it only its own GPU."
            )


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
