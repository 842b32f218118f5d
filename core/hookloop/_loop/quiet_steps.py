"""Spares the ranks their agreement after a step in which none can have asked for anything."""

from collections.abc import Sequence

from torch.optim import Optimizer

from hookloop._data.feed import Feed
from hookloop._distributed.tally import Tally
from hookloop._loop.requests import Requests

HOOKS_AFTER_TALLY = (
    *("backward", "on_batch_end", "on_gradients", "optimizer_step", "train_step", "on_step_end"),
    *("build_optimizer", "build_scheduler"),  # What these return runs then.
)
"""A plugin with one of these may still make a request once the step's gradient is on its way."""


class QuietSteps:
    """Owns the flag, sent with the gradient, by which a rank says that it has something to agree.

    It serves only where no plugin has one of `HOOKS_AFTER_TALLY`. A signal that comes after the
    flag has gone counts for the next step, like one that comes after an agreement.
    """

    def __init__(
        self, tally: Tally, requests: Requests, feed: Feed, optimizers: Sequence[Optimizer]
    ) -> None:
        self._tally = tally
        self._requests = requests
        self._feed = feed
        self._optimizers = optimizers
        tally.carry(self._has_news)

    def was_quiet(self) -> bool:
        """Whether no rank has a request, and all have more data. Every rank gets one answer."""
        return self._tally.take_news() is False

    def _has_news(self) -> bool:
        return (
            self._requests.any_asked
            or not self._feed.outlasts_step
            or any(map(_runs_users_code, self._optimizers))
        )


def _runs_users_code(optimizer: Optimizer) -> bool:
    hooks = (
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
    )
    modules = (getattr(each, "__module__", None) or "" for each in (type(optimizer), *hooks))
    return not all(module.startswith(("torch.", "hookloop.")) for module in modules)
