import functools
import os
import secrets
from unittest import mock

import pytest

from mlflow_server import Server


@pytest.fixture(scope="session")
def _server(tmp_path_factory):
    import mlflow  # noqa: F401  The forked server and the commands share this import.

    server = Server(tmp_path_factory.mktemp("mlflow"))
    yield server
    server.stop()


@pytest.fixture
def server(_server):
    """The environment names it, and an experiment for this test, whose runs are `own_runs()`."""
    experiment = secrets.token_hex(4)
    _server.own_runs = functools.partial(_server.runs, experiment)
    variables = {"MLFLOW_TRACKING_URI": _server.uri, "MLFLOW_EXPERIMENT_NAME": experiment}
    with mock.patch.dict(os.environ, variables):
        yield _server
    _server.set_fault("")
