"""The plugin: its options, and what is written when."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import attrs
from attrs.validators import ge, optional

from hookloop import Run, hookimpl
from hookloop_tensorboard import _media as media
from hookloop_tensorboard import _summaries as summaries
from hookloop_tensorboard._layers import LayerMonitor
from hookloop_tensorboard._protos import Summary
from hookloop_tensorboard._sensitivity import Sensitivity
from hookloop_tensorboard._writer import RankZeroWriter


def _check_patterns(_plugin: object, _field: object, value: object) -> None:
    if isinstance(value, str):
        raise ValueError(f"must be a list of patterns, as in [{value!r}].")


@attrs.frozen
class _Measured:
    """The gradient norms of one update of the step under way."""

    update: str | None
    norms: dict[str, float]
    is_due: bool
    is_finite: bool


@attrs.define
class _LaunchState:
    """All that the plugin holds during one launch. The next launch starts with a new one."""

    writer: RankZeroWriter | None = None
    """None before training starts, and so all through `hookloop.evaluate`."""
    layers: LayerMonitor | None = None
    kept: frozenset[str] = frozenset()
    """The tags that the checkpoint's step had when it was saved."""
    early: dict[str, Summary.Value] = attrs.field(factory=dict)
    """Media that arrived before training started, when the step was not known yet."""
    measured: list[_Measured] = attrs.field(factory=list)
    recorded_at: dict[str, int] = attrs.field(factory=dict)
    """The last step at which each named update's gradients were recorded."""
    sensitivity: Sensitivity = attrs.field(factory=Sensitivity)


@attrs.define(kw_only=True, slots=False, on_setattr=attrs.setters.frozen)
class TensorBoard:
    """Writes metrics, media, the config and, if asked, layer statistics to `RUN/tensorboard`."""

    observer: ClassVar[bool] = True
    joins_smoke_test: ClassVar[bool] = True

    gradients_every: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Steps between records of each layer's gradient norm, before clipping. Default: never."""
    weights_every: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Steps between histograms of each parameter. Default: never."""
    sensitivity_steps: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Rank the layers by their mean gradient norm over this many first steps. Default: do not."""
    include: tuple[str, ...] = attrs.field(default=("*",), validator=_check_patterns)
    """The parameters that those three look at: names of parameters or modules, with `*` for any
    text, as in `*.attention`."""
    exclude: tuple[str, ...] = attrs.field(default=(), validator=_check_patterns)
    """Patterns for parameters to leave out."""

    _launch: _LaunchState = attrs.field(
        factory=_LaunchState, init=False, repr=False, eq=False, on_setattr=attrs.setters.NO_OP
    )

    def __attrs_post_init__(self) -> None:
        # These fire at every step, so they exist only where an option needs them.
        if self.gradients_every or self.sensitivity_steps:
            self.on_gradients = hookimpl(lambda run, update: self._measure_gradients(run, update))
        if self._watches_layers:
            self.on_step_end = hookimpl(lambda run: self._end_step(run), tryfirst=True)

    @property
    def _watches_layers(self) -> bool:
        return bool(self.gradients_every or self.weights_every or self.sensitivity_steps)

    @hookimpl
    def on_train_start(self, run: Run) -> None:
        launch = self._launch
        if self._watches_layers:
            launch.layers = LayerMonitor(run, self.include, self.exclude)
        launch.writer = RankZeroWriter(
            run, uses_collectives=launch.layers is not None and launch.layers.sharded
        )
        launch.writer.begin(launch.kept)
        launch.writer.write(launch.early.values())
        launch.early = {}

    # This runs first: if another observer fails in this hook, the step is saved and its metrics are
    # never announced again.
    @hookimpl(tryfirst=True)
    def on_metrics(self, metrics: Mapping[str, float]) -> None:
        if self._launch.writer:
            self._launch.writer.write(summaries.scalar(*metric) for metric in metrics.items())

    @hookimpl
    def on_media(self, run: Run, name: str, kind: str, value: Any) -> None:
        values = media.encode(name, kind, value)
        if self._launch.writer:
            self._launch.writer.write(values)
        elif run.rank == 0:
            self._launch.early = {each.tag: each for each in values} | self._launch.early

    @hookimpl
    def on_train_end(self) -> None:
        launch = self._launch
        if (
            launch.writer and launch.sensitivity.steps and self._ranking_layers
        ):  # the run was too short
            launch.writer.write(launch.sensitivity.report())

    @hookimpl(trylast=True)
    def on_run_end(self, run: Run) -> None:
        launch, self._launch = self._launch, _LaunchState()
        if launch.writer:
            try:  # the gradients of a step that failed are the ones to look at
                launch.writer.write(_gradients(launch.measured), run.step + 1)
            finally:
                launch.writer.close()

    def state_dict(self) -> dict[str, Any]:
        launch = self._launch
        tags = launch.writer.tags() if launch.writer else []
        state = {"tags": tags, "sensitivity": launch.sensitivity.state_dict()}
        return state | ({"recorded_at": dict(launch.recorded_at)} if launch.recorded_at else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._launch.kept = frozenset(state["tags"])
        self._launch.sensitivity = Sensitivity(**state["sensitivity"])
        self._launch.recorded_at = dict(state.get("recorded_at", {}))

    @property
    def _ranking_layers(self) -> bool:
        return self._launch.sensitivity.steps < (self.sensitivity_steps or 0)

    def _measure_gradients(self, run: Run, update: str | None) -> None:
        launch = self._launch
        assert launch.writer is not None
        assert launch.layers is not None
        # A named update may not be made in the step that is due. Its next one is recorded then.
        since = run.step if update is None else launch.recorded_at.get(update, 0)
        every = self.gradients_every
        is_due = every is not None and since // every < (run.step + 1) // every
        if self._ranking_layers or is_due:
            launch.writer.raise_if_rank_0_failed()
            prefix = "" if update is None else f"{update}/"
            norms = {prefix + name: norm for name, norm in launch.layers.gradient_norms().items()}
            is_finite = math.isfinite(run.grad_norm or 0)
            launch.measured.append(_Measured(update, norms, is_due, is_finite))

    def _end_step(self, run: Run) -> None:
        """Records the norms only once their step has ended, because a failed step is run again."""
        launch = self._launch
        assert launch.writer is not None
        assert launch.layers is not None
        measured, launch.measured = launch.measured, []
        if due := [each for each in measured if each.is_due]:
            launch.writer.write(_gradients(due))
            launch.recorded_at |= {each.update: run.step for each in due if each.update}
        # fp16 overflows in its first steps as a matter of course.
        if self._ranking_layers and (finite := [each.norms for each in measured if each.is_finite]):
            launch.sensitivity.add(finite, ordinary=[each.update for each in measured] == [None])
            if not self._ranking_layers:
                launch.writer.write(launch.sensitivity.report())
        if _due(run.step, self.weights_every):
            launch.writer.raise_if_rank_0_failed()
            histograms = launch.layers.weight_histograms()
            launch.writer.write(
                value
                for name, found in histograms.items()
                for value in summaries.histogram(f"weights/{name}", found)
            )


def _gradients(measured: list[_Measured]) -> Iterator[Summary.Value]:
    """Of an update that a step repeats, the last one is shown."""
    norms = {module: norm for each in measured for module, norm in each.norms.items()}
    return (summaries.scalar(f"gradients/{module}", norm) for module, norm in norms.items())


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
