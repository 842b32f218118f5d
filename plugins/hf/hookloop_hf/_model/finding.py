"""Finds the pretrained model in the module that a task has built."""

from typing import Any

from torch import nn

from hookloop import ConfigError
from hookloop.kit import suggest
from hookloop_hf._model.saving import is_adapted


def pretrained_models(root: nn.Module, *, trained: bool = False) -> dict[str, Any]:
    """The outermost ones by name, with peft's wrapper if they have one."""
    import peft
    import transformers

    found: dict[str, Any] = {}
    for name, module in root.named_modules():
        inside = any(not outer or name.startswith(f"{outer}.") for outer in found)
        if not inside and isinstance(module, transformers.PreTrainedModel | peft.PeftModel):
            found[name] = module
    return {name: each for name, each in found.items() if not trained or _trains(each)}


def find_model(root: nn.Module, wanted: str | None) -> tuple[str, Any]:
    """Returns the name of the model to adapt and to write, and the model itself."""
    every = pretrained_models(root)
    if not every:
        raise ConfigError(
            f"plugins.hf: the task's model, a {type(root).__name__}, is no PreTrainedModel of "
            "transformers and holds none. Remove the plugin."
        )
    if wanted is not None and wanted not in every:
        fix = "Leave it out." if "" in every else suggest(wanted, list(every))
        raise ConfigError(f"plugins.hf.module: no pretrained model is named '{wanted}'. {fix}")
    names = [wanted] if wanted is not None else list(pretrained_models(root, trained=True) or every)
    if len(names) > 1:
        raise ConfigError(
            f"plugins.hf: the task's model holds {' and '.join(names)}. Name the one to adapt and "
            "to write in plugins.hf.module, or pass the others to hookloop.freeze."
        )
    return names[0], every[names[0]]


def replace_model(root: nn.Module, model: nn.Module, adapted: nn.Module) -> nn.Module:
    """Puts `adapted` wherever `root` holds `model`, and returns the module to train."""
    if root is model:
        return adapted
    inner = set(adapted.modules())
    for holder in [module for module in root.modules() if module not in inner]:
        for name, child in list(holder._modules.items()):
            if child is model:
                setattr(holder, name, adapted)
    return root


def leave_eval_mode(root: nn.Module) -> None:
    """`from_pretrained` sets eval mode, which core undoes only if the outermost module is in it."""
    for each in pretrained_models(root, trained=True).values():
        if not (each.get_base_model() if is_adapted(each) else each).training:
            each.train()


def wrapper_weights(root: nn.Module, model: nn.Module) -> list[str]:
    """The names of the rest of `root`'s weights, but for those of frozen pretrained models."""
    inner, names = set(model.modules()), set()
    frozen = [each for each in pretrained_models(root).values() if not _trains(each)]
    inner |= {part for each in frozen for part in each.modules()}
    for path, module in root.named_modules():
        if module not in inner:
            names |= {name for name, _ in module.named_parameters(path, recurse=False)}
            names |= {name for name, _ in module.named_buffers(path, recurse=False)}
    return [name for name in root.state_dict() if name in names]


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
