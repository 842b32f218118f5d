"""Loads a model a second time without a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hookloop_hf._model.loading import progress_bars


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
