"""Passes the model through `torch.compile`, whole or block by block."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hookloop._config.schema import CompileOptions
from hookloop._model import cuda_graphs
from hookloop._model.modules import has_forward, require_module
from hookloop._model.stand_in import StandInForward

logger = logging.getLogger("hookloop")


def compiled(wrapped: nn.Module, model: nn.Module, options: CompileOptions) -> nn.Module:
    if not has_forward(model):
        logger.warning(
            "train.compile has no effect, because it compiles the model's forward, and this model "
            "has none. Name the classes of its parts, as in `compile: {blocks: [Generator]}`."
        )
    module = require_module(_compile(wrapped, options), "torch.compile")
    if options.mode in cuda_graphs.MODES:  # This module's own hooks lie outside the graph.
        module.register_forward_hook(lambda _module, _inputs, output: cuda_graphs.lasting(output))
    return module


class CompiledForward(StandInForward):
    """Owns one block's compiled `forward`. Blocks of one class and shape share their graphs.

    The block's hooks, and so FSDP's collectives, stay outside the graph.
    """

    def __init__(
        self, module: nn.Module, options: CompileOptions, in_batch: Callable[[], bool]
    ) -> None:
        """`in_batch` tells whether the loop is passing one of its batches through the model."""
        super().__init__(module)
        self._compiled = _compile(self._forward, options)
        self._in_batch = in_batch
        self._uses_graphs = options.mode in cuda_graphs.MODES

    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():  # It lies inside another block.
            return self._forward(*args, **kwargs)
        # Sampling has inputs of ever new shapes, so it is not worth compiling. A pass with a
        # gradient always is compiled, as it may be recomputed at any time and must then match.
        if not (torch.is_grad_enabled() or self._in_batch()):
            return self._forward(*args, **kwargs)
        output = self._compiled(*args, **kwargs)
        return cuda_graphs.lasting(output) if self._uses_graphs else output


def _compile(function: Callable[..., Any], options: CompileOptions) -> Callable[..., Any]:
    chosen: dict[str, Any] = {} if options.mode == "default" else {"mode": options.mode}
    return torch.compile(function, **chosen)
