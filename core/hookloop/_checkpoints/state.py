"""Maps the owners' states to the stored format and back. docs/checkpoint-format.md lists it."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, Protocol

import attrs

from hookloop._checkpoints.encoding import decode, encode
from hookloop._checkpoints.form_table import FormTable
from hookloop._checkpoints.model import ModelState
from hookloop._checkpoints.optimizers import OptimizerState
from hookloop._config.problems import ConfigError
from hookloop._optim.modes import OptimizerModes

FORMAT = 1


class Owner(Protocol):
    """Anything that owns a piece of the run's state."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@attrs.frozen(kw_only=True, eq=False)
class RunState:
    """Owns the layout of a checkpoint. It changes nothing except through the owners' methods."""

    position: Owner
    requests: Owner
    metrics: Owner
    rows: Owner
    update: Owner
    feed: Owner
    sampling: Owner | None
    data: object
    """The user's training data, whose own state is part of the feed's."""
    plugins: Owner
    attributes: Owner
    held: Owner
    auto_size: Owner | None
    model: ModelState
    optimizers: Sequence[OptimizerState]
    gradients: Owner | None
    modes: OptimizerModes
    forms: FormTable
    config: Mapping[str, Any]
    maths: dict[str, Any]
    """The settings that shape the weights, which a resume compares."""
    world_size: int

    def gather(self) -> dict[str, Any]:
        position, rows = self.position.state_dict(), self.rows.state_dict()
        update = self.update.state_dict()
        loop = {
            "epoch": position["epoch"],
            "total_steps": position["total_steps"],
            "length": position["length"],
            "progress": {**position["events"], "waiting": rows["waiting"], "row": rows["row"]},
            **self.requests.state_dict(),
            "grad_norm": update.pop("grad_norm"),
            "updated": update.pop("updated"),
            "latest": rows["latest"],
            "pooled": rows["pooled"],
            "updater": update,
            "recorder": self.metrics.state_dict(),
            "switches": self.model.changed_switches(),
        }
        data = encode(self.feed.state_dict(), "the training data", self.data)
        state = {
            "format": FORMAT,
            "step": position["step"],
            "world_size": self.world_size,
            "config": encode(self.config, "the config"),
            "maths": encode(self.maths, "the config"),
            "metrics": encode(rows["row"] | rows["waiting"], "the metrics"),
            **self.model.weight_entries(self.modes),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "loop": encode(loop, "the loop's state"),
            "rank": {"data": data, "plugins": self.plugins.state_dict()},
        }
        if self.sampling is not None:
            state["sampler"] = encode(self.sampling.state_dict(), "the sampler's order")
        if self.gradients is not None:
            state["gradients"] = self.gradients.state_dict()
        if attributes := self.attributes.state_dict():
            state["rank"]["attributes"] = attributes
        if held := self.held.state_dict():
            state["rank"]["held"] = held
        if self.auto_size is not None:
            state["rank"]["auto_size"] = self.auto_size.state_dict()
        return self.forms.set_aside(state)

    def load_weights(self, saved: Mapping[str, Any]) -> None:
        self.model.load_weights(saved["model"])

    def load_training_weights(self, saved: Mapping[str, Any]) -> None:
        """Puts the weights from which the optimizers carry on in place of the scored ones."""
        if "training_weights" in saved:
            saved = self.forms.put_back(saved)
            self.model.load_weights(saved["model"] | saved["training_weights"])

    def keep_scored_weights(self, saved: Mapping[str, Any]) -> None:
        """Puts the restored optimizers in eval mode, with the checkpoint's scored weights."""
        if self.modes.is_training:
            self.modes.eval()  # This moves weights that are those of eval mode already.
            self.load_weights(self.forms.put_back(saved))

    def load_progress(self, saved: Mapping[str, Any]) -> None:
        """Restores where the run stood."""
        loop = decode(saved["loop"])
        events = loop["progress"]
        self.position.load_state_dict({**loop, "step": saved["step"], "events": events})
        self.rows.load_state_dict(
            {**events, "latest": loop["latest"], "pooled": loop.get("pooled")}
        )
        self.requests.load_state_dict(loop)
        self.metrics.load_state_dict(loop["recorder"])
        self.update.load_state_dict({**loop, **loop["updater"]})
        self.attributes.load_state_dict(saved["rank"].get("attributes", {}))
        self.held.load_state_dict(saved["rank"].get("held", {}))
        if self.auto_size is not None:
            self.auto_size.load_state_dict(saved["rank"].get("auto_size", {}))
        self.feed.load_state_dict(decode(saved["rank"]["data"], owner=self.data))
        if self.sampling is not None and "sampler" in saved:
            self.sampling.load_state_dict(decode(saved["sampler"]))
        if self.gradients is not None:
            self.gradients.load_state_dict(saved.get("gradients", {}))
        self.model.load_switches(loop["switches"])

    def load_plugins_and_optimizers(self, saved: Mapping[str, Any], *, changed: bool) -> None:
        """This comes last, because a schedule needs the length that the run has from here on."""
        self.plugins.load_state_dict(saved["rank"]["plugins"])
        for optimizer, state in zip_longest(self.optimizers, saved["optimizers"]):
            if optimizer is not None:
                optimizer.restore(state, changed=changed)


def has_progress(saved: Mapping[str, Any]) -> bool:
    """Whether `saved` is a whole checkpoint, as opposed to weights alone."""
    if saved.get("format", FORMAT) > FORMAT:
        raise ConfigError("the checkpoint was written by a newer hookloop. Upgrade to open it.")
    return "loop" in saved


def settings_of(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The step, the config, the maths and the run's length, as a whole checkpoint has them."""
    found = {key: decode(saved[key]) for key in ("step", "config", "maths")}
    return found | {"total_steps": saved["loop"]["total_steps"]}
