"""The plugin: LoRA, small checkpoints and a result, for any task that has a pretrained model."""

import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

import attrs
from torch import Tensor, nn

from hookloop import ConfigError, Run, hookimpl
from hookloop_hf._model.blueprint import Blueprint, ModelClass
from hookloop_hf._model.dtypes import published_dtype
from hookloop_hf._model.finding import find_model, leave_eval_mode, replace_model, wrapper_weights
from hookloop_hf._model.frozen_base import checksum_of
from hookloop_hf._model.kernels import settle_kernels
from hookloop_hf._model.lora import embedding_layers, is_half
from hookloop_hf._model.options import Pretrained, Tuning
from hookloop_hf._model.origin import find_origin, source_of
from hookloop_hf._model.published import find_processor, held_processor, load_published_config
from hookloop_hf._model.residual import on_published_base
from hookloop_hf._model.reuse import recall, remember
from hookloop_hf._model.saving import base_weights, state_with_base, whole_weights, write_to_run
from hookloop_hf._model.structure import structure_of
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
    _warnings: list[str] = attrs.field(init=False, repr=False, factory=list)
    """About the result, so only a launch that trains gives them."""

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
            self._warnings.clear()
            published = load_published_config(model, self.revision)
            self._check_tokenizer(task, model, published)
            blueprint = self._describe(root, path, model, published)
            self._blueprint, adapted = self._adapt(run, model, blueprint)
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
        notices = Notices(run.rank == 0)
        while self._warnings:
            notices.warn(self._warnings.pop(0))
        # transformers loads a model in the type in which it was published, which is often bf16.
        half = [n for n, each in model.named_parameters() if each.requires_grad and is_half(each)]
        if half:
            notices.warn(
                f"weights in half precision round small updates away, and {half[0]} is trained so. "
                "Load the model with dtype=torch.float32, and set train.precision to bf16."
            )
        if any(hasattr(plugin, "save_checkpoint") for plugin in run.plugins.values()):
            self._write_blueprint(run, model)

    @hookimpl
    def on_train_end(self, run: Run) -> None:
        wrapper = whole_weights(self._wrapper_state(run), keep=run.rank == 0)
        model = run.model.get_submodule(self._blueprint.path)
        write_to_run(run, self._blueprint.result(model, wrapper, self._processor))

    def _wrapper_state(self, run: Run) -> dict[str, Tensor]:
        state = run.model.state_dict(keep_vars=True)
        return {name: state[name] for name in self._blueprint.wrapper_weights}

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

    def _check_tokenizer(self, task: object, model: Any, published: Any) -> None:
        is_known = self.processor is not None or held_processor(None, task) is not None
        if is_known or published is None:
            return
        ours, theirs = (
            getattr(each.get_text_config(), "vocab_size", None) or 0
            for each in (model.config, published)
        )
        if ours > theirs:
            self._warnings.append(
                f"the model has {ours:,} tokens and was published with {theirs:,}, so the result "
                "will lack the task's tokenizer. Keep that as the task's attribute `tokenizer`, or "
                "give it as plugins.hf.processor."
            )

    def _describe(self, root: nn.Module, path: str, model: Any, published: Any) -> Blueprint:
        structure = structure_of(model)
        if structure.misfit:
            self._warnings.append(
                "from_pretrained and export-hf build the model from its config, which does not "
                f"give the task's: {structure.misfit}. Set the config to match, as by num_labels, "
                "or make the change in a subclass, or in a module that holds the model."
            )
        as_published = model.dtype if published is None else published_dtype(published)
        return Blueprint(
            model_class=ModelClass.of(model),
            source=source_of(model),
            revision=self.revision,
            dtype=str(model.dtype).removeprefix("torch."),
            published_dtype=str(as_published).removeprefix("torch."),
            export_dtype=self.export_dtype,
            path=path,
            wrapper_weights=wrapper_weights(root, model),
            removed_modules=structure.removed,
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
            raise ConfigError(
                f"plugins.hf: a {type(model).__name__} has no table of tokens that transformers "
                "can resize. Leave out add_tokens and add_special_tokens."
            )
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
            frozen = whole_weights(_frozen(model.state_dict(keep_vars=True)), keep=keep)
        elif origin.resized or not origin.is_published:
            weights = whole_weights(state_with_base(model), keep=keep)
            frozen = base_weights(on_published_base(model, weights)[1]) if keep else {}
            if origin.is_published:
                frozen = {name: frozen[name] for name in frozen.keys() & origin.resized}
        frozen_wrapper = whole_weights(_frozen(self._wrapper_state(run)), keep=keep)
        if keep and run.holds_dir():
            self._blueprint.write(run.dir, model, self._processor, frozen, frozen_wrapper)

    def _report(self, root: nn.Module, notices: Notices) -> None:
        trained = sum(p.numel() for p in root.parameters() if p.requires_grad)
        total = sum(p.numel() for p in root.parameters())
        notices.info(f"training {trained:,} of {total:,} parameters")
        if (origin := self._blueprint.origin) and origin.new_weights:
            layers = dict.fromkeys(re.sub(r"\.(weight|bias)$", "", n) for n in origin.new_weights)
            notices.info(f"these are new, and are trained whole: {', '.join(layers)}")


def _frozen(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight for name, weight in state.items() if not weight.requires_grad}
