"""Follows the `tokens` counter, for a run whose length is `train.tokens`."""

import math

import attrs
import torch

from hookloop._config.problems import ConfigError
from hookloop._distributed.topology import Topology
from hookloop._loop.position import Position
from hookloop._metrics.metrics import Metrics
from hookloop._optim.update import UpdateResult

_PATIENCE = 100
"""The steps after which a count of zero is taken for a mistake. The run would never end."""


@attrs.frozen(eq=False)
class TokenBudget:
    """Owns the way from each rank's counter to the position.

    `run.counters` would not do: on several ranks it is only as recent as the last row.
    """

    _position: Position
    _metrics: Metrics
    _topology: Topology
    _update: UpdateResult

    def count(self) -> None:
        """Follows a step's last update. With a budget, it is a collective."""
        position = self._position
        if position.token_budget is None:
            return
        own = self._metrics.counted_on_this_rank("tokens")
        counts = torch.tensor([own or 0.0, own is not None], dtype=torch.float64, device="cpu")
        tokens, counting_ranks = self._topology.all_reduce(counts, "sum").tolist()
        is_overdue = position.step >= _PATIENCE or not counting_ranks
        has_no_tokens = tokens == 0 and is_overdue and self._update.loss is not None
        if has_no_tokens or not 0 <= tokens < math.inf:
            raise ConfigError(
                f"train.tokens: the task has counted {tokens or 'no'} tokens by step "
                f"{position.step + 1}, so the run would never end. Call run.count('tokens', n) in "
                "compute_loss with the batch's tokens, or give the length as train.steps."
            )
        position.note_tokens(tokens)
