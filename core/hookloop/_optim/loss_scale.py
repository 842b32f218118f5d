"""The loss scale that keeps fp16's small gradients from vanishing.

torch's GradScaler would unscale and check the gradients in passes of its own. The loop already
rescales and measures them, so only its rule for the scale is kept here.
"""

_FIRST_SCALE = 2.0**16
_UPDATES_TO_DOUBLE = 2000


class LossScale:
    """Owns the factor on the loss, which is 1 unless the precision is fp16."""

    def __init__(self, precision: str) -> None:
        self._enabled = precision == "fp16"
        self.value = _FIRST_SCALE if self._enabled else 1.0
        self._good_updates = 0

    def back_off(self) -> bool:
        """Halves the scale after a non-finite gradient. False if the scale cannot be to blame."""
        if self.value <= 1:
            return False
        self.value /= 2
        self._good_updates = 0
        return True

    def note_good_update(self) -> None:
        if self._enabled:
            self._good_updates += 1
            if self._good_updates == _UPDATES_TO_DOUBLE:
                self.value *= 2
                self._good_updates = 0

    def state_dict(self) -> list[float] | None:
        return [self.value, self._good_updates] if self._enabled else None

    def load_state_dict(self, state: list[float] | None) -> None:
        if self._enabled and state:
            self.value, self._good_updates = state[0], int(state[1])
