"""The plugin's options and its command. MLflow itself is imported only by whoever sends."""

import os
import re
from typing import ClassVar
from urllib.parse import urlsplit

import attrs

from hookloop import ConfigError
from hookloop.tracking import Connection, TrackedRun, Tracker

_LONGEST_NAME = 200
"""In bytes. MLflow takes 250 characters, and a file 255 bytes. The rest is room for a prefix."""

_CLIENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # The client would repeat a request whose answer was lost, and so create a run twice.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}


def _fit_name(name: str) -> str:
    """MLflow takes a name for a path, which must not lead anywhere else."""
    plain = re.sub(r"[^/\w.\- :]", "_", name.replace("@", "_at_"))
    parts = plain.encode()[:_LONGEST_NAME].decode(errors="ignore").split("/")
    return "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)


def _check_uri(_plugin: object, _field: object, uri: str | None) -> None:
    if uri is not None and urlsplit(uri).password:
        raise ValueError(
            "the URI has a password, which would be stored and sent with the config. Put it in "
            "MLFLOW_TRACKING_URI, or use MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
        )


def _check_experiment(_plugin: object, _field: object, name: str | None) -> None:
    if name is not None and not (name.strip() and len(name) <= 500):
        raise ValueError("an experiment's name must have 1 to 500 characters, not all blank.")


def _check_tags(_plugin: object, _field: object, tags: dict[str, str]) -> None:
    for name in tags:
        if name != _fit_name(name):
            raise ValueError(f"MLflow rejects the tag name {name!r}. Try {_fit_name(name)!r}.")


@attrs.define(kw_only=True, slots=False, eq=False)
class MLflow(Tracker):
    """Sends the config, metrics, media and status to MLflow, from another process."""

    folder_name: ClassVar[str] = "mlflow"

    uri: str | None = attrs.field(default=None, validator=_check_uri)
    """The tracking server, such as `http://localhost:5000`. Default: `MLFLOW_TRACKING_URI`."""
    experiment: str | None = attrs.field(default=None, validator=_check_experiment)
    """The experiment, which is created if need be. Default: `MLFLOW_EXPERIMENT_NAME`, or else
    `hookloop`."""
    tags: dict[str, str] = attrs.field(factory=dict, validator=_check_tags)
    """Tags for the run, by name."""

    def fit_name(self, name: str) -> str:
        return _fit_name(name)

    def check_destination(self) -> None:
        uri = self._tracking_uri()
        if not uri:
            raise ConfigError(
                "mlflow: no server is named. Set MLFLOW_TRACKING_URI, or the plugin's `uri`, or "
                "the command's --uri. A job that is to be sent later needs `live: false`."
            )
        if "://" not in uri and not uri.startswith(("databricks", "arn:", "file:")):
            raise ConfigError(
                "mlflow: the tracking URI has no scheme. Write one such as http://localhost:5000 "
                "or sqlite:///mlflow.db."
            )

    def _tracking_uri(self) -> str:
        return self.uri or os.environ.get("MLFLOW_TRACKING_URI", "")

    def connect(self, run: TrackedRun) -> Connection:
        for variable, value in _CLIENT_DEFAULTS.items():
            os.environ.setdefault(variable, value)
        from hookloop_mlflow._connection import MLflowRun

        experiment = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "hookloop"
        return MLflowRun(self._tracking_uri(), experiment, run, self.tags)


def send(argv: list[str]) -> int:
    """Send what MLflow lacks of some runs, as after a job that had no network."""
    return MLflow.send_command(argv)
