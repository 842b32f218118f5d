"""Sparse gradients on several ranks. NCCL has no sparse collective, so dense ones sum them."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hookloop._config.problems import ConfigError
from hookloop.kit import is_sharded


def refuse_sharded_sparse(model: nn.Module) -> None:
    for name, module in model.named_modules():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        if is_sparse and any(p.requires_grad and is_sharded(p) for p in module.parameters()):
            raise ConfigError(
                f"'{name or type(module).__name__}' has sparse gradients, which FSDP cannot "
                "reduce. Build it with sparse=False, or set train.strategy to ddp."
            )


def sum_sparse(gradient: Tensor) -> torch.futures.Future[Tensor]:
    """The sum has just the rows that some rank has, so an optimizer leaves the others alone."""
    gradient = gradient.coalesce()
    indices, values = gradient.indices().T, gradient.values()
    counts = [int(count) for count in _gather(indices.new_tensor([len(indices)]))]
    total = torch.sparse_coo_tensor(
        _concatenate(indices, counts).T,
        _concatenate(values, counts),
        gradient.shape,
        check_invariants=False,
    )
    # DDP wants a future. The sum is made on the current stream, where DDP also reads it.
    future: torch.futures.Future[Tensor] = torch.futures.Future()
    future.set_result(total.coalesce())
    return future


def _concatenate(rows: Tensor, counts: list[int]) -> Tensor:
    """Every rank's rows, in the order of the ranks. A collective needs them padded to one size."""
    padded = rows.new_zeros(max(*counts, 1), *rows.shape[1:])
    padded[: len(rows)] = rows
    return torch.cat([part[:count] for part, count in zip(_gather(padded), counts, strict=True)])


def _gather(tensor: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts
