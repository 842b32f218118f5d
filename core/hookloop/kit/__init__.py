"""What many plugins need: nested batches, sharded tensors, files, text and run folders.

docs/kit.md is the reference. Only `count_samples`, `plain_media` and `widest_float` import torch,
so a command can use the rest and still start at once.
"""

import importlib
from typing import TYPE_CHECKING

from hookloop._config.problems import suggest
from hookloop.kit._atomic import atomic_replace
from hookloop.kit._devices import widest_float
from hookloop.kit._lock import lock_run_folder
from hookloop.kit._log_file import LogFile
from hookloop.kit._log_stream import LogStream
from hookloop.kit._memory import is_out_of_memory
from hookloop.kit._nested import children, leaves, map_leaves, with_children
from hookloop.kit._reader import read_config, read_metrics, read_warnings
from hookloop.kit._shards import is_replica, is_sharded, local_shard
from hookloop.kit._terminal import printable

if TYPE_CHECKING:
    from hookloop.kit._counting import count_samples
    from hookloop.kit._media import plain_media

__all__ = [
    "LogFile",
    "LogStream",
    "atomic_replace",
    "children",
    "count_samples",
    "is_out_of_memory",
    "is_replica",
    "is_sharded",
    "leaves",
    "local_shard",
    "lock_run_folder",
    "map_leaves",
    "plain_media",
    "printable",
    "read_config",
    "read_metrics",
    "read_warnings",
    "suggest",
    "widest_float",
    "with_children",
]

_NEED_TORCH = {"count_samples": "_counting", "plain_media": "_media"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _NEED_TORCH:
            raise AttributeError(f"module 'hookloop.kit' has no attribute '{name}'")
        return getattr(importlib.import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
