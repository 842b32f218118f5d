"""The task's loss: what the model is asked for in one batch, and what is reported of it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hookloop import ConfigError, Mean, Run
from hookloop_hf._forward.batches import (
    Batch,
    has_its_own_mask,
    has_packed_rows,
    has_tokens_in_place,
)
from hookloop_hf._forward.heads import AllLogits
from hookloop_hf._forward.probe import choose_scorer
from hookloop_hf._forward.scorer import Scorer
from hookloop_hf._notices import Notices
from hookloop_hf._outside_code import ModuleHooks, outside_implementations

_BATCH_HOOKS = {"build_dataset", "build_collate", "build_loader", "fetch_batch", "compute_loss"}
_BATCH_HOOKS |= {"on_batch_start", "on_eval_batch_start", "train_step", "evaluate"}
"""The hooks that can make or change a batch before the model gets it."""


class CausalLoss:
    """Owns the way in which this run's batches go through the model."""

    def __init__(self, config: Any, notices: Notices) -> None:
        self.began_plain = False
        """Whether the run began with padded, masked batches, and so must go on with them."""
        self._notices = notices
        self._aux_loss_weight = _aux_loss_weight_of(config)
        self._plain = self._lean = Scorer(config)
        self._module_hooks: ModuleHooks | None = None
        self._has_named_hook = self._has_warned_of_packing = False
        self._batches_may_change = True
        self._logit_flops = 0
        """What the lean pass saves on a token that is no target, as throughput reckons FLOPs."""

    def fit_to(self, run: Run, model: nn.Module, wrapped: nn.Module, *, heeds_hooks: bool) -> None:
        """Tries the shortcuts on the model. Until then, batches go through it as they are."""
        self._batches_may_change = bool(outside_implementations(run, _BATCH_HOOKS))
        self._module_hooks = ModuleHooks(run, model) if heeds_hooks else None
        # Such a hook would see the trial's samples too. The trial takes all ranks or none.
        if any(run.all_gather(self._is_hooked())):
            return
        found = choose_scorer(
            *(model, wrapped, run.device),
            precision=run.config.train.precision,
            compiles=bool(run.config.train.compile),
            has_aux_loss=bool(self._aux_loss_weight),
        )
        self._lean = found or self._plain
        if type(self._lean.head) is not AllLogits:
            weights = model.get_output_embeddings().parameters()  # type: ignore[operator]
            self._logit_flops = sum(w.numel() * (6 if w.requires_grad else 4) for w in weights)

    def let_go_of_the_model(self) -> None:
        """Whoever made the task may keep it after the run."""
        self._lean, self._module_hooks = self._plain, None

    def __call__(self, run: Run, model: nn.Module, batch: Batch) -> dict[str, Mean]:
        scorer = self._plain if self.began_plain or self._is_hooked() else self._lean
        trusts_lengths = self._trusts_lengths(batch)
        total, losses, output = scorer.score(model, batch, trusts_lengths=trusts_lengths)
        loss, counts = total / max(1, len(losses)), batch["counts"]
        if self._aux_loss_weight and run.split == "train":  # It is no part of a perplexity.
            loss = loss + self._aux_loss_weight * output.aux_loss

        result = {"loss": Mean(loss, len(losses))}
        parts = losses.split([count["targets"] for count in counts.values()])
        for source, part in zip(counts, parts, strict=True):
            result[f"{source}/loss"] = Mean(part.mean(), len(part))
        _count(run, counts)
        if scorer is not self._plain and self._logit_flops:
            tokens = sum(count["tokens"] for count in counts.values())
            run.count("skipped_flops", (tokens - len(losses)) * self._logit_flops)
        return result

    def _is_hooked(self) -> bool:
        module = self._module_hooks and self._module_hooks.hooked_module()
        if module and not self._has_named_hook:
            self._has_named_hook = True
            self._notices.info(
                f"{module} has a forward hook, so the model gets padded batches and computes all "
                "logits. If the hook needs neither, set task.plain_forward to false for speed."
            )
        return bool(module)

    def _trusts_lengths(self, batch: Batch) -> bool:
        if not batch.get("lengths"):  # A plugin has made the batch.
            return False
        # To look at a mask is to wait for an accelerator, so there it takes a reason.
        looks = batch["input_ids"].is_cpu or self._batches_may_change
        if not looks or has_its_own_mask(batch):
            return True
        may_warn = has_packed_rows(batch) and not self._has_warned_of_packing
        if may_warn and not has_tokens_in_place(batch):
            self._has_warned_of_packing = True
            self._notices.warn(
                "a plugin has moved, added or cut off tokens in a batch of packed text, so the "
                "texts in a row now see each other. Have it pad on the right and set the batch's "
                "`lengths` to those of each row's texts, or remove that key if its own mask keeps "
                "the texts apart."
            )
        return False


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
