"""The network between the nodes: which interface gloo uses, and what to try if it fails."""

import os
import socket

import torch.distributed as dist

_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


def follow_nccl_interface() -> None:
    """Has gloo use the interface that NCCL has been given, unless gloo has been given one too.

    Left alone, gloo takes the address of the host's name, which is often that of the loopback.
    """
    if (setting := os.environ.get(_NCCL)) and not os.environ.get(_GLOO):
        names = [name for _, name in socket.if_nameindex()]
        if name := next(filter(_has_address, interfaces_meant(setting, names)), None):
            os.environ[_GLOO] = name


def interfaces_meant(setting: str, names: list[str]) -> list[str]:
    """NCCL takes a list of prefixes. A leading `^` excludes them, and `=` asks for whole names."""
    excludes, setting = setting.startswith("^"), setting.removeprefix("^")
    is_exact, wanted = setting.startswith("="), setting.removeprefix("=").split(",")

    def is_listed(name: str) -> bool:
        return name in wanted if is_exact else name.startswith(tuple(filter(None, wanted)))

    meant = [name for name in names if is_listed(name) != excludes]
    return sorted(meant, key=lambda name: name in ("lo", "lo0"))  # No other node can reach these.


def _has_address(interface: str) -> bool:
    try:
        dist.ProcessGroupGloo.create_device(interface=interface)
    except RuntimeError:
        return False
    return True


def store_advice(rank: int, host: str, port: int | str) -> str:
    if rank == 0:
        return f"rank 0 cannot open port {port} on {host}. If it is taken, set MASTER_PORT."
    return (
        f"rank {rank} on {socket.gethostname()} cannot reach rank 0 at {host}:{port}. Check that "
        "rank 0 has started, that this node can reach it by that name (MASTER_ADDR), and that no "
        "firewall closes the port (MASTER_PORT)."
    )


def gloo_advice(rank: int) -> str:
    host = socket.gethostname()
    if interface := os.environ.get(_GLOO):
        used = f"the interface {interface}"
    else:
        used = f"the address of the name {host}, which may be that of the loopback"
    usable = [name for _, name in socket.if_nameindex() if _has_address(name)]
    return (
        f"rank {rank} has found the other ranks, but gloo cannot connect it to them through "
        f"{used}. On each node, set {_GLOO} to the interface that leads to the other nodes. "
        f"{host} has: {', '.join(usable)}."
    )
