"""`hookloop report`."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from hookloop import ConfigError
from hookloop.kit import printable
from hookloop_telemetry._files import launch_folder, launch_numbers, replace
from hookloop_telemetry._page import SIGNATURE, page
from hookloop_telemetry._summary import RunSummary, Table
from hookloop_telemetry._trace import trace


def report(argv: list[str]) -> None:
    """Print where each run's time went, its plugins' costs and its warnings, and write a page."""
    parser = argparse.ArgumentParser(prog="hookloop report", description=report.__doc__)
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="a run folder, its remote's URL, or a sweep's folder"
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        help="default: RUN/telemetry/report.html, or report.html for several runs or a URL",
    )
    parser.add_argument(
        "--trace", metavar="FILE", type=Path, help="also write all launches as one Perfetto trace"
    )
    args = parser.parse_args(argv)
    if args.trace and len(args.runs) > 1:
        parser.error("--trace takes one run at a time.")
    if sweep := next((run for run in args.runs if Path(run, "sweep.json").is_file()), None):
        if args.trace or len(args.runs) > 1:
            parser.error(f"{sweep} is a sweep. Name it alone, or name its trials' folders.")
        _show_sweep(Path(sweep), args.output)
        if args.output or not Path(sweep, "config.yaml").exists():  # A run may share the folder.
            return
    with ExitStack() as copies:
        _show([_read(_folder_of(run, copies), run) for run in args.runs], args)


def _show_sweep(folder: Path, output: Path | None) -> None:
    try:
        import hookloop_sweep
    except ImportError:
        raise ConfigError("to report on a sweep, install hookloop-sweep.") from None
    summary, html = hookloop_sweep.report(folder)
    print(summary, end="\n\n")
    _write(output or folder / "report.html", html, SIGNATURE, "page")


def _folder_of(run: str, copies: ExitStack) -> Path:
    """The run's own folder, or a temporary copy of what is stored at a URL."""
    if Path(run, "config.yaml").exists():
        return Path(run)
    try:
        from hookloop_checkpoint import CheckpointError, logs_of
    except ImportError:
        if "://" in run:
            raise ConfigError("to report on a URL, install hookloop-checkpoint.") from None
        return Path(run)
    try:
        return copies.enter_context(logs_of(run))
    except (CheckpointError, OSError) as error:
        raise ConfigError(str(error)) from None


def _show(runs: list[RunSummary], args: argparse.Namespace) -> None:
    is_one_folder = [run.dir for run in runs] == [Path(args.runs[0])]
    folder = runs[0].dir / "telemetry" if is_one_folder else Path()
    for run in runs:
        print(*map(printable, _lines(run)), "", sep="\n")
    _write(args.output or folder / "report.html", page(runs), SIGNATURE, "page")
    if args.trace:
        folders = [launch_folder(runs[0].dir, n) for n in launch_numbers(runs[0].dir)]
        _write(args.trace, trace(folders), '{"traceEvents": ', "trace")


def _read(run_dir: Path, given: str) -> RunSummary:
    name = str(run_dir) if run_dir == Path(given) else given
    try:
        return RunSummary(run_dir, name)
    except ConfigError:
        raise
    except (OSError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise ConfigError(
            f"{name} cannot be read ({type(error).__name__}: {error}). Its config.yaml, "
            "metrics.jsonl and telemetry/ must be as hookloop wrote them."
        ) from None


def _write(path: Path, text: str, signature: str, what: str) -> None:
    try:
        if path.exists():
            if not path.is_file():  # replacing /dev/null would be worse than refusing it
                raise ConfigError(f"{path} is no plain file. Name one for the {what}.")
            with path.open("rb") as file:
                if file.read(len(signature)) not in (signature.encode(), b""):
                    raise ConfigError(f"{path} is no earlier {what}. Name another file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        replace(path, text)
    except OSError as error:
        option = "--output" if what == "page" else "--trace"
        raise ConfigError(f"cannot write {path}: {error.strerror}. Choose with {option}.") from None
    print(printable(f"The {what} is in {path}"))


def _lines(run: RunSummary) -> Iterator[str]:
    yield f"{run.name}: {run.headline()}"
    yield from run.remarks()
    for table in (run.goodput_table(), run.costs_table(hooks=3)) if run.whole else ():
        yield ""
        yield from _aligned(table)
    if run.warnings:
        table = run.warnings_table()
        # The page has the whole of each message, with any traceback.
        rows = [(*row[:-1], row[-1].partition("\n")[0]) for row in table.rows]
        yield ""
        yield from map(str.rstrip, _aligned(Table(table.header, [*rows], table.labels)))


def _aligned(table: Table) -> Iterator[str]:
    rows = [[printable(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(
            cell.ljust(width) if index < table.labels else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
