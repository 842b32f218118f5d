"""The options that make the model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
from attrs.validators import instance_of, optional

from hookloop_hf._model.dtypes import ExportDtype
from hookloop_hf._model.lora import Lora


def _check_model(_task: object, _field: object, model: str | Path) -> None:
    if Path(model).is_absolute() and not Path(model, "config.json").is_file():
        raise ValueError(
            f"{model} is no folder with a config.json. Name one that save_pretrained wrote. An "
            "adapter must be merged first, by `hookloop export-hf --merge`."
        )


def _check_template(_task: object, _field: object, path: Path | None) -> None:
    if path is not None and not Path(path).is_file():
        raise ValueError(f"{path} is no file. Name one that holds a Jinja template.")


def _check_model_options(_task: object, _field: object, options: Mapping[str, Any]) -> None:
    for name in ("revision", "trust_remote_code", "dtype", "torch_dtype"):
        if name in options:
            raise ValueError(f"set task.{name.removeprefix('torch_')} in place of '{name}'.")


def _check_tokens(_task: object, _field: object, tokens: list[str]) -> None:
    if isinstance(tokens, str) or "" in tokens:
        raise ValueError("tokens are a list of texts, of which none is empty.")


@attrs.define(kw_only=True, eq=False)
class Tuning:
    """What to train of a model, and how to write it. The task and the plugin share these."""

    lora: Lora | None = attrs.field(default=None, validator=optional(instance_of(Lora)))
    """Train adapters, as in `{r: 16}`, or `{}` for the defaults. Unset, every weight trains."""
    add_tokens: list[str] = attrs.field(factory=list, validator=_check_tokens)
    """Texts that each become one token. Their embeddings are trained, under LoRA too."""
    add_special_tokens: list[str] = attrs.field(factory=list, validator=_check_tokens)
    """The same for markers, which `skip_special_tokens` leaves out of a decoded text."""
    export_dtype: ExportDtype = attrs.field(default="trained", metadata={"maths": False})
    """The type of the result's weights. `base` is the one in which the model was published."""

    @property
    def adds_tokens(self) -> bool:
        return bool(self.add_tokens or self.add_special_tokens)


@attrs.define(kw_only=True, eq=False)
class Pretrained(Tuning):
    """The options that make the model, which are all that an export needs."""

    model: str | Path = attrs.field(validator=_check_model)
    """A name on the Hugging Face hub, or a folder, with the model and its tokenizer."""
    revision: str | None = None
    """The branch, tag or commit on the hub. Default: `main`."""
    trust_remote_code: bool = attrs.field(default=False, metadata={"maths": False})
    """Run the Python code that comes with the model."""
    dtype: Literal["fp32", "bf16"] = "fp32"
    """The type of the model's weights. bf16 suits a frozen base, whose adapters stay in fp32."""
    model_options: dict[str, Any] = attrs.field(factory=dict, validator=_check_model_options)
    """Further keywords for `from_pretrained`, as in `{attn_implementation: eager}`."""
    chat_template: Path | None = attrs.field(default=None, validator=_check_template)
    """A Jinja file that replaces the tokenizer's chat template, in the result too."""
