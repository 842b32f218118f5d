"""A table of a model's parameters by module, and the memory that training them takes."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hookloop.kit import printable

_MOST_ROWS = 24


def model_summary(model: nn.Module, optimizers: Sequence[Optimizer]) -> Iterator[str]:
    """A tied parameter counts once, and a sharded one with its whole size."""
    parameters = {name: p for name, p in model.named_parameters() if not is_lazy(p)}
    rows = [("Module", "Type", "Parameters", "Trainable", "Memory")]
    for name, own in _by_module(parameters).items():
        kind = "Parameter" if name in parameters else type(model.get_submodule(name)).__name__
        rows.append((printable(name), kind, *_sizes(own)))
    rows.append(("Total", type(model).__name__, *_sizes(list(parameters.values()))))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<<>>>", widths, strict=True)
        yield "  ".join(f"{cell:{align}{width}}" for cell, align, width in cells)

    states = (s for each in optimizers for own in each.state.values() for s in own.values())
    parts: dict[str, Sequence[Tensor]] = {
        "gradients": [p for p in parameters.values() if p.requires_grad],
        "buffers": [buffer for buffer in model.buffers() if not is_lazy(buffer)],
        "optimizer state so far": [state for state in states if isinstance(state, Tensor)],
    }
    besides = ", ".join(f"{name} {_memory(tensors)}" for name, tensors in parts.items())
    yield f"Besides activations, training also holds: {besides}."


def _by_module(parameters: dict[str, nn.Parameter]) -> dict[str, list[nn.Parameter]]:
    """Groups the parameters by the deepest level of modules that still makes a short table."""
    groups: dict[str, list[nn.Parameter]] = {}
    for depth in range(1, max((name.count(".") for name in parameters), default=0) + 2):
        finer: dict[str, list[nn.Parameter]] = {}
        for name, parameter in parameters.items():
            module = ".".join(name.split(".")[:-1][:depth])
            finer.setdefault(module or name, []).append(parameter)
        if groups and len(finer) > _MOST_ROWS:
            break
        groups = finer
    return groups


def _sizes(parameters: Sequence[nn.Parameter]) -> tuple[str, str, str]:
    trainable = sum(p.numel() for p in parameters if p.requires_grad)
    return f"{sum(p.numel() for p in parameters):,}", f"{trainable:,}", _memory(parameters)


def _memory(tensors: Iterable[Tensor]) -> str:
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    for unit, factor in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size} B"
