"""The ranks of a launch, and their collectives. With a single rank, nothing is sent."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hookloop._config.problems import ConfigError
from hookloop._distributed.maximum import maximum_over_ranks

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")
U = TypeVar("U")
Operation = Literal["sum", "min", "max"]


class Topology:
    """Owns this process's place among the ranks, and which share of the data that gives it."""

    def __init__(self) -> None:
        self.rank, self.size = _place_in_job()
        self._extra_group: Any = None
        """A gloo group for messages, where the default group cannot carry CPU tensors."""
        self._mesh_groups: list[Any] = []
        """Under HSDP: this rank's group of replicas, and its group of shards."""

    @property
    def data_rank(self) -> int:
        """The number of this rank's share of each step. Data order and draws follow from it."""
        return self.rank

    @property
    def data_size(self) -> int:
        """The number of shares into which each step is cut."""
        return self.size

    @property
    def has_replicas(self) -> bool:
        """Whether `mesh` has made several rows."""
        return bool(self._mesh_groups)

    def act_as(self, rank: int) -> None:
        """Lets a single process pose as one rank of a larger job, to repeat that rank's work."""
        assert self.size == 1
        self.rank = rank

    def require_group(self) -> None:
        if self.size > 1 and not dist.is_initialized():
            raise ConfigError("init_distributed must call torch.distributed.init_process_group.")

    def mesh(self, device: torch.device, shard_ranks: int | None) -> "DeviceMesh":
        """The ranks as FSDP takes them: in one row, or in rows of `shard_ranks` neighbours.

        Each row shards one copy of the model. This is a collective.
        """
        from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

        if shard_ranks is None or shard_ranks >= self.size:
            return init_device_mesh(device.type, (self.size,))
        if self.size % shard_ranks:
            sizes = ", ".join(str(n) for n in range(1, self.size + 1) if self.size % n == 0)
            raise ConfigError(
                f"train.shard_ranks: {self.size} ranks cannot form groups of {shard_ranks}. "
                f"Choose from: {sizes}."
            )
        rows = torch.arange(self.size, device="cpu").view(-1, shard_ranks)
        self._mesh_groups = [
            dist.new_subgroups_by_enumeration(groups.tolist(), _timeout_on(device))[0]
            for groups in (rows.T, rows)
        ]
        # NCCL takes its memory at a group's first use, by when torch's allocator may hold all.
        for group in (dist.group.WORLD, *self._mesh_groups):
            dist.all_reduce(torch.zeros(1, device=device), group=group)
        names = ("replicate", "shard")
        return DeviceMesh.from_group(self._mesh_groups, device.type, rows, mesh_dim_names=names)

    def _cpu_group(self) -> Any:
        """Messages between ranks go through the CPU, so that none makes a device wait."""
        if self._extra_group is None and "gloo" not in dist.get_backend():
            self._extra_group = dist.new_group(backend="gloo")
        return self._extra_group

    def maximum(self, flags: Sequence[int]) -> Sequence[int]:
        """The largest value that any rank has for each flag."""
        if self.size == 1:
            return flags
        return maximum_over_ranks(flags, self.rank, self.size, self._cpu_group())

    def barrier(self) -> None:
        self.maximum([0])

    def all_reduce(self, tensor: Tensor, operation: Operation) -> Tensor:
        """Returns a new tensor on the same device. As in torch, a sum of booleans counts them."""
        dtype = torch.int64 if tensor.dtype == torch.bool and operation == "sum" else tensor.dtype
        result = tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
        if self.size > 1:
            group = self._cpu_group() if result.is_cpu else None
            dist.all_reduce(result, getattr(dist.ReduceOp, operation.upper()), group)
            if operation != "sum" and result.is_floating_point():
                # The backend's min and max keep or drop a NaN depending on which rank has it.
                result.masked_fill_(self.all_reduce(tensor.isnan(), "sum") > 0, torch.nan)
        return result

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._cpu_group())
        return values

    def combine(self, value: T, join: Callable[[list[T]], U]) -> U:
        """`join` of every rank's `value`, on every rank. Only rank 0 has to read them all."""
        if self.size == 1:
            return join([value])
        values = [value] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, 0, self._cpu_group())
        joined: Any = None if values is None else join(values)
        result: U = self.broadcast(joined)
        return result

    def broadcast(self, value: T, source: int = 0) -> T:
        holder = [value]
        if self.size > 1:
            dist.broadcast_object_list(holder, source, self._cpu_group())
        return holder[0]

    def first(self, value: T | None) -> T | None:
        """The value of the lowest rank that has one."""
        return next((each for each in self.gather(value) if each is not None), None)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Rank 0 does `work`. Every rank gets its result, or its ConfigError."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = work()
            except ConfigError as error:
                outcome = error
        outcome = self.broadcast(outcome)
        if isinstance(outcome, ConfigError):
            raise outcome
        result: T = outcome
        return result

    def collectives_entered(self) -> int:
        """Counts this rank's collectives. The others wait for the rank with the fewest."""
        groups = filter(None, (dist.group.WORLD, self._extra_group, *self._mesh_groups))
        backends: Any = (
            group._get_backend(kind) for group in groups for kind in group._device_types
        )
        return sum(backend._get_sequence_number_for_group() for backend in backends)


def _timeout_on(device: torch.device) -> timedelta:
    """The default group's. A new group would have torch's, which may be below `train.timeout`."""
    group: Any = dist.group.WORLD
    timeout: timedelta = group._get_backend(device).options._timeout
    return timeout


def _place_in_job() -> tuple[int, int]:
    """This process's rank and the number of ranks: a running group's, else torchrun's."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1
