"""Keeps what `self.log` is given, in the place of Lightning's own collection.

Lightning's cannot be saved in mid-epoch, and its mean over ranks is wrong where they differ in
their samples. This one has the same arithmetic on one rank.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from hookloop_lightning._internals import batch_value
from hookloop_lightning._item import Item
from hookloop_lightning._ranks import Ranks

_FIRST = {"mean": 0.0, "sum": 0.0, "min": torch.inf, "max": -torch.inf}
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(["mean", "sum"], torch.add),
    "min": torch.min,
    "max": torch.max,
}


@attrs.define
class _Entry:
    """One name, as one hook logs it."""

    name: str
    suffix: str
    on_step: bool
    on_epoch: bool
    reduction: str
    to_logger: bool
    to_bar: bool
    is_partial: bool
    """Whether each rank has a part of it, as opposed to a value of its own."""
    metric: str | None
    """The path of the torchmetrics object in the module, if it is one."""
    latest: Tensor | None = None
    total: Tensor | None = None
    weight: int = 0

    def forked(self, on_step: bool) -> str:
        fork = ("_step" if on_step else "_epoch") if self.on_step and self.on_epoch else ""
        return f"{self.name}{fork}{self.suffix}"

    def add(self, value: Tensor, weight: int) -> None:
        if self.total is None:
            self.total = torch.full((), _FIRST[self.reduction], device=value.device)
        self.total = _COMBINE[self.reduction](self.total, value)
        self.weight += weight

    def result(self) -> Tensor | None:
        if self.total is None or self.reduction != "mean":
            return self.total
        return self.total / torch.tensor(self.weight)


class Logged:
    """Owns the values of the training's epoch, or of one evaluation.

    `log`, `metrics` and `reset` are called by Lightning, with its arguments.
    """

    def __init__(
        self,
        module: nn.Module,
        ranks: Ranks,
        publish: Callable[[str, Tensor, int], None],
        *,
        training: bool,
    ) -> None:
        """`publish` gets each value of a step, with its weight."""
        self.item: Item | None = None
        """The batch in hand."""
        self.is_muted = False
        self.always_synced: Collection[str] = ()
        self.dataloader_idx: int | None = None
        self._module = module
        self._ranks = ranks
        self._publish = publish
        self._training = training
        self._entries: dict[str, _Entry] = {}
        self._results: dict[str, tuple[_Entry, Tensor]] = {}
        """The epoch's values over all ranks, as `settle` found them."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, hook: str, name: str, value: Tensor | Metric, **options: Any) -> None:
        if self.is_muted:
            return
        index = self.dataloader_idx if options["add_dataloader_idx"] else None
        suffix = "" if index is None else f"/dataloader_idx_{index}"
        if (entry := self._entries.get(key := f"{hook}.{name}{suffix}")) is None:
            entry = self._entries[key] = self._new_entry(name, suffix, options)
        self._results.pop(key, None)
        is_real = self.item is None or not self.item.is_padding
        weight = (options["batch_size"] or self._weight()) * is_real
        latest = batch_value(value) if isinstance(value, Metric) else _wide(value)
        if entry.on_epoch and entry.metric is None and is_real:
            entry.add(latest * weight if entry.reduction == "mean" else latest, weight)
        if entry.on_step and isinstance(latest, Tensor):
            if weight:
                self._publish(entry.forked(on_step=True), latest, weight)
            is_synced = options["sync_dist"] and not options["rank_zero_only"]
            if self._ranks.size > 1 and (is_synced or name in self.always_synced):
                latest = self._over_ranks(latest, weight, entry.reduction)
            entry.latest = latest.detach()

    def add_mean(self, key: str, value: Tensor) -> None:
        """For a value of the batch that is not the module's to see. `take` gives its mean."""
        if key not in self._entries:
            self._entries[key] = _Entry(key, "", False, True, "mean", False, False, True, None)
        if weight := self._weight():
            self._entries[key].add(_wide(value.detach()) * weight, weight)

    def take(self, key: str) -> Tensor | None:
        self._entries.pop(key, None)
        return self._results.pop(key, (None, None))[1]

    def _weight(self) -> int:
        return 1 if self.item is None else self.item.weight

    def _new_entry(self, name: str, suffix: str, options: Mapping[str, Any]) -> _Entry:
        given = options["reduce_fx"]
        reduction = getattr(given, "__name__", str(given)).lower().replace("avg", "mean")
        if reduction not in _FIRST:
            raise ValueError(
                f"self.log({name!r}) has reduce_fx={given!r}. Choose from: {', '.join(_FIRST)}."
            )
        return _Entry(
            *(name, suffix, options["on_step"], options["on_epoch"], reduction),
            to_logger=options["logger"],
            to_bar=options["prog_bar"],
            is_partial=self.item is not None or options["sync_dist"],
            metric=options["metric_attribute"],
        )

    def _over_ranks(self, value: Tensor, weight: int, reduction: str) -> Tensor:
        value = value if weight else torch.full_like(value, _FIRST[reduction])
        if reduction != "mean":
            return self._ranks.reduce(value, reduction)
        parts = torch.stack([value * weight, torch.full_like(value, weight)])
        sums = self._ranks.reduce(parts, "sum")
        return sums[0] / sums[1]

    def settle(self) -> None:
        """Combines the epoch's values over the ranks, all of which must call it."""
        own = {k: e for k, e in self._entries.items() if e.on_epoch and k not in self._results}
        device = getattr(self._module, "device", None)
        sent = own if self._ranks.size == 1 else {key: _moved(e, "cpu") for key, e in own.items()}
        parts: dict[str, list[_Entry]] = {}
        for entries in self._ranks.gather(sent):
            for key, entry in entries.items():
                parts.setdefault(key, []).append(_moved(entry, device))
        for key, (whole, *others) in parts.items():
            # The sum of values that each rank has logged at the epoch's end would count them twice.
            for other in others if whole.is_partial or whole.reduction != "sum" else ():
                if other.total is not None:
                    whole.add(other.total, other.weight)
            if (result := self._result_of(whole)) is not None:
                self._results[key] = whole, result

    def _result_of(self, entry: _Entry) -> Tensor | None:
        if entry.metric is None:
            return entry.result()
        result = self._module.get_submodule(entry.metric).compute()  # type: ignore[operator]
        if not isinstance(result, Tensor) or result.numel() != 1:
            raise ValueError(
                f"the metric that is logged as {entry.name!r} computes several numbers. Call its "
                "compute() at the epoch's end, and log each number under a name of its own."
            )
        return result

    def metrics(self, on_step: bool) -> dict[str, dict[str, Tensor]]:
        found: dict[str, dict[str, Tensor]] = {"callback": {}, "log": {}, "pbar": {}}
        for entry, value in self._of_step() if on_step else self._of_epoch():
            forked = entry.forked(on_step)
            if entry.to_logger:
                found["log"][forked] = value
            if self._training or not on_step:
                found["callback"] |= {entry.name + entry.suffix: value, forked: value}
            if entry.to_bar:
                found["pbar"][forked] = value
        return found

    def _of_step(self) -> list[tuple[_Entry, Tensor]]:
        suffixes = ("", f"/dataloader_idx_{self.dataloader_idx}")
        current = (entry for entry in self._entries.values() if entry.suffix in suffixes)
        return [(entry, entry.latest) for entry in current if entry.latest is not None]

    def _of_epoch(self) -> list[tuple[_Entry, Tensor]]:
        """Until the next `settle`, a value that has just been logged is this rank's own."""
        found = dict(self._results)
        for key, entry in self._entries.items():
            could_hang = entry.metric is not None and self._ranks.size > 1
            if entry.on_epoch and key not in found and not could_hang:
                found |= (
                    {} if (result := self._result_of(entry)) is None else {key: (entry, result)}
                )
        return list(found.values())

    def of_epoch(self) -> dict[str, Tensor]:
        """By the names that Lightning gives its loggers."""
        return {entry.forked(on_step=False): value for entry, value in self._of_epoch()}

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        if fx is not None:  # Lightning drops a hook's values when it takes an epoch to begin.
            return
        for entry in (*self._entries.values(), *(entry for entry, _ in self._results.values())):
            if entry.metric is not None:
                self._module.get_submodule(entry.metric).reset()  # type: ignore[operator]
        self.forget()

    def forget(self) -> None:
        self._entries, self._results = {}, {}

    def state_dict(self) -> dict[str, Any]:
        return {key: attrs.asdict(entry, recurse=False) for key, entry in self._entries.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._entries = {key: _Entry(**fields) for key, fields in state.items()}


def _wide(value: Tensor) -> Tensor:
    is_wide = value.dtype in (torch.float32, torch.float64)
    return value if is_wide else value.to(torch.get_default_dtype())


def _moved(entry: _Entry, device: Any) -> _Entry:
    total = None if entry.total is None else entry.total.to(device)
    return attrs.evolve(entry, total=total, latest=None)
