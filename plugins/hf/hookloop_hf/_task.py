"""The task: the hooks that join the sources and the model to the loop."""

import functools
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from attrs.validators import ge, optional
from torch import nn
from torch.nn import functional

from hookloop import ConfigError, Mean, Run, hookimpl
from hookloop_hf import _pretrained as pretrained
from hookloop_hf._batches import Batch, collate
from hookloop_hf._encoder import SampleEncoder
from hookloop_hf._sources import MixedDataset, Source, SourceDataset, find_files

logger = logging.getLogger("hookloop.hf")

_DEFAULT_LENGTH = 1024
_SPOT_CHECKED = 64


def _check_sources(_task: object, _field: object, sources: Mapping[str, Source]) -> None:
    for name in sources:
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError(f"{name!r} will name metrics. Use letters, digits, '_', '.' and '-'.")
    weights = {name: source.weight for name, source in sources.items() if source.files}
    if not weights:
        raise ValueError("there is nothing to train on. Write {NAME: {files: train.jsonl}}.")
    if any(weights.values()) and (lacking := [name for name in weights if not weights[name]]):
        raise ValueError(f"'{lacking[0]}' has no weight, as others do. Give all one, or none.")


@attrs.define(kw_only=True, eq=False)
class CausalLM(pretrained.Pretrained):
    """Fine-tunes a Hugging Face causal language model on JSON Lines files."""

    sources: dict[str, Source] = attrs.field(validator=_check_sources)
    """The data, by name: lines of `text`, of `prompt` and `completion`, or of `messages`."""
    max_length: int | None = attrs.field(default=None, validator=optional(ge(2)))
    """A sample's tokens beyond this many are cut off. Default: 1024, or the model's context if
    that is shorter."""

    _aux_loss_weight: float = attrs.field(init=False, repr=False)
    _tokenizer: Any = attrs.field(init=False, repr=False)
    _encoder: SampleEncoder = attrs.field(init=False, repr=False)
    _checksums: dict[str, list[int]] = attrs.field(init=False, repr=False, factory=dict)
    _is_rank_zero: bool = attrs.field(init=False, repr=False, default=True)

    @hookimpl
    def build_dataset(self, run: Run, split: str) -> MixedDataset | None:
        # Sorting keeps the order in the YAML from changing the result.
        sources = sorted(self.sources.items())
        if split not in ("train", "val"):
            return None
        if split == "val":
            self._warn_of_overlap()
            found = {
                n: SourceDataset(s.val_files, self._encoder) for n, s in sources if s.val_files
            }
            return self._spot_check(MixedDataset(found), split) if found else None
        self._prepare(run)  # "train" is asked for first
        found = {n: SourceDataset(s.files, self._encoder) for n, s in sources if s.files}
        self._checksums = {n: [file.checksum() for file in s.files] for n, s in found.items()}
        weights = [source.weight for _, source in sources if source.weight]
        return self._spot_check(MixedDataset(found, weights, run.config.run.seed), split)

    @hookimpl
    def build_collate(self) -> Callable[[list[Any]], Batch]:
        return functools.partial(collate, pad_id=self._encoder.pad_id)

    @hookimpl
    def build_model(self) -> nn.Module:
        model = pretrained.load_model(self)
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        total = sum(p.numel() for p in model.parameters())
        self._info(f"training {trained:,} of {total:,} parameters of {self.model}")
        if self.dtype == "bf16" and self.lora is None:
            self._warn(
                "bf16 weights round small updates away. For a whole model, leave out task.dtype "
                "and set train.precision to bf16."
            )
        return model

    @hookimpl
    def compute_loss(self, run: Run, model: nn.Module, batch: Batch) -> dict[str, Mean]:
        output = model(
            input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False
        )
        # Not the model's own loss, which is one mean, and takes a softmax of prompts and padding.
        scored, counts = batch["scored"], batch["counts"]
        logits = output.logits.flatten(0, 1).index_select(0, scored - 1).float()
        labels = batch["labels"].flatten()[scored]
        losses = functional.cross_entropy(logits, labels, reduction="none")
        loss = losses.sum() / max(1, len(losses))
        if self._aux_loss_weight and run.split == "train":  # it is no part of a perplexity
            loss = loss + self._aux_loss_weight * output.aux_loss

        result = {"loss": Mean(loss, len(losses))}
        parts = losses.detach().split([count["targets"] for count in counts.values()])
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
                self._warn(
                    f"{source}: {cut:,} of the {counters[f'{source}/samples']:,} samples trained "
                    f"on were truncated to {self._encoder.max_length:,} tokens, and "
                    f"{counters.get(f'{source}/no_target', 0):,} had nothing left to learn"
                )
        weights = pretrained.whole_weights(run.model, keep=run.rank == 0)
        if run.rank == 0 and run.holds_dir():
            folder = run.dir / "hf"
            if moved := pretrained.save(run.model, weights, self._tokenizer, folder):
                logger.info("the earlier result has moved to %s", moved)
            logger.info("the result is in %s, for from_pretrained", folder)

    @hookimpl(optionalhook=True)
    def decode_sample(self, batch: Batch, index: int) -> str:
        """For the debug plugin."""
        ids = batch["input_ids"][index][batch["attention_mask"][index] == 1]
        return str(self._tokenizer.decode(ids))

    def state_dict(self) -> dict[str, Any]:
        return {"checksums": self._checksums}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # This only warns, because a run that stopped at a bad line must be able to resume once the
        # line is mended.
        for source, checksums in state["checksums"].items():
            if self._checksums.get(source, checksums) != checksums:
                self._warn(f"{source}: the training samples have changed since the checkpoint")

    def _prepare(self, run: Run) -> None:
        if run.config.train.meta_init:
            raise ConfigError("train.meta_init would discard the pretrained weights. Leave it out.")
        self._is_rank_zero = run.rank == 0
        config = pretrained.load_config(self)
        self._aux_loss_weight = _aux_loss_weight_of(config)
        self._tokenizer = pretrained.load_tokenizer(self)
        context = getattr(config, "max_position_embeddings", None) or 0
        length = self.max_length or _DEFAULT_LENGTH
        if self.max_length and 0 < context < length:
            raise ConfigError(f"task.max_length: the model takes {context} tokens. Lower it.")
        length = context if 0 < context < length else length
        self._encoder = SampleEncoder(self._tokenizer, length, config.vocab_size)

    def _warn_of_overlap(self) -> None:
        """Warns of validation files that a pattern such as `data/*.jsonl` trains on too."""
        sources = self.sources.values()
        trained = {path.resolve() for source in sources for path in find_files(source.files)}
        for path in find_files(pattern for source in sources for pattern in source.val_files):
            if path.resolve() in trained:
                self._warn(f"{path} is trained on too, so validation flatters the model")

    def _spot_check(self, mix: MixedDataset, split: str) -> MixedDataset:
        """Tokenizes a few samples from all over each source, to report problems before training."""
        for name, samples in mix.sources.items():
            size, limit = len(samples), self._encoder.max_length
            count = min(size, _SPOT_CHECKED)
            tried = [samples[index * size // count] for index in range(count)]
            where = f"{name} ({split})"
            if not any(tokens.targets for tokens in tried):
                raise ConfigError(
                    f"{where}: none of {count} samples tried has anything to learn in its first "
                    f"{limit} tokens. Raise task.max_length, or shorten the prompts."
                )
            quota = mix.quotas[name]
            share = f", {quota:,} an epoch" if quota != size else ""
            self._info(f"{where}: {size:,} sample{'s' * (size > 1)}{share}")
            if cut := sum(tokens.truncated for tokens in tried):
                self._warn(
                    f"{where}: {cut} of {count} samples tried are truncated to {limit:,} tokens "
                    "(task.max_length)"
                )
        return mix

    def _info(self, notice: str) -> None:
        if self._is_rank_zero:
            logger.info("%s", notice)

    def _warn(self, notice: str) -> None:
        if self._is_rank_zero:
            logger.warning("%s", notice)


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
