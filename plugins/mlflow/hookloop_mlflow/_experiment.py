"""Finds and creates runs. MLflow chooses their ids, so each carries hookloop's key as a tag."""

import fcntl
from contextlib import ExitStack, suppress
from pathlib import Path

from mlflow import MlflowClient, MlflowException

_KEY = "hookloop.key"


class Experiment:
    """Owns the id of one experiment, which it creates if there is none of that name."""

    def __init__(self, client: MlflowClient, name: str) -> None:
        self._client = client
        found = client.get_experiment_by_name(name)
        if found is None:
            try:
                self.id: str = client.create_experiment(name)
                return
            except MlflowException:  # Another job may have been quicker.
                if (found := client.get_experiment_by_name(name)) is None:
                    raise
        if found.lifecycle_stage != "active":
            raise RuntimeError(f"the experiment '{name}' is deleted. Restore it, or name another")
        self.id = found.experiment_id

    def find_run(self, key: str) -> str | None:
        runs = self._client.search_runs([self.id], f"tags.`{_KEY}` = '{key}'")
        return min((str(run.info.run_id) for run in runs), default=None)

    def open_run(self, key: str, name: str, started: float) -> str:
        if (found := self.find_run(key)) is not None:
            return found
        run = self._client.create_run(self.id, int(started * 1000), {_KEY: key}, name[:250])
        return str(run.info.run_id)

    def open_sweep(self, key: str, name: str, started: float, folder: Path) -> str:
        """The run under which a sweep's trials are nested. It only holds them, so it has ended."""
        with ExitStack() as stack:
            with suppress(OSError):  # Trials that start together would each create one.
                lock = stack.enter_context((folder / ".mlflow.lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX)
            run_id = self.open_run(key, name, started)
        self._client.set_terminated(run_id)
        return run_id
