"""One W&B run. Its `_step` is hookloop's step, so W&B itself knows where a resume carries on."""

import html
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import wandb

from hookloop.tracking import Step, TrackedRun

_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}
"""255 is what wandb itself reports after a Ctrl-C."""


class WandbRun:
    """Owns a `wandb.Run`, and the newest step, which is held back while it may still grow.

    W&B takes nothing for a step once that is committed, and nothing for an earlier one.
    """

    def __init__(
        self,
        run: TrackedRun,
        *,
        project: str,
        entity: str | None,
        group: str | None,
        tags: Sequence[str],
    ) -> None:
        self._run = run
        # Artifacts are copied here until they are uploaded, and not to the user's home.
        self._staging = run.dir.absolute() / "wandb" / ".staging" / run.key
        os.environ["WANDB_DATA_DIR"] = str(self._staging)
        self._wandb = wandb.init(
            id=run.key,
            resume="allow",
            reinit="create_new",
            name=run.name,
            project=project,
            entity=entity,
            group=group,
            tags=list(tags) or None,
            dir=run.dir.absolute(),
            settings=_settings(run),
        )
        self._offline_folder = Path(self._wandb.dir).parent if self._wandb.offline else None
        self.url = str(self._offline_folder or self._wandb.url or "no place: wandb is disabled")
        self._next_step = self._wandb.step
        self._newest: Step | None = None
        self._exit_code: int | None = None
        self._describe()
        self._remove_earlier_offline_runs()

    def _describe(self) -> None:
        run = self._run
        facts = {"parent": run.parent, "origin": run.origin, "sweep": run.sweep}
        facts |= {f"env.{key}": value for key, value in run.environment.items()}
        own = {f"hookloop.{key}": value for key, value in facts.items() if value is not None}
        self._wandb.config.update({**run.parameters, **own}, allow_val_change=True)
        self._wandb.summary["hookloop/ending"] = "running"
        if not self._wandb.disabled:
            folder = Path(self._wandb.dir, "hookloop")  # W&B has a config.yaml of its own.
            folder.mkdir(exist_ok=True)
            for name, text in run.files.items():
                (folder / name).write_text(text, encoding="utf-8")
                self._wandb.save(folder / name, base_path=self._wandb.dir, policy="now")

    def _remove_earlier_offline_runs(self) -> None:
        """An offline run cannot be resumed. This one gets every step, and takes their place."""
        if self._offline_folder is not None:
            shutil.rmtree(self._staging, ignore_errors=True)
            for folder in self._offline_folder.parent.glob(f"offline-run-*-{self._run.key}*"):
                if folder != self._offline_folder:
                    shutil.rmtree(folder, ignore_errors=True)

    def add_steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if self._newest is not None and step.step > self._newest.step:
                self._commit(self._newest)
            self._newest = step

    def _commit(self, step: Step) -> None:
        if step.step < self._next_step:
            return
        row: dict[str, Any] = {"_timestamp": step.time, "_runtime": step.time - self._run.started}
        for (name, kind), file in step.media.items():
            with suppress(OSError, ValueError):  # A damaged file must not hold up the metrics.
                row |= _media(f"{name}/{kind}", kind, file)
        self._wandb.log(row | step.metrics, step=step.step, commit=True)
        self._next_step = step.step + 1

    def add_checkpoint(self, folder: Path, version: str) -> None:
        """W&B itself skips the files that it has."""
        artifact = wandb.Artifact(f"checkpoint-{self._run.key}", type="model")
        artifact.add_dir(str(folder), skip_cache=True)
        self._wandb.log_artifact(artifact, aliases=[folder.name])

    def flush(self) -> None:
        """wandb uploads in the background."""

    def end(self, outcome: str, ending: str, time: float) -> None:
        self._exit_code = _EXIT_CODES[outcome]
        self._wandb.summary["hookloop/ending"] = ending

    def close(self) -> None:
        if self._newest is not None:
            # Until the run has finished, a resume may add to its last step, as a validation does.
            if self._offline_folder is not None or self._exit_code == _EXIT_CODES["finished"]:
                self._commit(self._newest)
            self._wandb.summary.update(self._newest.metrics)
        if self._run.renamed:
            names = {f"hookloop.name.{new}": old for old, new in self._run.renamed.items()}
            self._wandb.config.update(names, allow_val_change=True)
        self._wandb.finish(self._exit_code)


def start_afresh() -> None:
    """Ends wandb's helper process, which may have died, or still hold the id of a failed try."""
    with suppress(Exception, SystemExit):  # wandb exits if its helper has ended badly.
        wandb.teardown(_EXIT_CODES["interrupted"])  # By default, an open run would be "finished".
    os.environ.pop("WANDB_SERVICE", None)  # That is the helper of a job that uses wandb itself.


def _settings(run: TrackedRun) -> wandb.Settings:
    """This process is not the job, so its command, code and output would mislead."""
    settings = wandb.Settings(
        silent=True,
        console="off",
        save_code=False,
        disable_code=True,
        disable_git=True,
        git_commit=run.environment.get("git.commit"),
        host=run.environment.get("host"),
        x_disable_meta=True,
        x_save_requirements=False,
        finish_timeout_raises=True,  # With WANDB_FINISH_TIMEOUT, it would pass for all sent.
        x_update_finish_state=run.is_live or run.has_ended,
    )
    if run.has_ended or not run.is_live:  # The machine's load says nothing of the run then.
        settings.x_disable_stats = True
    return settings


def _media(name: str, kind: str, file: Path) -> dict[str, Any]:
    if kind == "image":
        return {name: wandb.Image(str(file))}
    if kind == "audio":
        return {name: wandb.Audio(str(file))}
    if kind == "text":
        text = html.escape(file.read_bytes().decode())
        return {name: wandb.Html(f'<meta charset="utf-8"><pre>{text}</pre>', data_is_not_path=True)}
    found = json.loads(file.read_bytes())
    entries = {name: wandb.Histogram(np_histogram=(found["counts"], found["edges"]))}
    return entries | ({f"{name}/nonfinite": found["nonfinite"]} if found["nonfinite"] else {})
