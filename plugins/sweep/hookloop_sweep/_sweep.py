"""One sweep from start to end: validate it, take its folder, run it and report on it."""

import argparse
import logging
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import optuna

from hookloop import ConfigError, ConfigTemplate
from hookloop.kit import LogStream, lock_run_folder, printable
from hookloop_sweep._arguments import Arguments
from hookloop_sweep._configs import Configs, Variant
from hookloop_sweep._names import digest, grid_name, spelt
from hookloop_sweep._options import DEFAULT_METRIC, SweepOptions
from hookloop_sweep._page import page
from hookloop_sweep._plan import Outline, Plan
from hookloop_sweep._progress import Progress
from hookloop_sweep._record import RECORD_FILE, Record, write
from hookloop_sweep._report import shown, summary
from hookloop_sweep._results import as_csv, counted, figure, missing_metric, ranking
from hookloop_sweep._runner import Runner
from hookloop_sweep._slots import slot_variables
from hookloop_sweep._space import Space

logger = logging.getLogger("hookloop.sweep")

_BEST, _TABLE, _PAGE = "best.yaml", "results.csv", "report.html"
_RANGE = "'sweep.options={optimizer.lr: {low: 1e-4, high: 1e-2, log: true}}'"


def run_sweep(args: argparse.Namespace) -> int:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    outline = _outline(args.config, args.overrides)
    first = outline.variants[0]
    folder = _folder(Path(first.config["run"]["dir"]))
    if args.dry_run:
        names = map(grid_name, outline.points) if outline.options.method == "grid" else ()
        print(printable(_description(outline, folder)), *names, sep="\n  ")
        return 0

    with _taking(folder, first) as record:
        plan = Plan(outline, record, accept_changes=args.accept_changes)
        record.save()
        _say(_description(outline, folder) + _earlier_work(record))
        slots = slot_variables(args.parallel, args.nproc, first.config["train"]["device"])
        flags = ["--accept-changes"] * args.accept_changes
        flags += [f"--nproc={args.nproc}"] * (args.nproc > 1)
        with closing(Progress(record, plan.total)) as progress:
            signal = Runner(
                outline=outline,
                plan=plan,
                record=record,
                progress=progress,
                slots=slots,
                flags=flags,
            ).run()
        _conclude(outline, record)
    if signal is not None:
        return 128 + signal
    if why := missing_metric(record):
        if record.metric != DEFAULT_METRIC:
            raise ConfigError(why)
        logger.warning("%s", why)  # A task with no validation data may want no ranking.
    return int(any(trial.state == "failed" for trial in record.listed))


def _outline(config: str, overrides: Sequence[str]) -> Outline:
    arguments = Arguments.read(overrides)
    template = ConfigTemplate(config, sections=["sweep"])
    try:
        options = template.section("sweep", SweepOptions, arguments.section)
    except ConfigError as error:
        if "'low' is required" in str(error):  # A nested key has been taken for a range.
            error.add_note(f"The keys under sweep.options have dots, as in {_RANGE}.")
        raise
    from_file = {key: each for key, each in options.options.items() if key not in arguments.fixed}
    if not from_file and not arguments.varied:
        raise ConfigError(
            "there is nothing to vary. List values, as in optimizer.lr=1e-4,3e-4, or give "
            f"ranges in the config's `sweep` section, or as in {_RANGE}."
        )
    configs = Configs(template, arguments.fixed)
    space = Space({**from_file, **arguments.varied}, lambda each: configs.resolve(each).config)
    return Outline(options, space, configs)


def _folder(run_dir: Path) -> Path:
    """`run.dir`, or a folder beside it if `hookloop train` has taken that.

    Only in `runs/` is a folder beside it sure to do: any other may be a mount that alone lasts.
    """
    if run_dir.parent != Path("runs").absolute() or (run_dir / RECORD_FILE).exists():
        return run_dir
    beside = run_dir.with_name(f"{run_dir.name}-trials")
    return beside if (run_dir / "run.json").exists() or (beside / RECORD_FILE).exists() else run_dir


@contextmanager
def _taking(folder: Path, first: Variant) -> Iterator[Record]:
    """Holds the folder's lock. An `OSError` in the block is the folder's, such as a full disk."""
    if not (folder / RECORD_FILE).exists():
        taken = ("run.json", _BEST, _TABLE, _PAGE)
        if name := next((name for name in taken if (folder / name).exists()), None):
            what = "holds a single run" if name == "run.json" else f"has a {name} of its own"
            raise ConfigError(
                f"run.dir: {shown(folder)} {what}. Give the sweep another folder, as in "
                f"run.dir={shown(folder)}-trials."
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with lock_run_folder(folder):
            if (folder / RECORD_FILE).exists():
                yield Record.read(folder)
            else:
                # A sweep that carries on from its `remote`, on an empty disk, is the same sweep.
                remotes = sorted(first.remotes.values())
                yield Record(folder=folder, id=digest(remotes) if remotes else secrets.token_hex(8))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ConfigError(
            f"run.dir: the sweep cannot go on in {shown(folder)}: {error}. Once that is mended, "
            "the same command carries on."
        ) from None


def _description(outline: Outline, folder: Path) -> str:
    kinds = {"grid": "A grid", "random": "A random search", "tpe": "A TPE search"}
    seeds = outline.trials // outline.settings
    parts = f" ({counted(outline.settings, 'setting')} with {seeds} seeds each)" * (seeds > 1)
    text = f"{kinds[outline.options.method]} of {counted(outline.trials, 'trial')}{parts}"
    is_short = (outline.options.trials or outline.space.size) > outline.settings
    remark = " The options have no more settings that differ." * is_short
    return f"{text} in {shown(folder)}.{remark}"


def _earlier_work(record: Record) -> str:
    done = sum(trial.state in ("finished", "pruned") for trial in record.listed)
    left_out = sum(not t.listed and record.run_dir(t).exists() for t in record.trials)
    text = f" Done already: {done}." if done else ""
    return text + f" Left out, since they have other values: {left_out}." * bool(left_out)


def _conclude(outline: Outline, record: Record) -> None:
    """Writes the files first, since the terminal may be gone."""
    settings, folder = ranking(record), record.folder
    write(folder / _TABLE, as_csv(record, settings))
    write(folder / _PAGE, page(record))
    lines = []
    if settings and settings[0].is_ranked:
        best = settings[0]
        result = f"{spelt(best.options or best.trials[0].options)}, with {record.metric}"
        result += f" {figure(best.mean)}"
        config = ConfigTemplate.to_yaml(outline.variant(best.trials[0].options).placed(None))
        write(folder / _BEST, f"# {printable(f'The best of {folder.name}: {result}')}\n{config}")
        lines.append(f"The best is {result}.")
        lines.append(f"Its config is in {shown(folder / _BEST)}")
        lines.append(f"Its run is in {shown(record.run_dir(best.trials[0]))}")
    else:
        (folder / _BEST).unlink(missing_ok=True)
    lines.append(f"The page is in {shown(folder / _PAGE)}")
    states = {trial.state for trial in record.listed}
    if states & {"waiting", "paused"} or len(record.listed) < outline.trials:
        lines.append("The sweep is not finished. The same command carries on.")
    elif "failed" in states:
        lines.append("The same command tries the failed trials again.")
    _say("", *summary(record).splitlines(), "", *lines)


def _say(*lines: str) -> None:
    """It bears a terminal that has been closed, and a log on a full disk."""
    LogStream(sys.stdout).write("".join(f"{printable(line)}\n" for line in lines))
