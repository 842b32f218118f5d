"""One MLflow run. The server is asked what it has, so nothing is sent twice, whoever sent it."""

import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunData, RunTag

from hookloop.tracking import Step, TrackedRun
from hookloop_mlflow._experiment import Experiment

_STATUS = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_LONGEST_VALUE = 6000
_LAUNCH, _ENDING = "hookloop.launch", "hookloop.ending"


class MLflowRun:
    """Owns the client for one MLflow run, and the files that wait to be uploaded to it."""

    def __init__(self, uri: str, experiment: str, run: TrackedRun, tags: Mapping[str, str]) -> None:
        self._client = MlflowClient(uri)
        self._run = run
        home = Experiment(self._client, experiment)
        self._id = home.open_run(run.key, run.name, run.started)
        self.url = _url(uri, home.id, self._id)
        self._renamed: dict[str, str] = {}
        self._waiting: dict[PurePosixPath, Path] = {}
        """The media to upload, by its place among the run's artifacts."""
        self._descriptions: dict[str, str] = {}
        self._latest: dict[str, int] = {}
        """The step that each metric had reached when the server was last asked."""
        self._listed: dict[PurePosixPath, set[str]] = {}

        if not self._is_outdated():
            self._descriptions = dict(run.files)
            self._set_parameters()
            self._set_tags({**self._own_tags(home), **tags})
            if not run.has_ended:
                self._client.update_run(self._id, status="RUNNING")

    def _is_outdated(self) -> bool:
        """Whether a later launch, as on another machine, has the say on the run's status."""
        return int(self._stored().tags.get(_LAUNCH, 0)) > self._run.launch

    def _stored(self) -> RunData:
        data: RunData = self._client.get_run(self._id).data
        return data

    def _set_parameters(self) -> None:
        """A parameter cannot change, so a later launch's value goes in a tag."""
        stored = self._stored()
        now = {key: _text(value) for key, value in self._run.parameters.items()}
        new = [Param(key, value) for key, value in now.items() if key not in stored.params]
        self._client.log_batch(self._id, params=new, synchronous=True)
        changed = {}
        for key, first in stored.params.items():
            tag = f"hookloop.now.{key}"
            if key in now and (now[key] != first or tag in stored.tags):
                changed[tag] = now[key]
        self._set_tags(changed)

    def _own_tags(self, home: Experiment) -> dict[str, str]:
        run = self._run
        tags = {f"hookloop.env.{key}": _text(value) for key, value in run.environment.items()}
        tags |= {_LAUNCH: str(run.launch)} | ({} if run.has_ended else {_ENDING: "running"})
        if commit := run.environment.get("git.commit"):
            tags["mlflow.source.git.commit"] = commit
        if run.parent and run.origin:
            tags["hookloop.parent"] = home.find_run(run.parent) or f"hookloop.key {run.parent}"
            tags["hookloop.origin"] = run.origin
        if run.sweep and run.sweep_key:
            folder = run.dir.resolve().parent
            tags["mlflow.parentRunId"] = home.open_sweep(
                run.sweep_key, run.sweep, run.started, folder
            )
            tags["hookloop.sweep"] = run.sweep
        return tags

    def _set_tags(self, tags: Mapping[str, str]) -> None:
        entries = [RunTag(key, _text(value)) for key, value in tags.items()]
        self._client.log_batch(self._id, tags=entries, synchronous=True)

    def add_steps(self, steps: Sequence[Step]) -> None:
        if self._missing(steps):  # The steps that an earlier connection sent cost no request.
            self._latest = {metric.key: metric.step for metric in self._stored().to_proto().metrics}
            self._client.log_batch(self._id, metrics=self._missing(steps), synchronous=True)
        if self._renamed != self._run.renamed:
            self._set_tags({f"hookloop.name.{new}": old for old, new in self._run.renamed.items()})
            self._renamed = dict(self._run.renamed)
        for step in steps:
            for (name, _), file in step.media.items():
                self._waiting[PurePosixPath("media", name, f"{step.step:08d}{file.suffix}")] = file

    def _missing(self, steps: Sequence[Step]) -> list[Metric]:
        """Points are sent in the order of their steps, so a metric has all up to its latest."""
        return [
            Metric(name, value, int(step.time * 1000), step.step)
            for step in steps
            for name, value in step.metrics.items()
            if step.step > self._latest.get(name, -1)
        ]

    def flush(self) -> None:
        while self._descriptions:
            name, text = self._descriptions.popitem()
            self._client.log_text(self._id, text, name)
        for place, file in list(self._waiting.items()):
            if place.name not in self._listing(place.parent):
                with tempfile.TemporaryDirectory() as scratch:  # An artifact has its file's name.
                    copy = shutil.copy(file, Path(scratch, place.name))
                    self._client.log_artifact(self._id, str(copy), str(place.parent))
                self._listing(place.parent).add(place.name)
            del self._waiting[place]

    def _listing(self, folder: PurePosixPath) -> set[str]:
        if folder not in self._listed:
            files = self._client.list_artifacts(self._id, str(folder))
            self._listed[folder] = {PurePosixPath(file.path).name for file in files}
        return self._listed[folder]

    def add_checkpoint(self, folder: Path, version: str) -> None:
        tag = f"hookloop.checkpoint.{folder.name}"  # It is set only once every file has arrived.
        if self._stored().tags.get(tag) != version:
            self._client.log_artifacts(self._id, str(folder), f"checkpoints/{folder.name}")
            self._set_tags({tag: version})

    def end(self, outcome: str, ending: str, time: float) -> None:
        if not self._is_outdated():
            self._set_tags({_ENDING: ending})
            self._client.set_terminated(self._id, _STATUS[outcome], int(time * 1000))

    def close(self) -> None:
        """Every request has had its answer already."""


def _text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="backslashreplace").decode()[:_LONGEST_VALUE]


def _url(uri: str, experiment_id: str, run_id: str) -> str:
    parts = urlsplit(uri)
    server = (
        parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl() if parts.netloc else uri
    )
    if parts.scheme in ("http", "https"):
        return f"{server.rstrip('/')}/#/experiments/{experiment_id}/runs/{run_id}"
    return f"{server}, as run {run_id}"
