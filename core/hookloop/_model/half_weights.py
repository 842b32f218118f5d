"""Finds the weights that a model only ever uses as autocast rounds them: its matrix products'."""

import ast
import functools
import inspect
import re
import textwrap
import tokenize
import types
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
"""The type that autocast rounds to, by `train.precision`."""

_PRODUCTS = (
    *(nn.Linear, nn.MultiheadAttention),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_OPERAND = re.compile(r"(\w+_proj_)?(weight|bias)")
"""It leaves out `weight_orig` and the like, from which a layer's weight is first computed."""
_OTHER_MATRICES = (
    *(nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm),
    *(nn.RNNBase, ParametrizationList),
)
_AUTOCAST_OFF = re.compile(r"autocast\(.*(False|float32)")


def half_weights(
    model: nn.Module, blocks: Sequence[nn.Module], exempt: Sequence[nn.Module]
) -> set[Tensor]:
    """The fp32 parameters that may be in half precision for a pass, apart from the `exempt`'s.

    A parameter that is tied counts only if it does in each of its modules.
    """
    in_blocks = {module for block in blocks for module in block.modules()}
    chosen: set[Tensor] = set()
    exact: set[Tensor] = {parameter for module in exempt for parameter in module.parameters()}
    for module in model.modules():
        exact.update(_used_without_autocast(module))
        is_block = any(module is block for block in blocks)
        has_own_products = is_block or (module in in_blocks and _is_layer(module))
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, _PRODUCTS):
                is_operand = _OPERAND.fullmatch(name) is not None
            else:
                is_operand = has_own_products and _is_matrix(parameter, module)
            (chosen if is_operand and parameter.dtype == torch.float32 else exact).add(parameter)
    return chosen - exact


def _is_layer(module: nn.Module) -> bool:
    """A matrix that lies beside other layers is most often a table, such as of position biases."""
    return not any(True for child in module.children() for _ in child.parameters())


def _is_matrix(parameter: Tensor, module: nn.Module) -> bool:
    return sum(size > 1 for size in parameter.shape) > 1 and not isinstance(module, _OTHER_MATRICES)


def _used_without_autocast(module: nn.Module) -> Iterator[Tensor]:
    cls: type = type(module)
    if names := _attributes_without_autocast(cls):
        for path, parameter in module.named_parameters(remove_duplicate=False):
            if path.partition(".")[0] in names:
                yield parameter


@functools.lru_cache(maxsize=256)
def _attributes_without_autocast(cls: type) -> set[str]:
    """The attributes that a class's methods name where they switch autocast off, as routers do.

    This reads the source, because the choice is due before the first pass, and a pass may not take
    every branch.
    """
    bases = (base for base in cls.__mro__ if not base.__module__.startswith("torch."))
    methods = (each for base in bases for each in vars(base).values() if inspect.isfunction(each))
    return {
        node.attr
        for method in methods
        for region in _regions_without_autocast(method)
        for node in ast.walk(region)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
    }


def _regions_without_autocast(method: types.FunctionType) -> Iterator[ast.AST]:
    try:
        source = inspect.getsource(method)
        if "autocast" not in source:
            return
        tree = ast.parse(textwrap.dedent(source))
    # It was typed at a prompt, it wraps a built-in, or its file has been edited since.
    except (OSError, TypeError, SyntaxError, tokenize.TokenError):
        return
    for node in ast.walk(tree):
        openers = node.items if isinstance(node, ast.With) else getattr(node, "decorator_list", ())
        if any(_AUTOCAST_OFF.search(ast.unparse(opener)) for opener in openers):
            yield node
