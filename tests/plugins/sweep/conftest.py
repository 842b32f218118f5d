from importlib.metadata import entry_points
from pathlib import Path

import pytest

from hookloop._plugins import locate
from hookloop_sweep import _process
from sweeping import JOB, Forked


@pytest.fixture(autouse=True)
def _job(_in_a_folder_of_its_own):
    Path("job.yaml").write_text(JOB)


@pytest.fixture(autouse=True, scope="module")
def _one_scan_of_the_packages():
    """Each trial and each validation would read every installed package's entry points again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(locate, "entry_points", entry_points().select)
        yield


@pytest.fixture(autouse=True)
def real_spawn(monkeypatch):
    """Forks the trials, and gives the function that would start a new interpreter for each."""
    spawn = _process.spawn
    monkeypatch.setattr(_process, "spawn", Forked)
    return spawn
