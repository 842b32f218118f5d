"""Keeps transformers' bars and repeated reports out of the log."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Loading a model again must not repeat its report, or use up the run's random numbers."""
    import transformers

    switch: Any = transformers.utils.logging
    level = switch.get_verbosity()
    switch.set_verbosity_error()
    try:
        with progress_bars(shown=False), torch.random.fork_rng(devices=[]):
            yield
    finally:
        switch.set_verbosity(level)


@contextmanager
def progress_bars(*, shown: bool) -> Iterator[None]:
    """transformers draws its bars into logs too, and across the loop's own."""
    import transformers

    switch: Any = transformers.utils.logging
    hidden = not shown and switch.is_progress_bar_enabled()
    if hidden:
        switch.disable_progress_bar()
    try:
        yield
    finally:
        if hidden:
            switch.enable_progress_bar()
