"""Writes the reports on data, gradients and spikes. Device values are read when metrics are."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING, Any

from hookloop import Run
from hookloop.kit import printable
from hookloop_debug import _data, _gradients
from hookloop_debug._nested import batch_size, copied
from hookloop_debug._report_files import ReportFiles
from hookloop_debug._step_recorder import RecordedBatch
from hookloop_debug._text import error_summary, logger, naming, step_name

if TYPE_CHECKING:
    from collections.abc import Sequence

    from hookloop_debug._plugin import Debug

_SPIKES_SHOWN = 3
_MOST_UNREAD = 128


class ReportWriter:
    """Owns the batches and gradient statistics that wait to be reported, and writes the reports."""

    def __init__(self, run: Run, options: Debug) -> None:
        self.batches_due = options.batches if run.rank == 0 else 0
        self._run, self._options, self._folder = run, options, run.dir / "debug"
        self._files = ReportFiles(run)
        self._batches: list[tuple[int, Any, Sequence[int] | None]] = []
        self._measurements: list[_gradients.GradientStats] = []
        self._shown: set[str] = set()
        self._spikes = 0
        self._first_step = run.step
        self._last_made: dict[str | None, int] = {}
        """The last step in which each update was made."""

    def add_batch(self, batch: Any) -> None:
        self.batches_due -= 1
        self._batches.append((self._run.step + 1, copied(batch), self._run.batch_indices))

    def forget_batches(self) -> None:
        """The step's batches are about to come again, in another size."""
        earlier = [entry for entry in self._batches if entry[0] <= self._run.step]
        self.batches_due += len(self._batches) - len(earlier)
        self._batches = earlier

    def gradients_are_due(self, update: str | None) -> bool:
        """An update that is not made in the step that is due is described the next time it is."""
        step, every = self._run.step + 1, self._options.gradients_every
        last, self._last_made[update] = self._last_made.get(update, self._first_step), step
        has_passed_multiple = every is not None and last // every < step // every
        return last < self._options.gradient_steps or has_passed_multiple

    def add_gradients(self, update: str | None, *, overflow: bool) -> None:
        stats = _gradients.GradientStats.take(self._run, update, overflow=overflow)
        self._measurements.append(stats)
        if len(self._measurements) == _MOST_UNREAD:
            self.flush()

    def add_spikes(
        self, update: str | None, spikes: dict[str, dict[str, float]], batches: list[RecordedBatch]
    ) -> None:
        run, step, options = self._run, self._run.step + 1, self._options
        text = " and ".join(
            f"{name} {each['value']:.4g} (median {each['median']:.4g})"
            for name, each in spikes.items()
        )
        if options.skip_spikes:
            # Core logs the skipped update.
            run.skip_update(f"a spike in {text}")
        indices = [index for _, _, each in batches for index in each or ()]
        path = self._folder / (f"spikes-rank-{run.rank}.jsonl" if run.rank else "spikes.jsonl")
        record = {"step": step, **naming(update), **spikes}
        record |= {"skipped": options.skip_spikes, "indices": indices}
        self._files.append(path, record)
        if run.rank == 0:
            run.count("spikes", 1)
            self._spikes += 1
            if not options.skip_spikes and (options.verbose or self._spikes <= _SPIKES_SHOWN):
                last = self._spikes == _SPIKES_SHOWN and not options.verbose
                more = f". Later ones are in {path}" if last else ""
                logger.warning("%s has a spike in %s%s", step_name(step, update), text, more)

    def flush(self, *, alone: bool = False) -> None:
        """Reads and writes what is waiting. `alone` says that no collective may run."""
        self._files.flush()
        if not (self._batches or self._measurements):
            return
        batches, self._batches = self._batches, []
        waiting, self._measurements = self._measurements, []
        for step, batch, indices in batches:
            try:
                self._describe(step, batch, indices)
            # A batch may hold anything, and a report that fails must not end the training.
            except Exception as error:
                why = printable(error_summary(error))
                logger.warning("the batch of step %d cannot be described: %s", step, why)
        readable = [each for each in waiting if not (alone and each.sharded)]
        for report in _gradients.read(readable, self._run):
            self._files.append(self._folder / "gradients.jsonl", report)
            is_bad = report["nonfinite"] and not report["fp16_overflow"]
            if self._should_print("non-finite" if is_bad else f"gradients/{report.get('update')}"):
                (logger.warning if is_bad else logger.info)(printable(_gradients.summary(report)))

    def close(self) -> None:
        with closing(self._files):
            self.flush(alone=True)

    def _describe(self, step: int, batch: Any, indices: Sequence[int] | None) -> None:
        options, size = self._options, batch_size(batch, indices)
        names, rows = options.fields, range(min(options.samples, size or 0))
        report = _data.BatchReport(batch, names, options.sample_rate)
        fields = report.statistics(options.ignore_index)
        samples = _data.describe_samples(self._run, batch, indices, rows, names)
        samples = [each | report.lengths_of(each["row"], size or 0) for each in samples]
        record = {"step": step, "size": size, "fields": fields, "samples": samples}
        self._files.append(self._folder / "data.jsonl", record)
        if self._should_print("data"):
            lines = [f"batch of step {step}: {_data.fields_summary(fields)}"]
            lines += [_data.sample_summary(s) for s in samples if s.keys() - {"row", "index"}]
            logger.info("\n  ".join(map(printable, lines)))
            if options.sample_rate and not any(map(_data.has_seconds, fields.values())):
                logger.warning(
                    "sample_rate is set, but no field is known to be audio. Name its lengths in "
                    "the debug plugin's fields.lengths and fields.audio. If they count frames, "
                    "set sample_rate to the frames in a second."
                )

    def _should_print(self, kind: str) -> bool:
        first = kind not in self._shown
        self._shown.add(kind)
        return first or self._options.verbose
