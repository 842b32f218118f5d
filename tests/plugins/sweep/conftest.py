from pathlib import Path

import pytest

from hookloop_sweep import _process
from sweeping import JOB, Forked


@pytest.fixture(autouse=True)
def _job(_in_a_folder_of_its_own):
    Path("job.yaml").write_text(JOB)


@pytest.fixture(autouse=True)
def real_spawn(monkeypatch):
    """Forks the trials, and gives the function that would start a new interpreter for each."""
    spawn = _process.spawn
    monkeypatch.setattr(_process, "spawn", Forked)
    return spawn
