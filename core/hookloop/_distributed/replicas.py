"""Under HSDP, has the copies of the model sum their gradients once an update, not once a batch.

That sum is what crosses the network. Until the last batch, FSDP keeps each group's shards aside.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


@contextmanager
def within_groups(modules: Sequence[Any]) -> Iterator[None]:
    """Encloses the passes of a batch that is not the update's last."""
    _set_summing(modules, False)
    try:
        yield
    finally:
        _set_summing(modules, True)


def sum_leftovers(modules: Sequence[Any]) -> None:
    """Sums what is still kept aside, for a part of the model that the last batch has not called."""
    for state in (module._get_fsdp_state() for module in modules):
        members = state._state_ctx.all_states if state._is_root else ()
        groups = (group for member in members for group in member._fsdp_param_groups)
        if any(group._partial_reduce_output is not None for group in groups):
            state._root_post_backward_final_callback()  # as after a pass that used no parameter


def _set_summing(modules: Sequence[Any], sums: bool) -> None:
    for module in modules:
        module.set_requires_all_reduce(sums, recurse=False)
