import attrs
import pytest

from hookloop_progress import _reporter, _speed


@attrs.define
class Clock:
    now: float = 100.0

    def spend(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    """The plugin's time, which only the test moves."""
    clock = Clock()
    for module in (_speed, _reporter):
        monkeypatch.setattr(module, "monotonic", lambda: clock.now)
    return clock
