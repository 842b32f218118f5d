"""Reads what srun and mpirun tell a process about its place. torchrun sets RANK itself."""

import os
import re
from typing import Any, NamedTuple

import torch

from hookloop._distributed.topology import Topology

# Inside a Slurm job, mpirun's processes also inherit the variables of the srun that it has used.
_VARIABLES = (
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    # SLURM_NTASKS would not do: a batch script has it too, and is only one process.
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_PORTS = range(20000, 32000)
"""These lie below the ports that Linux gives to outgoing connections."""


class Sibling(NamedTuple):
    """This process's place among those that a launcher has started together."""

    launcher: str
    rank: int
    size: int
    local_rank: int


def find_sibling() -> Sibling | None:
    for launcher, *names in _VARIABLES:
        if launcher == "srun" and "SLURM_PTY_PORT" in os.environ:
            continue  # Only one task of `srun --pty bash` has the terminal, and gets the command.
        if all(name in os.environ for name in names):
            return Sibling(launcher, *(int(os.environ[name]) for name in names))
    return None


def meeting_point(sibling: Sibling) -> tuple[str, int] | None:
    """The host and the port at which rank 0 listens, if every rank can know them."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if sibling.launcher == "srun":
        # Jobs that share a node, and steps that share a job, each need a port of their own.
        number = int(os.environ["SLURM_JOB_ID"]) + 1009 * int(os.environ["SLURM_STEP_ID"])
        host = host or _first_host(os.environ["SLURM_STEP_NODELIST"])
        port = port or str(_PORTS[number % len(_PORTS)])
    return (host, int(port)) if host and port else None


def _first_host(hosts: str) -> str:
    """Slurm writes gpu07, gpu08 and big as `gpu[07-08],big`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).split(",")[0]


def own_gpu(backend: Any = torch.cuda) -> int:
    """The number of this rank's GPU among those that it sees, which may be only its own."""
    sibling, topology = find_sibling(), Topology()
    if local_rank := os.environ.get("LOCAL_RANK"):
        number = int(local_rank)
    elif hasattr(backend, "is_initialized") and backend.is_initialized():
        number = backend.current_device()  # The script has chosen.
    elif sibling is not None and (sibling.rank, sibling.size) == (topology.rank, topology.size):
        number = sibling.local_rank
    else:
        number = topology.rank  # Launchers number the ranks node by node.
    return number % max(backend.device_count(), 1)
