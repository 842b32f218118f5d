import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def _offline(tmp_path):
    """Nothing of the user's own set-up counts, and nothing is written in their home."""
    kept = ("WANDB_MODE", "WANDB_ERROR_REPORTING", "WANDB_X_DISABLE_STATS")
    environment = {k: v for k, v in os.environ.items() if k in kept or not k.startswith("WANDB_")}
    environment |= {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG")}
    assert environment["WANDB_MODE"] == "offline"
    with mock.patch.dict(os.environ, environment, clear=True):
        yield
