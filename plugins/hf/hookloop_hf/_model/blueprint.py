"""`RUN/hf-base`: what `export-hf` needs to build a task's model without the task or its data."""

import functools
import importlib
import json
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from hookloop import ConfigError
from hookloop.kit import atomic_replace
from hookloop_hf._model.dtypes import DTYPES
from hookloop_hf._model.frozen_base import checksum_of
from hookloop_hf._model.generation import generation_settings_apart
from hookloop_hf._model.lora import Lora, adapt
from hookloop_hf._model.origin import Origin
from hookloop_hf._model.quiet import quiet_loading
from hookloop_hf._model.saving import Result, is_adapted
from hookloop_hf._model.structure import remove_modules

FOLDER = "hf-base"
_FILE = "blueprint.json"
_FROZEN = "frozen.safetensors"
_PROCESSOR = "processor"
_WRAPPER = "wrapper.safetensors"


@attrs.frozen(kw_only=True)
class ModelClass:
    """Owns where a model's class is defined."""

    module: str
    name: str
    file: str | None
    auto_class: str | None
    """Such as "AutoModel", if the class's code is saved with the model for `trust_remote_code`."""

    @classmethod
    def of(cls, model: Any) -> "ModelClass":
        kind = type(model)
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        return cls(
            module=kind.__module__, name=kind.__qualname__, file=file, auto_class=kind._auto_class
        )

    def load(self) -> Any:
        kind = self._import()
        if self.auto_class:
            kind.register_for_auto_class(self.auto_class)
        return kind

    def _import(self) -> Any:
        if self.module == "__main__" or "<locals>" in self.name:
            raise ConfigError(
                f"the model's class {self.name} is defined in a script or a function, where it "
                "cannot be imported. Move it to a module, and train the run one step further."
            )
        module = self.module
        if self.file and module.partition(".")[0] != "transformers":
            file = Path(self.file)  # It is a task's file, or code that came with the model.
            source = file.parent if file.stem == "__init__" else file.with_suffix("")
            module = module if module.rpartition(".")[2] == source.name else source.name
            sys.path.append(str(source.parents[module.count(".")]))
        try:
            return functools.reduce(getattr, self.name.split("."), importlib.import_module(module))
        except (ImportError, AttributeError) as error:
            raise ConfigError(
                f"the model's class {self.name} was in {self.file}. Put it back there. {error}"
            ) from None


