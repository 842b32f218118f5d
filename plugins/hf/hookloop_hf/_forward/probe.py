"""Finds the least wasteful way to score a model that still gives what its own forward does."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from hookloop.kit import is_sharded, map_leaves
from hookloop_hf._forward.batches import Batch, collate
from hookloop_hf._forward.heads import AllLogits, ChunkedLoss, Head, TargetLogits
from hookloop_hf._forward.scorer import Layout, Scorer
from hookloop_hf._tokens.encoder import NO_LABEL, TokenizedSample

logger = logging.getLogger("hookloop.hf")

_LENGTHS = (6, 5, 4, 3)
_LEAK = 1e-2
"""The share of a later token's effect that rounding may carry to an earlier one, as in experts."""
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_scorer(
    model: Any,
    wrapped: nn.Module,
    device: torch.device,
    *,
    precision: str,
    compiles: bool,
    has_aux_loss: bool,
) -> Scorer | None:
    """`wrapped` is `model` as the ranks share it. Every rank must call this."""
    if not hasattr(model, "get_output_embeddings"):  # A plugin has put it in a module of its own.
        return None
    autocast = torch.autocast(device.type, _AUTOCAST.get(precision), precision in _AUTOCAST)
    with torch.no_grad(), autocast, _evaluating(model):
        probe = _Probe(model, wrapped, device, is_half=precision in _AUTOCAST)
        is_causal = probe.needs_no_mask()
        layout: Layout = "masked"
        # The router's loss is taken over one pass, and needs the mask to leave padding out.
        if is_causal and not has_aux_loss:
            # Under FSDP each pass is a collective, so all ranks must make the same number. And
            # groups have so many shapes that the compiler would reach its limit of graphs.
            needs_one_pass = compiles or any(map(is_sharded, model.parameters()))
            layout = "padded" if needs_one_pass else "grouped"
        # The compiler would have to break its graph at each layer's attention.
        packs = is_causal and not compiles and _may_pack(model) and probe.packs()
        return Scorer(probe.config, layout, _window_of(probe.config) if packs else 0, probe.head())


def _may_pack(model: Any) -> bool:
    """Flash attention takes no mask, so a model that supports it has nothing else in its masks."""
    kernel = model.config.get_text_config()._attn_implementation
    is_apt = model.is_backend_compatible() and model._supports_flash_attn
    return bool(is_apt and (kernel == "sdpa" or "flash" in kernel))


def _window_of(config: Any) -> float:
    """The length up to which every layer attends to all earlier tokens."""
    sizes = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return min((size for size in sizes if size), default=math.inf)


