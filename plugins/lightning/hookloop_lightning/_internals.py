"""Every private name of Lightning's that this distribution uses."""

from typing import Any


def swap_wrapped_checkpoint_io(wrapper: Any, inner: Any) -> None:
    """Replaces what an `AsyncCheckpointIO` writes with. Its public setter takes only the first."""
    wrapper._checkpoint_io = inner
