"""A step's gradients, measured on the device now and read later."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hookloop import Run
from hookloop.kit import is_replica, is_sharded, local_shard
from hookloop_debug._text import join_first, naming, step_name

_LARGEST = 5


@attrs.frozen
class GradientStats:
    """One step's statistics of each gradient, which stay on the device until `read` is called."""

    facts: dict[str, Any]
    sizes: dict[str, int]
    """The parameters that have a gradient, in the order of `sums`."""
    sums: Tensor
    """For each: the norm, and the sum and the maximum of the magnitudes."""
    sharded: bool

    @classmethod
    @torch.no_grad()
    def take(cls, run: Run, update: str | None, *, overflow: bool) -> "GradientStats":
        parameters = dict(run.model.named_parameters())
        if update is not None:
            own = parameters_of(run.model, run.optimizers)
            parameters = {name: parameters[name] for name in own}
        found = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        sharded = any(map(is_sharded, parameters.values()))
        rows = [torch.zeros(0, 3, device=run.device)]
        for gradient in found.values():
            is_copy = is_replica(gradient) if is_sharded(gradient) else sharded and run.rank > 0
            rows.append(_sums(local_shard(gradient), counts=not is_copy).to(run.device)[None])
        trainable = [name for name, p in parameters.items() if p.requires_grad]
        limit, norm = run.config.train.clip_norm, run.grad_norm
        facts = {
            "step": run.step + 1,
            **naming(update),
            "loss": run.loss,
            "norm": norm,
            "clip_ratio": None if limit is None or norm is None else norm / limit,
            "fp16_overflow": overflow,
            "with_gradient": len(found),
            "without_gradient": [name for name in trainable if name not in found],
            "frozen": len(parameters) - len(trainable),
        }
        return cls(facts, {name: g.numel() for name, g in found.items()}, torch.cat(rows), sharded)


def parameters_of(model: nn.Module, optimizers: Sequence[Optimizer]) -> list[str]:
    """The names of the model's parameters that these optimizers hold."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    held = {id(parameter) for group in groups for parameter in group["params"]}
    return [name for name, parameter in model.named_parameters() if id(parameter) in held]


def _sums(gradient: Tensor, *, counts: bool) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    if not counts or not values.numel():
        return torch.zeros(3)
    size = values.abs()
    wide = torch.promote_types(size.dtype, torch.float32)
    norm = torch.linalg.vector_norm(size, dtype=wide)
    return torch.stack([norm, size.sum(dtype=wide), size.max().to(wide)])


def read(measurements: list[GradientStats], run: Run) -> list[dict[str, Any]]:
    """The reports, on rank 0. Sharded gradients make this a collective."""
    mine = [dict(zip(m.sizes, m.sums.tolist(), strict=True)) for m in measurements]
    ranks = run.all_gather(mine) if any(m.sharded for m in measurements) else [mine]
    if run.rank > 0:
        return []
    return [_report(m, parts) for m, *parts in zip(measurements, *ranks, strict=True)]


def _report(measurement: GradientStats, ranks: list[dict[str, list[float]]]) -> dict[str, Any]:
    sizes, norms, totals, peaks = measurement.sizes, {}, {}, {}
    for name in sizes:
        norm, total, peak = zip(*(rank[name] for rank in ranks if name in rank), strict=True)
        norms[name], totals[name], peaks[name] = math.hypot(*norm), sum(total), _highest(peak)
    finite = [name for name in sizes if math.isfinite(peaks[name])]
    largest = sorted(finite, key=norms.__getitem__, reverse=True)[:_LARGEST]
    elements = sum(sizes.values())
    return {
        **measurement.facts,
        "max_abs": _highest(list(peaks.values())) if elements else None,
        "mean_abs": sum(totals.values()) / elements if elements else None,
        "largest": {name: norms[name] for name in largest},
        "all_zero": [name for name in sizes if peaks[name] == 0],
        "nonfinite": [name for name in sizes if not math.isfinite(peaks[name])],
    }


def _highest(values: Any) -> float:
    return math.nan if any(map(math.isnan, values)) else float(max(values))


def summary(report: dict[str, Any]) -> str:
    ratio, have = report["clip_ratio"], report["with_gradient"]
    parts = [f"norm {report['norm']:.3g}" + (f" ({ratio:.3g} x clip_norm)" if ratio else "")]
    parts.append(f"{have} of {have + len(report['without_gradient'])} parameters")
    for name, norm in list(report["largest"].items())[:1]:
        parts.append(f"largest {name} ({norm:.3g})")
    if report["without_gradient"]:
        parts.append(f"none for {join_first(report['without_gradient'])}")
    if report["fp16_overflow"]:
        parts.append("fp16 overflow, which lowers the loss scale")
    elif report["nonfinite"]:
        parts.append(f"non-finite in {join_first(report['nonfinite'])}")
    return f"gradient of {step_name(report['step'], report.get('update'))}: {'; '.join(parts)}"
