"""What plugins and signals ask of the loop."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

from hookloop._distributed.topology import Topology


class Requests:
    """Owns the requests to stop, pause, save, skip an update and scale the rates.

    Any one rank may ask, at any time. The loop acts only on what the ranks have then agreed, so
    no plugin can make them diverge by asking.
    """

    def __init__(self, topology: Topology, *, plugins_may_skip: bool) -> None:
        self.stop_asked: str | None = None
        self.stop: str | None = None
        """The agreed reason to end the training for good."""
        self.pause: str | None = None
        """The agreed reason to end this launch."""
        self.save = False
        """Whether a checkpoint is agreed, and not yet made."""
        self.lr_scale = 1.0
        self._pause_asked: str | None = None
        self._save_asked = False
        self._skip_asked: str | None = None
        self._skip_is_open = False
        self._updates_made = 0
        """A checksum of the step's updates and skips, which must be the same on every rank."""
        self._lr_scale_before_step = 1.0
        self._plugins_may_skip = plugins_may_skip
        self._topology = topology

    def ask_stop(self, reason: str) -> None:
        if self.stop_asked is None:
            self.stop_asked = reason

    def ask_pause(self, reason: str) -> None:
        self._pause_asked = reason

    def ask_save(self) -> None:
        self._save_asked = True

    def ask_skip(self, reason: str) -> None:
        if not self._skip_is_open:
            raise RuntimeError("run.skip_update came after the update. Call it in on_gradients.")
        self._skip_asked = reason

    @property
    def any_asked(self) -> bool:
        """Whether this rank has a request of which the others may not know."""
        reasons = self.stop_asked, self._pause_asked, self._skip_asked
        return self._save_asked or reasons != (None, None, None)

    def scale_rates(self, factor: float) -> None:
        if not 0 <= factor < math.inf:
            raise ValueError(f"run.lr_scale must be finite and not negative, not {factor}.")
        self.lr_scale = float(factor)

    def begin_step(self) -> None:
        self._skip_is_open, self._lr_scale_before_step = True, self.lr_scale
        self._updates_made = 0

    def allow_skip(self) -> None:
        self._skip_is_open = True

    def roll_back(self) -> None:
        self.lr_scale = self._lr_scale_before_step

    def agree_on_skip(self, update: str | None) -> str | None:
        """Returns the reason, if any rank wants the update skipped. Asking later is an error."""
        reason, self._skip_asked, self._skip_is_open = self._skip_asked, None, False
        if self._topology.size > 1:
            if self._plugins_may_skip and any(self._topology.maximum([reason is not None])):
                reason = self._topology.first(reason)
            made = f"{update} {reason is None}".encode()
            self._updates_made = zlib.crc32(made, self._updates_made)
        return reason

    def agree(self, *, has_data: bool) -> bool:
        """Makes every rank's requests those of all, in one small collective.

        The same collective carries `has_data`, and the result says whether any rank has.
        """
        asked = self.stop_asked is not None, self._pause_asked is not None, self._save_asked
        flags = (*asked, has_data, self._updates_made, -self._updates_made)
        stop, pause, save, any_data, highest, minus_lowest = self._topology.maximum(flags)
        if highest != -minus_lowest:
            raise RuntimeError(
                "the ranks have made different updates, so their weights now differ. Every rank "
                "must make the same calls to run.update. If only some ranks called "
                "run.skip_update, call it in on_gradients, where one rank's call holds for all."
            )
        if save:
            self._save_asked, self.save = False, True
        if stop and self.stop is None:
            self.stop_asked = self.stop = self._topology.first(self.stop_asked)
        if pause and self.pause is None:
            self.pause = self._topology.first(self._pause_asked)
        return bool(any_data)

    def note_saved(self) -> None:
        self.save = False

    def state_dict(self) -> dict[str, Any]:
        return {"stop_reason": self.stop, "lr_scale": self.lr_scale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.stop_asked = self.stop = state["stop_reason"]
        self.lr_scale = state["lr_scale"]
