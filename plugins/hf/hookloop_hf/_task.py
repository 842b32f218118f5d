"""The task: the hooks that join the sources and the model to the loop."""

import functools
from collections.abc import Callable, Generator, Mapping
from typing import Any

import attrs
import torch
from attrs.validators import ge, optional
from torch import nn

from hookloop import ConfigError, Mean, Run, hookimpl
from hookloop_hf._data.corpus import Corpus, check_sources
from hookloop_hf._data.lengths import MeasuredDataset
from hookloop_hf._data.sources import MixedDataset, Source
from hookloop_hf._forward.batches import Batch, collate
from hookloop_hf._forward.loss import CausalLoss
from hookloop_hf._model.kernels import settle_kernels
from hookloop_hf._model.loading import load_config, load_model, load_model_to_shard, load_tokenizer
from hookloop_hf._model.lora import is_half
from hookloop_hf._model.options import Pretrained
from hookloop_hf._model.saving import write_result
from hookloop_hf._notices import Notices
from hookloop_hf._sharding import can_load_in_shards
from hookloop_hf._tokens.encoder import SampleEncoder, build_encoder


@attrs.define(kw_only=True, eq=False)
class CausalLM(Pretrained):
    """Fine-tunes a Hugging Face causal language model on text, completions or chats."""

    sources: dict[str, Source] = attrs.field(validator=check_sources)
    """The data, by name."""
    max_length: int | None = attrs.field(default=None, validator=optional(ge(2)))
    """A sample's tokens beyond this many are cut off. Default: 1024, or the model's context if
    that is shorter."""
    plain_forward: bool | None = attrs.field(default=None, metadata={"maths": False})
    """Give the model each batch padded and masked, and have it compute all logits, which is slower.
    Default: only while a plugin has a forward hook on the model, as that may expect them."""

    _loss: CausalLoss = attrs.field(init=False, repr=False)
    _loads_in_shards: bool = attrs.field(init=False, repr=False, default=False)
    _fill_shards: Callable[[], None] | None = attrs.field(init=False, repr=False, default=None)
    _tokenizer: Any = attrs.field(init=False, repr=False)
    _encoder: SampleEncoder = attrs.field(init=False, repr=False)
    _corpus: Corpus = attrs.field(init=False, repr=False)
    _notices: Notices = attrs.field(init=False, repr=False, factory=Notices)

    @hookimpl
    def build_dataset(self, run: Run, split: str) -> MixedDataset | MeasuredDataset | None:
        if split == "train":  # It is asked for first.
            self._prepare(run)
        mix = self._corpus.dataset(split)
        in_tokens = run.config.train.micro_batch_tokens is not None
        return MeasuredDataset(mix, run) if mix is not None and in_tokens else mix

    @hookimpl
    def build_collate(self) -> Callable[[list[Any]], Batch]:
        return functools.partial(collate, pad_id=self._encoder.pad_id)

    @hookimpl
    def build_model(self) -> nn.Module:
        if self._loads_in_shards:
            model, self._fill_shards = load_model_to_shard(self)
        else:
            model = load_model(self)
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        total = sum(p.numel() for p in model.parameters())
        self._notices.info(f"training {trained:,} of {total:,} parameters of {self.model}")
        if self.dtype == "bf16" and self.lora is None:
            self._notices.warn(
                "bf16 weights round small updates away. For a whole model, leave out task.dtype "
                "and set train.precision to bf16."
            )
        elif half := [n for n, p in model.named_parameters() if p.requires_grad and is_half(p)]:
            self._notices.warn(
                f"bf16 weights round small updates away, and {half[0]} is trained so. Leave out "
                "task.dtype, and set train.precision to bf16."
            )
        return model

    @hookimpl(wrapper=True, specname="build_model")
    def _settle_kernels(self, run: Run) -> Generator[None, nn.Module, nn.Module]:
        model = yield
        settle_kernels(model, run, wanted=True)  # It has the hub's only if the user asked for them.
        return model

    @hookimpl(wrapper=True)
    def parallelize(self, run: Run, model: nn.Module) -> Generator[None, nn.Module, nn.Module]:
        wrapped = yield
        fill_shards, self._fill_shards = self._fill_shards, None
        if fill_shards:
            fill_shards()
        # No checkpoint has been loaded yet, so each launch of a run comes to the same choice.
        if not self.plain_forward:
            self._loss.fit_to(run, model, wrapped, heeds_hooks=self.plain_forward is None)
        return wrapped

    @hookimpl
    def compute_loss(self, run: Run, model: nn.Module, batch: Batch) -> dict[str, Mean]:
        return self._loss(run, model, batch)

    @hookimpl
    def derive_metrics(self, run: Run, metrics: Mapping[str, float]) -> dict[str, float]:
        if run.split == "train":
            return {}
        derived = {
            f"{run.split}/{name.removeprefix('hf/')}": float(counts.sum())
            for name, counts in run.collected.items()
            if name.startswith("hf/")
        }
        if (loss := metrics.get(f"{run.split}/loss")) is not None:
            # torch gives infinity where math.exp would raise.
            derived[f"{run.split}/perplexity"] = float(torch.tensor(loss, dtype=torch.double).exp())
        return derived

    @hookimpl
    def on_train_end(self, run: Run) -> None:
        counters = run.counters
        for source in self.sources:
            if cut := counters.get(f"{source}/truncated"):
                self._notices.warn(
                    f"{source}: {cut:,} of the {counters[f'{source}/samples']:,} samples trained "
                    f"on were truncated to {self._encoder.max_length:,} tokens, and "
                    f"{counters.get(f'{source}/no_target', 0):,} had nothing left to learn"
                )
        write_result(run, self, self._tokenizer)

    @hookimpl(specname="on_run_end")  # A subclass may have a method of the hook's own name.
    def _let_go_of_the_model(self) -> None:
        self._fill_shards = None
        if hasattr(self, "_loss"):  # The launch may have failed before it asked for data.
            self._loss.let_go_of_the_model()

    @hookimpl(optionalhook=True)
    def decode_sample(self, batch: Batch, index: int) -> str:
        """For the debug plugin."""
        ids = batch["input_ids"][index][batch["attention_mask"][index] == 1]
        return str(self._tokenizer.decode(ids))

    def state_dict(self) -> dict[str, Any]:
        return {**self._corpus.state_dict(), "began_plain": self._loss.began_plain}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._corpus.load_state_dict(state)
        # Version 0.1 had only the plain forward pass, and dropout's draws follow a pass's shape.
        self._loss.began_plain = state.get("began_plain", True)

    def _prepare(self, run: Run) -> None:
        if run.config.train.meta_init:
            raise ConfigError("train.meta_init would discard the pretrained weights. Leave it out.")
        self._notices = Notices(run.rank == 0)
        config = load_config(self)
        self._loss = CausalLoss(config, self._notices)
        self._loads_in_shards = can_load_in_shards(run, self, self._notices)
        self._tokenizer = load_tokenizer(self)
        self._encoder = build_encoder(self, config, self._tokenizer, self.max_length)
        self._corpus = Corpus(self.sources, self._encoder, run.config.run.seed, self._notices)
