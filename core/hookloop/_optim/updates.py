"""The updates that a step can make: one for each named optimizer, and one for all together."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hookloop._config.problems import suggest
from hookloop._metrics.metrics import Metrics
from hookloop._optim.deferral import Deferral
from hookloop._optim.mistakes import Mistakes
from hookloop._optim.rates import Rates
from hookloop._optim.update import Update, UpdateResult


class Updates:
    """Owns what a step's updates share: the schedules, and whether any has been applied."""

    def __init__(
        self,
        updates: Mapping[str | None, Update],
        rates: Rates,
        result: UpdateResult,
        mistakes: Mistakes,
        metrics: Metrics,
        deferral: Deferral,
    ) -> None:
        """The update under None steps all optimizers together."""
        self.rates = rates
        self.result = result
        self.mistakes = mistakes
        self.deferral = deferral
        self.current = updates[None]
        """The update that is under way, or else the latest."""
        self._updates = updates
        self._metrics = metrics
        self._before_step: tuple[float | None, float | None] = None, None

    def begin_step(self) -> None:
        self._before_step = self.result.loss, self.result.grad_norm
        self.result.loss_scale = self.current.loss_scale

    def begin(self, name: str | None) -> Update:
        self.turn_to(name).begin()
        return self.current

    def turn_to(self, name: str | None) -> Update:
        if name not in self._updates:
            names = [each for each in self._updates if each is not None]
            fix = "To name the optimizers, return a mapping of them from build_optimizer."
            hint = suggest(str(name), names) if names else fix
            raise ValueError(f"there is no optimizer named {name!r}. {hint}")
        self.current = self._updates[name]
        return self.current

    def parameters(self) -> list[Tensor]:
        return self._updates[None].gradients.parameters()

    @property
    def lowest_loss_scale(self) -> float:
        """The scale for a backward pass whose gradient any of the updates may use."""
        return min(update.loss_scale for update in self._updates.values())

    def finish_step(self) -> None:
        """The schedules advance once a step, whichever optimizers have been stepped in it."""
        self.deferral.finish_step()
        self.result.applied = self.rates.end_step()
        if not self.result.applied:
            self._metrics.add_skipped_step()

    def roll_back(self) -> None:
        """Forgets a step that failed before its first update was applied."""
        self.result.loss, self.result.grad_norm = self._before_step

    def state_dict(self) -> dict[str, Any]:
        states = {name: update.state_dict() for name, update in self._updates.items()}
        return {
            "grad_norm": self.result.grad_norm,
            "updated": self.result.applied,
            "rates": self.rates.state_dict(),
            **states.pop(None),
            **({"named": states} if states else {}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.result.grad_norm, self.result.applied = state["grad_norm"], state["updated"]
        self.rates.load_state_dict(state["rates"])
        for name, own in {None: state, **state.get("named", {})}.items():
            if name in self._updates:
                self._updates[name].load_state_dict(own)
