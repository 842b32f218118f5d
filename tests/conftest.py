import gc
import os
import sys

# Before torch is imported: one thread is quickest for tiny models, and leaves fork safe.
os.environ["OMP_NUM_THREADS"] = "1"
# Before any tracker's library is imported: none may reach a host of its own.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_X_DISABLE_STATS"] = "true"

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

os.register_at_fork(after_in_child=gc.freeze)  # as on_ranks does, for loaders' workers and the like


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # which also undoes what loading a file adds to the path
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before:  # the next test may write a module of the same name
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if str(file).startswith(str(tmp_path)):
            del sys.modules[name]
