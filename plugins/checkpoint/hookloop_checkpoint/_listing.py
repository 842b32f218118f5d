"""The table that `hookloop checkpoints` prints, for a run folder or for a prefix."""

import sys
from pathlib import Path

import attrs

from hookloop import ConfigError
from hookloop.kit import printable
from hookloop_checkpoint._format import FINAL, CheckpointError, Manifest, verify
from hookloop_checkpoint._policy import by_score
from hookloop_checkpoint._remote.parts import Downloader, PrunedError
from hookloop_checkpoint._remote.reading import candidates, connect, read_run
from hookloop_checkpoint._store import CheckpointStore


@attrs.define
class Listing:
    """Owns the rows, oldest first, and what is to be said below them."""

    _ranked: list[int]
    """The steps that have a score, best first."""
    _set_aside: list[str]
    problems: list[str] = attrs.field(init=False, factory=list)
    _rows: dict[int, list[str]] = attrs.field(init=False, factory=dict)
    _whole: list[int] = attrs.field(init=False, factory=list)

    def add(self, manifest: Manifest, size: int, *, has_final: bool) -> None:
        metric = manifest.best["metric"] if manifest.best else "val/loss"
        score = f"{metric} {manifest.metrics[metric]:.6g}" if metric in manifest.metrics else ""
        facts = manifest.step, manifest.saved_at, f"{size / 1e6:,.2f} MB", manifest.world_size
        status = "not finite" if manifest.nonfinite else "ok"
        status += ", after a failure" * manifest.after_failure + ", final weights" * has_final
        self._rows[manifest.step] = [*map(str, facts), score, status]
        if not manifest.nonfinite:
            self._whole.append(manifest.step)

    def add_problem(self, step: int, error: Exception) -> None:
        verdict = "damaged" if isinstance(error, CheckpointError) else "unreadable"
        self._rows[step] = [str(step), "", "", "", "", verdict]
        self.problems.append(str(error))

    def print(self) -> None:
        best = [step for step in self._ranked if step in self._whole]
        rows = [["step", "saved", "size", "ranks", "score", "status"]]
        for step, (*facts, status) in self._rows.items():
            marks = ", last" * (step in self._whole[-1:]) + ", best" * (step in best[:1])
            rows.append([*facts, status + marks])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))
        for place in self._set_aside:
            print(f"set aside: {place}")
        for problem in self.problems:
            print(problem, file=sys.stderr)


def list_folder(run_dir: Path) -> Listing:
    store = CheckpointStore(run_dir)
    store.candidates(max(store.folders(), default=0))  # refuses a folder that has none
    listing = Listing(store.by_score(), list(map(str, sorted(store.aside.glob("step-*")))))
    for step, folder in reversed(store.folders().items()):
        try:
            manifest = verify(folder)
            size = sum((folder / name).stat().st_size for name in manifest.files())
            has_final = (folder / FINAL).exists() and bool(verify(folder / FINAL))
        except (CheckpointError, ConfigError, OSError) as error:
            if folder.exists():  # else a running job has just pruned it
                listing.add_problem(step, error)
        else:
            listing.add(manifest, size, has_final=has_final)
    return listing


def list_prefix(url: str) -> Listing:
    with connect(url) as client:
        run, downloader = read_run(client), Downloader(client)
        candidates(run, max(run.manifests(), default=0), url)  # refuses a prefix that has none
        aside = [printable(f"{url.rstrip('/')}/{each.folder}") for each in run.set_aside]
        listing = Listing(by_score(run.manifests()), aside)
        for each in reversed(run.checkpoints):
            try:
                files = downloader.verify(each)
                has_final = each.final is not None and bool(downloader.verify(each.final))
            except PrunedError:
                continue
            except (CheckpointError, OSError) as error:
                listing.add_problem(each.manifest.step, error)
            else:
                size = sum(files[name].size for name in each.manifest.files())
                listing.add(each.manifest, size, has_final=has_final)
    return listing
