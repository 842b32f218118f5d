"""Folds adapters into their base."""

from typing import Any

from torch import nn

from hookloop import ConfigError
from hookloop_hf._model.lora import tied_weights


def merge_adapters(adapted: Any) -> Any:
    """Returns the plain model. This alters `adapted`."""
    model = adapted.get_base_model()
    if _untie_adapted_layers(model) | _has_ends_trained_apart(model):
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
    try:
        return adapted.merge_and_unload()
    except (RuntimeError, ValueError, NotImplementedError) as error:
        raise ConfigError(f"these adapters cannot be merged. Leave out --merge. {error}") from None


def _untie_adapted_layers(model: Any) -> bool:
    """peft would add one layer's adapter to every layer that shares its weight."""
    from peft.tuners.lora import LoraLayer

    tied = tied_weights(model)
    layers: list[Any] = [each.base_layer for each in model.modules() if isinstance(each, LoraLayer)]
    sharing = [layer for layer in layers if getattr(layer, "weight", None) in tied]
    for layer in sharing:
        layer.weight = nn.Parameter(layer.weight.detach().clone())
    return bool(sharing)


def _has_ends_trained_apart(model: Any) -> bool:
    """Whether `modules_to_save` has made the input's and the output's embeddings two matrices."""
    if (head := model.get_output_embeddings()) is None:
        return False
    embeddings = model.get_input_embeddings()
    is_copied = hasattr(embeddings, "modules_to_save") or hasattr(head, "modules_to_save")
    return is_copied and embeddings.weight is not head.weight