class _Probe:
    """Owns a small batch, and the logits that the model gives each of its samples alone."""

    def __init__(
        self, model: Any, wrapped: nn.Module, device: torch.device, *, is_half: bool
    ) -> None:
        self.config = model.config.get_text_config()
        self._model, self._wrapped = model, wrapped
        draws = torch.Generator().manual_seed(0)
        # Special tokens, such as an image's, tend to lie at the ends of a vocabulary.
        low, high = self.config.vocab_size // 4, self.config.vocab_size // 2 + 1
        samples = [torch.randint(low, high, (n,), generator=draws).tolist() for n in _LENGTHS]
        batch = collate([("", TokenizedSample(x, [NO_LABEL, *x[1:]], False)) for x in samples], 0)
        self._batch: Batch = map_leaves(lambda x: x.to(device) if torch.is_tensor(x) else x, batch)
        rows = [torch.tensor([sample], device=device) for sample in samples]
        alone = [self._own_logits(row, attention_mask=torch.ones_like(row))[:-1] for row in rows]
        self._expected = torch.cat(alone)
        is_half |= any(each.dtype != torch.float32 for each in model.parameters())
        # An accelerator may round products to TF32.
        self._tolerance = 5e-2 if is_half else 1e-4 if device.type == "cpu" else 5e-3

    def needs_no_mask(self) -> bool:
        unmasked = Scorer(self.config, "padded")
        return self._holds(lambda: self._agrees(self._logits(unmasked)) and self._is_causal())

    def packs(self) -> bool:
        packing = Scorer(self.config, packs_up_to=math.inf)
        return self._holds(
            lambda: self._agrees(self._logits(packing)) and self._keeps_apart(packing)
        )

    def head(self) -> Head:
        layer, plain = self._model.get_output_embeddings(), Scorer(self.config, "padded")
        if layer is None or _lies_in_recomputed(layer, self._model):
            return AllLogits()
        is_linear = type(layer).forward is nn.Linear.forward and "forward" not in vars(layer)
        if is_linear and layer.out_features == self._expected.shape[-1]:
            chunked = attrs.evolve(plain, head=ChunkedLoss(layer))
            if self._holds(lambda: self._hands_loss_on(chunked, plain)):
                return chunked.head
        at_targets = TargetLogits(layer)
        is_same = self._holds(
            lambda: self._agrees(self._logits(plain, at_targets), self._logits(plain))
        )
        return at_targets if is_same else AllLogits()

    def _holds(self, check: Callable[[], bool]) -> bool:
        try:
            return check()
        except Exception:  # A model may raise anything at inputs that it was not written for.
            logger.debug("the model does not take this shortcut", exc_info=True)
        if hasattr(self._model, "reset_iter_state"):  # FSDP is still in the middle of that pass.
            self._model.reset_iter_state()
        return False

    def _own_logits(self, row: Tensor, **inputs: Tensor) -> Tensor:
        logits: Tensor = self._wrapped(input_ids=row, use_cache=False, **inputs).logits
        return logits[0].float()

    def _logits(self, scorer: Scorer, head: AllLogits | None = None) -> Tensor:
        return (head or AllLogits()).logits(*scorer.plan(self._wrapped, self._batch, [])).float()

    def _agrees(self, found: Tensor, expected: Tensor | None = None) -> bool:
        """It goes by the median token, as rounding may send a few to other experts."""
        expected = self._expected if expected is None else expected
        errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
        return found.shape == expected.shape and bool(errors.median() <= self._tolerance)

    def _is_causal(self) -> bool:
        """Other tokens in a row's second half must leave the first half's logits as they were.

        Passes of one shape round alike, so this shows what half precision's tolerance would hide.
        """
        row = self._batch["input_ids"][:1]
        half = row.shape[1] // 2
        other = torch.cat([row[:, :half], row[:, half:] + 1], 1)
        change = (self._own_logits(other) - self._own_logits(row)).norm(dim=-1)
        return bool(change[:half].median() <= _LEAK * change[half:].median())

    def _keeps_apart(self, packing: Scorer) -> bool:
        """A NaN in the first sample reaches whatever sees it, however faintly and in any dtype."""

        def poison(_module: nn.Module, _inputs: object, embedded: Tensor) -> Tensor:
            embedded = embedded.clone()
            embedded[:, : _LENGTHS[0]] = torch.nan
            return embedded

        with self._model.get_input_embeddings().register_forward_hook(poison):
            has_nan = self._logits(packing).isnan().any(-1).tolist()
        return has_nan == [place < _LENGTHS[0] - 1 for place in range(len(has_nan))]

    def _hands_loss_on(self, chunked: Scorer, plain: Scorer) -> bool:
        """A model that scales or caps its logits does that to the sum too, which shows."""
        found, expected = (each.score(self._wrapped, self._batch) for each in (chunked, plain))
        is_untouched = torch.equal(found.total, found.each.sum())
        return is_untouched and self._agrees(found.each[None], expected.each[None])


def _lies_in_recomputed(layer: nn.Module, model: nn.Module) -> bool:
    """A module around the layer may be run again in the backward pass, with no stand-in there.

    Activation checkpointing gives a module a `forward` of its own.
    """
    wrapped = (each for each in model.modules() if each is not layer and "forward" in vars(each))
    return any(layer in each.modules() for each in wrapped)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Turns dropout off without `eval()`, at which transformers would choose its kernels anew."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
