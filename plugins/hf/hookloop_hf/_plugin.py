"""The plugin: LoRA, small checkpoints and a result, for any task that has a pretrained model."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn

from hookloop import ConfigError, Run, hookimpl
from hookloop_hf._model.blueprint import Blueprint, ModelClass
from hookloop_hf._model.finding import find_model, leave_eval_mode, replace_model, wrapper_weights
from hookloop_hf._model.frozen_base import checksum_of
from hookloop_hf._model.kernels import settle_kernels
from hookloop_hf._model.lora import embedding_layers
from hookloop_hf._model.options import Pretrained, Tuning
from hookloop_hf._model.origin import find_origin, source_of
from hookloop_hf._model.published import find_processor, held_processor, load_published_dtype
from hookloop_hf._model.residual import on_published_base
from hookloop_hf._model.reuse import recall, remember
from hookloop_hf._model.saving import base_weights, state_with_base, whole_weights, write_to_run
from hookloop_hf._model.vocabulary import add_tokens, grow_embeddings
from hookloop_hf._notices import Notices


@attrs.define(kw_only=True, eq=False)
class HuggingFace(Tuning):
    """Gives a task whose model is a `PreTrainedModel` LoRA, and a result for `from_pretrained`."""

    module: str | None = None
    """The pretrained model's name within the task's module, if that trains more than one."""
    processor: str | Path | Any | None = attrs.field(default=None, metadata={"maths": False})
    """The tokenizer or processor for the result: a name, a folder, or in Python the object.
    Default: the task's `processor` or `tokenizer`, or its collator's, or else the model's own."""
    revision: str | None = attrs.field(default=None, metadata={"maths": False})
    """The branch, tag or commit at which the task loads the model, if that is not `main`."""
    use_kernels: bool = False
    """Keep the kernels from the hub with which the task loaded the model. Otherwise torch's run."""

    _token_ids: list[int] = attrs.field(init=False, repr=False, factory=list)
    _processor: Any = attrs.field(init=False, repr=False, default=None)
    _blueprint: Blueprint = attrs.field(init=False, repr=False)

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if isinstance(run.plugins["task"], Pretrained):
            raise ConfigError(
                "plugins.hf: hf-causal-lm does all that this plugin does. Remove the plugin, and "
                "give its options to the task."
            )
        if run.config.train.meta_init:
            raise ConfigError("train.meta_init would discard the pretrained weights. Leave it out.")
        if self.adds_tokens:  # before the task tokenizes anything
            self._token_ids = add_tokens(self._tasks_tokenizer(run), self)

    @hookimpl(wrapper=True)
    def build_model(self, run: Run) -> Generator[None, Any, Any]:
        root = yield
        if not isinstance(root, nn.Module):
            return root  # Core says what is wrong with it.
        path, model = find_model(root, self.module)
        earlier, task = recall(model), run.plugins["task"]
        settle_kernels(root, run, wanted=self.use_kernels)
        if earlier is None:
            self._blueprint, adapted = self._adapt(run, model, self._describe(root, path, model))
        else:
            self._blueprint, adapted = self._reuse(earlier[0]), earlier[1]
        source = self._blueprint.source
        self._processor = find_processor(self.processor, task, source, self.revision)
        if self.adds_tokens:  # The result's may be another than the task's.
            add_tokens(getattr(self._processor, "tokenizer", self._processor), self)
        root = replace_model(root, model, adapted)
        leave_eval_mode(root)
        self._report(root, Notices(run.rank == 0))
        return root

    @hookimpl
    def on_train_start(self, run: Run) -> None:
        model = run.model.get_submodule(self._blueprint.path)
        trained = {each.dtype for each in model.parameters() if each.requires_grad}
        # transformers loads a model in the type in which it was published, which is often bf16.
        if self.lora is None and trained & {torch.bfloat16, torch.float16}:
            Notices(run.rank == 0).warn(
                "weights in half precision round small updates away. For a whole model, "
                "load it with dtype=torch.float32, and set train.precision to bf16."
            )
        if any(hasattr(plugin, "save_checkpoint") for plugin in run.plugins.values()):
            self._write_blueprint(run, model)

    @hookimpl
    def on_train_end(self, run: Run) -> None:
        blueprint, state = self._blueprint, run.model.state_dict(keep_vars=True)
        outside = {name: state[name] for name in blueprint.wrapper_weights}
        wrapper = whole_weights(outside, keep=run.rank == 0)
        model = run.model.get_submodule(blueprint.path)
        write_to_run(run, blueprint.result(model, wrapper, self._processor))

    def _tasks_tokenizer(self, run: Run) -> Any:
        processor = held_processor(self.processor, run.plugins["task"])
        tokenizer = getattr(processor, "tokenizer", processor)
        if not hasattr(tokenizer, "add_tokens"):
            raise ConfigError(
                "plugins.hf: tokens must be added to the tokenizer that the task uses. Keep that "
                "as the task's attribute `tokenizer`, set in on_run_start at the latest, or in "
                "Python pass it as HuggingFace(processor=...)."
            )
        return tokenizer

    def _describe(self, root: nn.Module, path: str, model: Any) -> Blueprint:
        source = source_of(model)
        return Blueprint(
            model_class=ModelClass.of(model),
            source=source,
            revision=self.revision,
            dtype=str(model.dtype).removeprefix("torch."),
            published_dtype=load_published_dtype(model, source, self.revision),
            export_dtype=self.export_dtype,
            path=path,
            wrapper_weights=wrapper_weights(root, model),
            lora=self.lora,
        )

    def _reuse(self, earlier: Blueprint) -> Blueprint:
        if earlier.lora != self.lora or not {*self._token_ids} <= {*earlier.token_ids}:
            raise ConfigError(
                "plugins.hf: an earlier launch has given this model other adapters. Load the "
                "model again, or pass the Task a function that loads it."
            )
        return attrs.evolve(earlier, export_dtype=self.export_dtype)

    def _adapt(self, run: Run, model: Any, blueprint: Blueprint) -> tuple[Blueprint, nn.Module]:
        if self._token_ids and not embedding_layers(model):
            raise ConfigError(f"plugins.hf: a {type(model).__name__} has no embeddings of tokens.")
        grow_embeddings(model, self._token_ids)
        if self.lora is None:
            return blueprint, model
        origin = run.broadcast(find_origin(model, self.revision) if run.rank == 0 else None)
        assert origin is not None
        ids = set(self._token_ids)
        if origin.known_tokens is not None:  # The task may have added some itself.
            ids |= set(range(origin.known_tokens, len(model.get_input_embeddings().weight)))
        checksum = checksum_of(origin.pretrained_weights(model))
        blueprint = attrs.evolve(
            blueprint, origin=origin, token_ids=sorted(ids), checksum=checksum.tolist()
        )
        adapted = blueprint.adapt(model, checksum)
        remember(run.plugins["task"], model, adapted, blueprint)
        return blueprint, adapted

    def _write_blueprint(self, run: Run, model: nn.Module) -> None:
        origin, keep, frozen = self._blueprint.origin, run.rank == 0, {}
        if origin is None:
            state = model.state_dict(keep_vars=True).items()
            frozen = whole_weights({k: v for k, v in state if not v.requires_grad}, keep=keep)
        elif not origin.is_published:
            weights = whole_weights(state_with_base(model), keep=keep)
            frozen = base_weights(on_published_base(model, weights)[1]) if keep else {}
        if keep and run.holds_dir():
            self._blueprint.write(run.dir, model, frozen, self._processor)

    def _report(self, root: nn.Module, notices: Notices) -> None:
        trained = sum(p.numel() for p in root.parameters() if p.requires_grad)
        total = sum(p.numel() for p in root.parameters())
        notices.info(f"training {trained:,} of {total:,} parameters")
        if (origin := self._blueprint.origin) and origin.new_weights:
            notices.info(f"these are new, and are trained whole: {', '.join(origin.new_weights)}")
