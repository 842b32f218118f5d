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
from hookloop_hf._data.sources import MixedDataset, Source
from hookloop_hf._forward.batches import Batch, collate, has_its_own_mask
from hookloop_hf._forward.probe import choose_scorer
from hookloop_hf._forward.scorer import Scorer
from hookloop_hf._model.loading import load_config, load_model, load_tokenizer
from hookloop_hf._model.options import Pretrained
from hookloop_hf._model.saving import write_result
from hookloop_hf._notices import Notices
from hookloop_hf._tokens.encoder import SampleEncoder, build_encoder


@attrs.define(kw_only=True, eq=False)
class CausalLM(Pretrained):
    """Fine-tunes a Hugging Face causal language model on JSON Lines files."""

    sources: dict[str, Source] = attrs.field(validator=check_sources)
    """The data, by name: lines of `text`, of `prompt` and `completion`, or of `messages`."""
    max_length: int | None = attrs.field(default=None, validator=optional(ge(2)))
    """A sample's tokens beyond this many are cut off. Default: 1024, or the model's context if
    that is shorter."""
    plain_forward: bool = attrs.field(default=False, metadata={"maths": False})
    """Give the model each batch padded and masked, and have it compute all logits. It is slower,
    and is for code that hooks into the model and expects that."""

    _scorer: Scorer = attrs.field(init=False, repr=False)
    _began_plain: bool = attrs.field(init=False, repr=False, default=False)
    _trusts_lengths: bool | None = attrs.field(init=False, repr=False, default=None)
    _aux_loss_weight: float = attrs.field(init=False, repr=False)
    _tokenizer: Any = attrs.field(init=False, repr=False)
    _encoder: SampleEncoder = attrs.field(init=False, repr=False)
    _corpus: Corpus = attrs.field(init=False, repr=False)
    _notices: Notices = attrs.field(init=False, repr=False, factory=Notices)

    @hookimpl
    def build_dataset(self, run: Run, split: str) -> MixedDataset | None:
        if split == "train":  # It is asked for first.
            self._prepare(run)
        return self._corpus.dataset(split)

    @hookimpl
    def build_collate(self) -> Callable[[list[Any]], Batch]:
        return functools.partial(collate, pad_id=self._encoder.pad_id)

    @hookimpl
    def build_model(self) -> nn.Module:
        model = load_model(self)
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        total = sum(p.numel() for p in model.parameters())
        self._notices.info(f"training {trained:,} of {total:,} parameters of {self.model}")
        if self.dtype == "bf16" and self.lora is None:
            self._notices.warn(
                "bf16 weights round small updates away. For a whole model, leave out task.dtype "
                "and set train.precision to bf16."
            )
        return model

    @hookimpl(wrapper=True)
    def parallelize(self, run: Run, model: nn.Module) -> Generator[None, nn.Module, nn.Module]:
        """The model is first on its device here, and has the same weights in every launch."""
        wrapped = yield
        if not self.plain_forward:
            options = run.config.train
            self._scorer = (
                choose_scorer(
                    model,
                    wrapped,
                    run.device,
                    precision=options.precision,
                    compiles=bool(options.compile),
                    has_aux_loss=bool(self._aux_loss_weight),
                )
                or self._scorer
            )
        return wrapped

    @hookimpl
    def compute_loss(self, run: Run, model: nn.Module, batch: Batch) -> dict[str, Mean]:
        # Not the model's own loss, which is one mean, and takes a softmax of prompts and padding.
        total, losses, output = self._scorer.score(model, batch, trusts_lengths=self._trusts(batch))
        loss, counts = total / max(1, len(losses)), batch["counts"]
        if self._aux_loss_weight and run.split == "train":  # it is no part of a perplexity
            loss = loss + self._aux_loss_weight * output.aux_loss

        result = {"loss": Mean(loss, len(losses))}
        parts = losses.split([count["targets"] for count in counts.values()])
        for source, part in zip(counts, parts, strict=True):
            result[f"{source}/loss"] = Mean(part.mean(), len(part))
        _count(run, counts)
        return result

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

    @hookimpl(optionalhook=True)
    def decode_sample(self, batch: Batch, index: int) -> str:
        """For the debug plugin."""
        ids = batch["input_ids"][index][batch["attention_mask"][index] == 1]
        return str(self._tokenizer.decode(ids))

    def state_dict(self) -> dict[str, Any]:
        return {**self._corpus.state_dict(), "began_plain": self._began_plain}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._corpus.load_state_dict(state)
        # Version 0.1 had only the plain forward pass, and dropout's draws follow a pass's shape.
        self._began_plain = state.get("began_plain", True)
        if self._began_plain:
            self._scorer = Scorer(self._scorer.config)

    def _trusts(self, batch: Batch) -> bool:
        """To look at a batch is to wait for its device, so there the first stands for them all."""
        if batch["input_ids"].is_cpu or self._trusts_lengths is None:
            self._trusts_lengths = has_its_own_mask(batch)
        return self._trusts_lengths

    def _prepare(self, run: Run) -> None:
        if run.config.train.meta_init:
            raise ConfigError("train.meta_init would discard the pretrained weights. Leave it out.")
        self._notices = Notices(run.rank == 0)
        config = load_config(self)
        self._aux_loss_weight = _aux_loss_weight_of(config)
        self._scorer, self._began_plain, self._trusts_lengths = Scorer(config), False, None
        self._tokenizer = load_tokenizer(self)
        self._encoder = build_encoder(self, config, self._tokenizer, self.max_length)
        self._corpus = Corpus(self.sources, self._encoder, run.config.run.seed, self._notices)


def _aux_loss_weight_of(config: Any) -> float:
    """The weight of the loss that spreads tokens over experts, if the model is to have one."""
    if not getattr(config, "output_router_logits", False):
        return 0.0
    if not hasattr(config, "router_aux_loss_coef"):
        raise ConfigError(
            "task.model: its config has no router_aux_loss_coef to weigh the router's loss by. "
            "Set task.model_options.output_router_logits to false."
        )
    return float(config.router_aux_loss_coef)


def _count(run: Run, counts: Mapping[str, Mapping[str, int]]) -> None:
    run.count("tokens", sum(found["tokens"] for found in counts.values()))
    for source, found in counts.items():
        for kind in filter(found.get, found):  # a row shows truncation only where there is any
            if run.split == "train":
                run.count(f"{source}/{kind}", found[kind])
            elif kind in ("tokens", "truncated"):
                run.collect(f"hf/{source}/{kind}", torch.tensor([found[kind]]))
