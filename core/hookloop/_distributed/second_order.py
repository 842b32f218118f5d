"""Lets a loss that holds a gradient, such as a gradient penalty, go backward through FSDP.

FSDP frees a module's gathered weights after any backward pass through it. The graph that
`create_graph=True` makes still refers to them, and nothing would gather them again for it.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from hookloop.kit import leaves


@contextmanager
def allowing_second_order(modules: Sequence[Any]) -> Iterator[None]:
    """Encloses a batch's passes. A module that such a graph refers to stays whole until the end."""
    held: dict[Any, None] = {}

    def watch(module: Any, _inputs: object, output: object) -> None:
        def hold(_gradient: Tensor) -> None:
            if torch.is_grad_enabled():  # In a backward pass, that means create_graph=True.
                held[module] = None
                _set_resharding(module, False)

        if not torch.compiler.is_compiling():
            for _, leaf in leaves(output):
                if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                    leaf.register_hook(hold)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(watch))
        try:
            yield
        finally:  # A pass that runs out of memory may be tried again.
            for module in held:
                _set_resharding(module, True)
    for module in held:
        module.reshard()


def _set_resharding(module: Any, reshards: bool) -> None:
    module.set_reshard_after_forward(reshards, recurse=False)
    module.set_reshard_after_backward(reshards, recurse=False)
