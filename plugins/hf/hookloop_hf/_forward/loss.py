"""The task's loss: what the model is asked for in one batch, and what is reported of it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hookloop import ConfigError, Mean, Run
from hookloop_hf._forward.batches import Batch, has_its_own_mask
from hookloop_hf._forward.probe import choose_scorer
from hookloop_hf._forward.scorer import Scorer


class CausalLoss:
    """Owns the way in which this run's batches go through the model."""

    def __init__(self, config: Any) -> None:
        self.began_plain = False
        """Whether the run began with padded, masked batches, and so must go on with them."""
        self._config = config
        self._aux_loss_weight = _aux_loss_weight_of(config)
        self._lean: Scorer | None = None
        self._trusts_lengths: bool | None = None

    def fit_to(self, run: Run, model: nn.Module, wrapped: nn.Module) -> None:
        """Tries the shortcuts on the model. Until then, batches go through it as they are."""
        options, has_aux_loss = run.config.train, bool(self._aux_loss_weight)
        self._lean = choose_scorer(
            *(model, wrapped, run.device),
            precision=options.precision,
            compiles=bool(options.compile),
            has_aux_loss=has_aux_loss,
        )

    def __call__(self, run: Run, model: nn.Module, batch: Batch) -> dict[str, Mean]:
        scorer = self._lean if self._lean and not self.began_plain else Scorer(self._config)
        # To look at a batch is to wait for its device, so there the first stands for them all.
        if batch["input_ids"].is_cpu or self._trusts_lengths is None:
            self._trusts_lengths = has_its_own_mask(batch)
        total, losses, output = scorer.score(model, batch, trusts_lengths=self._trusts_lengths)
        loss, counts = total / max(1, len(losses)), batch["counts"]
        if self._aux_loss_weight and run.split == "train":  # It is no part of a perplexity.
            loss = loss + self._aux_loss_weight * output.aux_loss

        result = {"loss": Mean(loss, len(losses))}
        parts = losses.split([count["targets"] for count in counts.values()])
        for source, part in zip(counts, parts, strict=True):
            result[f"{source}/loss"] = Mean(part.mean(), len(part))
        _count(run, counts)
        return result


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
