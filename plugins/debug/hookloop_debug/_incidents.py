"""The folders in `debug/incidents/`, each of which holds what it takes to run one step again.

`config.yaml`          the launch's config
`weights.safetensors`  or `weights-N.safetensors` for each rank, if they were sharded
`rank-N.safetensors`   a rank's batches, seeds, buffers and plugin states
`rank-N.json`          what happened on that rank, written last
"""

import json
import re
from pathlib import Path
from typing import Any

import attrs
import torch
from safetensors import SafetensorError
from torch import Tensor

from hookloop import ConfigError
from hookloop_debug import _storage
from hookloop_debug._text import FORMAT, error_summary, join_first

HOME = Path("debug", "incidents")


def folders(run_dir: Path) -> dict[Path, tuple[int, int]]:
    """Each incident's number and step, oldest first."""
    named = ((p, re.fullmatch(r"(\d+)-step-(\d+)", p.name)) for p in (run_dir / HOME).glob("*"))
    found = {path: (int(match[1]), int(match[2])) for path, match in named if match}
    return dict(sorted(found.items(), key=lambda pair: pair[1]))


@attrs.frozen
class Incident:
    """A failed step on disk. It reads the weights and each rank's batches from its folder."""

    folder: Path
    ranks: list[dict[str, Any]]
    """The facts of each rank that finished writing."""

    @classmethod
    def find(cls, path: Path, step: int | None) -> "Incident":
        """`path` is an incident's folder, or a run's, whose latest incident is then meant."""
        if not path.is_dir():
            raise ConfigError(f"{path} is no folder. Name a run's folder, or an incident's.")
        if any(path.glob("rank-*.json")):
            folder = path
        else:
            steps = {p: at for p, (_, at) in folders(path).items() if any(p.glob("rank-*.json"))}
            if not steps:
                raise ConfigError(
                    f"{path} has no incident. The debug plugin keeps one when a training step "
                    "raises or turns non-finite, but not for a failure in loading data, in "
                    "on_step_start or in an evaluation. If the run lacked the plugin, declare it "
                    "and train again."
                )
            if step is not None and step not in steps.values():
                kept = join_first(sorted(set(steps.values())), 10)
                raise ConfigError(f"{path} has no incident at step {step}. Choose from: {kept}.")
            folder = [p for p, at in steps.items() if step in (None, at)][-1]
        ranks = sorted(map(_read_facts, folder.glob("rank-*.json")), key=lambda each: each["rank"])
        if step not in (None, ranks[0]["step"]):
            raise ConfigError(f"{path} holds step {ranks[0]['step']}. Leave --step out.")
        return cls(folder, ranks)

    def missing_ranks(self) -> list[int]:
        return sorted({*range(self.ranks[0]["world_size"])} - {f["rank"] for f in self.ranks})

    def weight_files(self) -> list[Path]:
        if not self.ranks[0]["sharded"]:
            return [self.folder / "weights.safetensors"]
        if missing := self.missing_ranks():
            raise ConfigError(
                f"{self.folder} cannot be replayed: the weights were sharded, and rank "
                f"{join_first(missing)} ended without saving its part. Its rank-N.json files have "
                "the error. To keep a whole step, train with train.strategy=ddp or on one rank."
            )
        return [self.folder / f"weights-{facts['rank']}.safetensors" for facts in self.ranks]

    def weights(self) -> dict[str, Any]:
        parts = [_load(file, torch.device("cpu")) for file in self.weight_files()]
        whole: dict[str, Tensor] = {
            name: torch.cat([part.pop(name) for part in parts]) for name in self.ranks[0]["sharded"]
        }
        return {**parts[0], **whole}

    def step_of(self, rank: int, device: torch.device) -> Any:
        return _load(self.folder / f"rank-{rank}.safetensors", device)


_FACTS = {"summary", "step", "epoch", "rank", "world_size", "device", "task_declared"}
_FACTS |= {"observers", "steering", "sharded", "ids", "notes"}


def _read_facts(path: Path) -> dict[str, Any]:
    try:
        facts: dict[str, Any] = json.loads(path.read_bytes())
        newer = facts["format"] > FORMAT
        if not newer and (absent := _FACTS - facts.keys()):
            raise KeyError(min(absent))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _unreadable(path, error) from None
    if newer:
        raise ConfigError(f"{path} was written by a newer hookloop-debug. Upgrade to open it.")
    return facts


def _load(path: Path, device: torch.device) -> Any:
    try:
        return _storage.load(path, device)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> ConfigError:
    return ConfigError(f"cannot read {path} ({error_summary(error)}). Replay another incident.")
