"""Finds out which ranks see the same folder, where the nodes may have a disk each."""

import secrets
from contextlib import suppress
from pathlib import Path

from hookloop._distributed.topology import Topology


def ranks_sharing(folder: Path, topology: Topology) -> tuple[int, ...]:
    """The ranks whose `folder` is this rank's, in order. Every rank must call it."""
    token = topology.broadcast(secrets.token_hex(8))
    marks = [folder / f".rank-{rank}-{token}" for rank in range(topology.rank + 1)]
    with suppress(OSError):  # The first real write there has the better message.
        folder.mkdir(parents=True, exist_ok=True)
        marks[-1].touch()
    topology.barrier()
    # The names are new, so NFS has no cached answer to give for them.
    first = next((rank for rank, mark in enumerate(marks) if mark.exists()), topology.rank)
    firsts = topology.gather(first)
    with suppress(OSError):
        marks[-1].unlink()
    topology.barrier()
    return tuple(rank for rank, theirs in enumerate(firsts) if theirs == first)