@attrs.frozen(kw_only=True)
class Blueprint:
    """Owns how the plugin has adapted a task's model, and so how its result is written."""

    model_class: ModelClass
    source: str
    revision: str | None
    dtype: str
    """torch's name for the type in which the model was built."""
    published_dtype: str
    export_dtype: str
    path: str
    """The name of the pretrained model within the task's module, or "" if it is that module."""
    wrapper_weights: list[str]
    """The names of the task's module's weights outside its pretrained models."""
    removed_modules: list[str]
    """What the model lacks of the one that its config describes."""
    lora: Lora | None = None
    origin: Origin | None = None
    token_ids: list[int] = attrs.Factory(list)
    checksum: list[int] = attrs.Factory(list)

    def adapt(self, model: Any, checksum: Tensor) -> nn.Module:
        assert self.lora is not None
        assert self.origin is not None
        # peft records this name as the adapters' base, which must then be true from any folder.
        model.name_or_path = self.source if self.origin.is_published else ""
        return adapt(
            model,
            self.lora,
            checksum,
            section="plugins.hf",
            token_ids=self.token_ids,
            new_weights=self.origin.new_weights,
            revision=self.revision,
        )

    def result(self, model: Any, wrapper: Mapping[str, Tensor], processor: Any) -> Result:
        """`processor` is anything that has `save_pretrained`, or None."""

        def write_rest(folder: Path) -> None:
            if processor is not None:
                processor.save_pretrained(str(folder))
            if wrapper:
                _save_tensors(wrapper, folder / _WRAPPER)

        dtype = DTYPES.get(self.export_dtype)
        if self.export_dtype == "base":
            dtype = getattr(torch, self.published_dtype)
        with_base = self.origin is not None and is_adapted(model) and self.origin.needs_base(model)
        return Result(model=model, write_rest=write_rest, dtype=dtype, with_base=with_base)

    def write(
        self,
        run: Path,
        model: Any,
        processor: Any,
        frozen: Mapping[str, Tensor],
        frozen_wrapper: Mapping[str, Tensor],
    ) -> None:
        """The frozen weights are those that checkpoints may lack, and that were never published."""
        model = model.get_base_model() if is_adapted(model) else model
        with atomic_replace(run / FOLDER, fsync=False, sole_writer=True) as draft:
            with generation_settings_apart(model, draft):
                model.config.save_pretrained(draft)
            if processor is not None:
                processor.save_pretrained(str(draft / _PROCESSOR))
            _save_tensors(frozen, draft / _FROZEN)
            _save_tensors(frozen_wrapper, draft / _WRAPPER)
            text = json.dumps(attrs.asdict(self), indent=2, default=attrs.asdict)
            (draft / _FILE).write_text(text, "utf-8")
            shutil.rmtree(run / FOLDER, ignore_errors=True)

    @classmethod
    def read(cls, run: Path) -> "Blueprint":
        try:
            found = json.loads((run / FOLDER / _FILE).read_text("utf-8"))
            for name, kind in (("model_class", ModelClass), ("lora", Lora), ("origin", Origin)):
                found[name] = found[name] and kind(**found[name])
            return cls(**found)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _damaged(run, error) from None

    def rebuild(self, run: Path) -> Any:
        """The model as the plugin returned it, but for the weights that a checkpoint has."""
        import transformers

        folder, kind = run / FOLDER, self.model_class.load()
        try:
            config = kind.config_class.from_pretrained(folder)
        except Exception as error:  # Each format's reader has its own for a damaged file.
            raise _damaged(run, error) from None
        options = {"config": config, "dtype": getattr(torch, self.dtype), "use_kernels": False}
        frozen = _load_tensors(run, _FROZEN)
        published = self.origin if self.origin and self.origin.is_published else None
        if published:
            model = self._load_published(kind, options)
        else:
            with quiet_loading():
                model = kind.from_pretrained(None, state_dict=frozen, **options)
        remove_modules(model, self.removed_modules)
        model.load_state_dict(frozen, strict=False)  # Loading may have renamed some of them.
        if published:  # It may have changed since, which the checkpoint's checksum then shows.
            checksum = checksum_of(published.pretrained_weights(model))
        else:
            checksum = torch.tensor(self.checksum, dtype=torch.uint8)
        if model.can_generate():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        return model if self.lora is None else self.adapt(model, checksum)

    def _load_published(self, kind: Any, options: Mapping[str, Any]) -> Any:
        try:
            with quiet_loading():
                return kind.from_pretrained(
                    self.source, revision=self.revision, ignore_mismatched_sizes=True, **options
                )
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise ConfigError(
                f"the run's base, {self.source}, cannot be loaded. {reason}"
            ) from None


@attrs.frozen
class StoredProcessor:
    """Owns the files of the run's tokenizer or processor, which an export only has to copy."""

    _run: Path

    def save_pretrained(self, folder: str) -> None:
        if (stored := self._run / FOLDER / _PROCESSOR).is_dir():
            shutil.copytree(stored, folder, dirs_exist_ok=True)


def frozen_wrapper_weights(run: Path) -> dict[str, Tensor]:
    return _load_tensors(run, _WRAPPER)


def _damaged(run: Path, error: Exception) -> ConfigError:
    return ConfigError(
        f"{run / FOLDER} cannot be read. A launch that trains writes it again. "
        f"{type(error).__name__}: {error}"
    )


def _load_tensors(run: Path, name: str) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(run / FOLDER / name)
    except (OSError, SafetensorError) as error:
        raise _damaged(run, error) from None


def _save_tensors(tensors: Mapping[str, Tensor], file: Path) -> None:
    from safetensors.torch import save_file

    seen: set[int] = set()
    apart = {}  # The format has no place for weights that share their memory.
    for name, tensor in tensors.items():
        memory = tensor.untyped_storage().data_ptr()
        apart[name] = tensor.contiguous().clone() if memory in seen else tensor.contiguous()
        seen.add(memory)
    save_file(apart, file)
