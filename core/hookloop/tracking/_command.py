"""`hookloop send-NAME`: sends run folders from a machine that can reach the tracker."""

from __future__ import annotations

import argparse
import logging
import sys
import typing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from hookloop._config.descriptions import attribute_docs
from hookloop._config.problems import ConfigError
from hookloop.kit import printable, read_config
from hookloop.tracking._errors import explain
from hookloop.tracking._records import METRICS, RECORDS, read_records
from hookloop.tracking._transfer import Transfer, lock_for_sending, unsent_parents
from hookloop.tracking._unseen import is_training, updated_records

if TYPE_CHECKING:
    from hookloop.tracking._plugin import Tracker

logger = logging.getLogger("hookloop.tracking")


def send(cls: type[Tracker], argv: list[str]) -> int:
    flags = vars(_parser(cls).parse_intermixed_args(argv))
    run_dirs = [
        run_dir for path in flags.pop("runs") for run_dir in _runs_in(path, cls.folder_name)
    ]
    given = {name: value for name, value in flags.items() if value is not None}
    code = 0
    for run_dir in run_dirs:
        try:
            _send_run(_tracker_for(cls, run_dir, given), run_dir)
        except ConfigError as error:
            print(error, file=sys.stderr)
            code = 2
        except Exception as error:  # Each tracker's client has errors of its own.
            print(printable(f"{run_dir} was not all sent: {explain(error)}."), file=sys.stderr)
            code = code or 1
    return code


def _parser(cls: type[Tracker]) -> argparse.ArgumentParser:
    """Each of the plugin's options that is text, or a choice, is a flag."""
    parser = argparse.ArgumentParser(
        f"hookloop send-{cls.folder_name}",
        description="Send what the tracker lacks of each run. A flag overrides the run's option.",
    )
    parser.add_argument(
        "runs", metavar="RUN", type=Path, nargs="+", help="a run's or a sweep's folder"
    )
    docs = attribute_docs(cls)
    for field in attrs.fields(attrs.resolve_types(cls)):
        is_choice = typing.get_origin(field.type) is typing.Literal
        if is_choice or field.type in (str, str | None):
            parser.add_argument(
                f"--{field.name.replace('_', '-')}",
                choices=typing.get_args(field.type) if is_choice else None,
                help=docs.get(field.name, "").replace("%", "%%"),
            )
    return parser


def _runs_in(path: Path, folder_name: str) -> list[Path]:
    trials = sorted(file.parent for file in path.glob("*/trial.json"))
    return [trial for trial in trials if _has_news(trial, folder_name)] or [path]


def _has_news(run_dir: Path, folder_name: str) -> bool:
    """A launch that was refused leaves only a config, and the next one will have another."""
    logs = run_dir / METRICS, run_dir / folder_name / RECORDS
    is_described = all((run_dir / name).is_file() for name in ("run.json", "environment.json"))
    return is_described and any(log.is_file() and log.stat().st_size for log in logs)


def _tracker_for(cls: type[Tracker], run_dir: Path, given: dict[str, Any]) -> Tracker:
    read_config(run_dir)  # This refuses what is no run folder.
    if not _has_news(run_dir, cls.folder_name):
        raise ConfigError(f"{run_dir} has nothing to send: no launch has logged a step in it.")
    records = read_records(run_dir / cls.folder_name)
    known = {field.name for field in attrs.fields(cls) if field.init}
    options = {k: v for k, v in (records[-1].options if records else {}).items() if k in known}
    try:
        tracker = cls(**options | given)
    except ValueError as error:
        raise ConfigError(f"hookloop send-{cls.folder_name}: {error}") from None
    tracker.check_destination()
    return tracker


def _send_run(tracker: Tracker, run_dir: Path) -> None:
    folder = run_dir / tracker.folder_name
    try:
        lock = lock_for_sending(folder)
    except ConfigError:
        print(printable(f"{run_dir} is being sent already, by its job or by another command."))
        return
    with lock:
        is_running = is_training(folder)
        records = read_records(folder) if is_running else updated_records(run_dir, folder)
        # The marks of what was sent are not trusted, since this may be another server.
        for record in [*unsent_parents(folder, records, again=True), records[-1]]:
            is_latest = record is records[-1]
            has_ended = not (is_latest and is_running and record.ending is None)
            transfer = Transfer(
                tracker,
                run_dir,
                record,
                is_latest=is_latest,
                has_ended=has_ended,
                warn=logger.warning,
            )
            if has_ended:
                transfer.finish(record.ending)
                state = record.ending.word if record.ending else "killed"
            else:
                transfer.catch_up()
                transfer.close()
                state = "still running"
            state += "" if is_latest else ", and since branched from"
            print(printable(f"{run_dir} ({state}) is at {transfer.url}"))
