"""What a task or a plugin moves on by itself: generators, schedulers, optimizers, other models."""

import logging
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from hookloop._checkpoints.encoding import decode, encode
from hookloop._data.contents import Contents
from hookloop._data.generators import Generators, is_own_generator
from hookloop._model.search import reachable

logger = logging.getLogger("hookloop")

_SAMPLED = 64


class HeldObjects:
    """Owns the search for such objects, and a checksum of each from when it was first seen.

    A generator is restored. The others may be large, or may be built anew on purpose, so only
    their checksums are saved, and a resumed launch names those that have not come back.
    """

    def __init__(
        self,
        plugins: Mapping[str, object],
        *,
        stateful: Collection[str],
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        schedulers: Collection[object],
        data: Collection[Contents],
        ranks: tuple[int, int],
    ) -> None:
        """`ranks` are this rank and the number of ranks. The `data` saves its own generators."""
        self._plugins = plugins
        self._stateless = {name: each for name, each in plugins.items() if name not in stateful}
        self._model = model
        self._optimizers = optimizers
        self._schedulers = schedulers
        self._data = data
        self._ranks = list(ranks)
        self._first: dict[str, int] = {}
        self._saved: Mapping[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        changed = {}
        for path, value, checksum in self._checksums():
            # A module that turns up late may be a frozen teacher, which is loaded on first use.
            may_be_frozen = isinstance(value, nn.Module) and not isinstance(value, AveragedModel)
            if self._first.setdefault(path, checksum if may_be_frozen else -1) != checksum:
                changed[path] = checksum
        generators = self._generators().states()
        state = {"ranks": self._ranks, "checksums": changed, "generators": generators}
        return encode(state, "a task's generators") if changed or generators else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved = decode(state)

    def finish_resuming(self) -> None:
        """Call this after `on_train_start`, in which a plugin may have made these objects."""
        saved, self._saved = self._saved, {}
        now = {path: checksum for path, _, checksum in self._checksums()}
        # What had changed before this launch is still unlike what the next one will build.
        self._first = now | dict.fromkeys(saved.get("checksums", ()), -1)
        if saved.get("ranks") == self._ranks:
            self._generators().restore(saved["generators"])
        lost = [path for path, then in saved.get("checksums", {}).items() if now.get(path) != then]
        if lost and self._ranks[0] == 0:
            logger.warning(
                "%s had changed during the training, and no checkpoint holds it, so it starts "
                "afresh. Unless it is rebuilt before its next use, return its state_dict() from "
                "that of the task or plugin, and load it in load_state_dict.",
                ", ".join(lost),
            )

    def _generators(self) -> Generators:
        found = {path: each for path, each in reachable(self._stateless) if is_own_generator(each)}
        for path, module in self._model.named_modules(prefix="model"):
            found |= {f"{path}.{k}": v for k, v in vars(module).items() if is_own_generator(v)}
        of_data = {id(part.value) for data in self._data if found for part in data.parts()}
        return Generators({path: each for path, each in found.items() if id(each) not in of_data})

    def _checksums(self) -> Iterator[tuple[str, object, int]]:
        saved = {*self._model.parameters(), *_parameters_of(self._optimizers)}
        for path, value in reachable(self._plugins):
            if isinstance(value, LRScheduler) and value not in self._schedulers:
                yield path, value, value.last_epoch
            elif isinstance(value, Optimizer) and value not in self._optimizers:
                own = [each for each in _parameters_of([value]) if each not in saved]
                moments = [x for p in own for x in value.state.get(p, {}).values()]
                yield path, value, _checksum([*own, *moments])
            elif isinstance(value, nn.Module):
                yield path, value, _checksum(p for p in value.parameters() if p not in saved)


def _parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def _checksum(values: Iterable[Any]) -> int:
    """Of a few numbers from each ordinary tensor. It does not depend on their device."""
    checksum = 0
    for value in values:
        if type(value) not in (Tensor, nn.Parameter) or not _is_readable(value):
            continue
        sample = value.detach().flatten()[:: value.numel() // _SAMPLED + 1]
        checksum = zlib.crc32(sample.cpu().float().numpy().tobytes(), checksum)
    return checksum


def _is_readable(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.is_floating_point() and not tensor.is_meta
