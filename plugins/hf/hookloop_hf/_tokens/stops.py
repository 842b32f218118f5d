"""The tokens at which a model stops generating.

A model that is saved whole has its own generation config, which gains the tokens that close the
samples. An adapter is loaded with its base's config, so its samples must end in the base's tokens.
"""

import copy
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from hookloop_hf._model.options import Pretrained
from hookloop_hf._tokens.dialect import Dialect
from hookloop_hf._tokens.turns import TurnFinder

_HUB_OPTIONS = ("cache_dir", "local_files_only", "subfolder", "token")
_NO_EOS = (
    "neither the tokenizer nor the model has an EOS token, so the model cannot learn to stop. "
    "Save the tokenizer with an eos_token, and name that folder in task.model."
)
_BASE_NEVER_STOPS = (
    "the base model has no token to stop at, and from_pretrained gives its generation config to "
    "the adapters. Pass eos_token_id to generate, or use `hookloop export-hf --merge`."
)


class Stops:
    """Owns the ids at which the saved model will stop, and chooses among them."""

    def __init__(
        self, tokenizer: Any, finder: TurnFinder, base: Sequence[int], *, is_adapter: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._finder = finder
        self._base = list(base)
        self._is_adapter = is_adapter

    @cached_property
    def ids(self) -> list[int]:
        if self._is_adapter and self._base:
            return self._base
        return self._base + _closing_ids(self._tokenizer, self._finder)

    @cached_property
    def eos(self) -> int | None:
        """The token that ends a text."""
        own: int | None = self._tokenizer.eos_token_id
        return own if own in self.ids else next(iter(self.ids), None)

    @cached_property
    def losses(self) -> list[str]:
        if not self.ids:
            return [_NO_EOS]
        return [_BASE_NEVER_STOPS] if self._is_adapter and not self._base else []

    def as_last(self, token: int) -> int:
        """The token that the model has to write where an earlier turn is closed by `token`."""
        return token if token in self.ids else self._rewritten.get(token, token)

    def after_turn(self, *, after_calls: bool) -> int | None:
        """The token to stop at where the template closes a turn by none."""
        return self._after_calls if after_calls else self._after_answer

    @cached_property
    def _after_answer(self) -> int | None:
        return self._next_mark_or_eos(after_calls=False)

    @cached_property
    def _after_calls(self) -> int | None:
        return self._next_mark_or_eos(after_calls=True)

    @cached_property
    def _rewritten(self) -> dict[int, int]:
        marks = self._finder.rewritten_mark
        return dict([self._tokenizer.convert_tokens_to_ids(list(marks))]) if marks else {}

    def _next_mark_or_eos(self, *, after_calls: bool) -> int | None:
        mark = self._finder.next_mark(after_calls=after_calls)
        token = self._tokenizer.convert_tokens_to_ids(mark) if mark else None
        return token if token in self.ids else self.eos


def base_stop_ids(options: Pretrained, config: Any) -> list[int]:
    """Those of the generation config that `from_pretrained` would give the model."""
    import transformers

    hub = {key: value for key, value in options.model_options.items() if key in _HUB_OPTIONS}
    reader: Any = transformers.GenerationConfig
    try:
        found = reader.from_pretrained(str(options.model), revision=options.revision, **hub)
    except OSError:  # The model has none, so transformers makes one of its config.
        found = config
    return _stop_ids_of(found)


def write_stop_tokens(model: Any, tokenizer: Any, folder: Path) -> None:
    """Makes the model that was saved in `folder` stop at the tokens that close its samples too."""
    if tokenizer is None or not _is_causal(model):
        return
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # as a processor has one
    own = _stop_ids_of(model.generation_config)
    closing = _closing_ids(tokenizer, TurnFinder(tokenizer, Dialect(tokenizer)))
    if not set(closing) <= set(own):
        config = copy.deepcopy(model.generation_config)
        config.eos_token_id = list(dict.fromkeys(own + closing))
        config.to_json_file(folder / "generation_config.json")


def _is_causal(model: Any) -> bool:
    can_generate = hasattr(model, "can_generate") and model.can_generate()
    return bool(can_generate and not model.config.is_encoder_decoder)


def _closing_ids(tokenizer: Any, finder: TurnFinder) -> list[int]:
    marks = finder.closing_marks if tokenizer.chat_template else []
    ids = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(marks)]
    return [token for token in ids if token is not None]


def _stop_ids_of(config: Any) -> list[int]:
    ids = getattr(config, "eos_token_id", None)
    return [ids] if isinstance(ids, int) else list(ids or ())
