"""Finds out how a model that a task has built differs from the one that was published."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from hookloop_hf._model.frozen_base import checksum_of
from hookloop_hf._model.lora import embedding_layers, split_by_owner
from hookloop_hf._model.quiet import quiet_loading
from hookloop_hf._model.saving import base_weights, loads_adapters, state_with_base

_HARMLESS = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}


@attrs.frozen(kw_only=True)
class Origin:
    """Owns the differences that adapters depend on."""

    new_weights: list[str]
    """The parameters that were drawn afresh, such as a classifier's head."""
    known_tokens: int | None
    """The number of published embeddings, if the model has more."""
    resized: list[str]
    """The published parameters to which rows for tokens were added, or from which some were cut."""
    is_published: bool
    """Whether all the other weights, and the rows that were kept, are the published ones."""
    adapters_suffice: bool
    """Whether `from_pretrained` would make this model of a folder that has only its adapters."""
    buffers: list[int]
    """The checksum of the published buffers."""

    def needs_base(self, adapted: Any) -> bool:
        """Training moves buffers, such as a BatchNorm's statistics, and no adapter holds them."""
        buffers = _checksum_of_buffers(base_weights(state_with_base(adapted)))
        return not self.adapters_suffice or buffers != self.buffers

    def pretrained_weights(self, model: Any) -> Iterator[Tensor]:
        """What every launch must find the same. New weights are trained, and so are saved."""
        by_token = _by_token(model)
        for name, weight in model.named_parameters():
            if name not in self.new_weights:
                yield weight[: self.known_tokens] if name in by_token else weight


def source_of(model: Any) -> str:
    """The name or folder that the model was loaded from, for any working directory, or ""."""
    name = str(model.name_or_path)
    return str(Path(name).absolute()) if name and Path(name).is_dir() else name


def find_origin(model: Any, revision: str | None) -> Origin:
    """A model does not record what was drawn or changed, so this loads the published one again."""
    ours = dict(model.named_parameters())
    published, theirs = _published(model, revision)
    if 2 * len(theirs.keys() & ours) < len(ours):  # It is a part of that model, or made anew.
        published, theirs = None, {}

    by_token = _by_token(model)
    fitting = {name for name in ours.keys() & theirs if theirs[name].shape == ours[name].shape}
    same = {name for name in fitting if torch.equal(theirs[name].to(ours[name]), ours[name])}
    # Embeddings of another length that share no row with the published ones were drawn afresh.
    rows = {name: _same_rows(ours[name], theirs[name]) for name in by_token & theirs.keys() - same}
    resized = {name for name in rows.keys() - fitting if rows[name].any()}
    grown = {name for name in resized if len(theirs[name]) < len(ours[name])}
    # A head may have been drawn again in its old shape. With nothing to compare, it counts as new.
    drawn = _head(model) - same - by_token
    if published is not None:
        drawn |= ours.keys() - fitting - resized
    # Code that comes from peft often freezes everything first, and still means to train the head.
    trained = {name for name, weight in ours.items() if weight.requires_grad} or ours.keys()
    new = [name for name in ours if name in drawn and name in trained]
    unaltered = {*same, *new, *(name for name in resized if rows[name].all())}
    is_published = published is not None and ours.keys() <= unaltered
    return Origin(
        new_weights=new,
        known_tokens=min((len(theirs[name]) for name in grown), default=None),
        resized=sorted(resized),
        is_published=is_published,
        adapters_suffice=is_published
        and not resized
        and _settings(model) == _settings(published)
        and not split_by_owner(model, new)[1]
        and loads_adapters(model),
        buffers=_checksum_of_buffers(published.state_dict(keep_vars=True) if published else {}),
    )


def _published(model: Any, revision: str | None) -> tuple[Any, dict[str, Tensor]]:
    """Returns that model and the parameters that its files have. It downloads nothing."""
    if not model.name_or_path:
        return None, {}
    try:
        with quiet_loading():
            # In their own type the weights are mapped from their files, and take no more memory.
            published, report = type(model).from_pretrained(
                model.name_or_path,
                revision=revision,
                dtype="auto",
                local_files_only=True,
                use_kernels=False,
                output_loading_info=True,
            )
    except Exception:  # It was loaded in some other way, so its weights are kept with the run.
        return None, {}
    named = published.named_parameters(remove_duplicate=False)
    return published, {n: weight for n, weight in named if n not in report["missing_keys"]}


def _same_rows(ours: Tensor, theirs: Tensor) -> Tensor:
    """For each row that both have, whether it is the same in both."""
    if ours.shape[1:] != theirs.shape[1:]:
        return torch.tensor([False])
    count = min(len(ours), len(theirs))
    return (ours[:count] == theirs[:count].to(ours)).reshape(count, -1).all(1)


def _checksum_of_buffers(state: Mapping[str, Tensor]) -> list[int]:
    buffers = (state[name] for name in sorted(state) if not isinstance(state[name], nn.Parameter))
    return checksum_of(buffers).tolist()


def _head(model: Any) -> set[str]:
    body = set(model.base_model.parameters())
    return {name for name, weight in model.named_parameters() if weight not in body}


def _by_token(model: Any) -> set[str]:
    """The names of the parameters that have a row for each token."""
    rows = {weight for layer in embedding_layers(model).values() for weight in layer.parameters()}
    return {name for name, weight in model.named_parameters() if weight in rows}


def _settings(model: Any) -> list[object]:
    configs = [model.config, model.generation_config] if model.can_generate() else [model.config]
    return [_without_harmless(config.to_dict()) for config in configs]


def _without_harmless(settings: object) -> object:
    if not isinstance(settings, dict):
        return settings
    return {key: _without_harmless(v) for key, v in settings.items() if key not in _HARMLESS}
