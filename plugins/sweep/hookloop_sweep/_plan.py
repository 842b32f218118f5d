"""Which trials a sweep has, and which of them comes next."""

from collections import deque
from collections.abc import Iterable

from hookloop import ConfigError
from hookloop_sweep._configs import Configs, Variant
from hookloop_sweep._earlier import take_over
from hookloop_sweep._names import digest, drawn_name, grid_name
from hookloop_sweep._options import SweepOptions
from hookloop_sweep._pruning import Pruner
from hookloop_sweep._record import Point, Record, Trial, identity
from hookloop_sweep._results import missing_metric, settings_of
from hookloop_sweep._search import Search
from hookloop_sweep._space import Space, require_few

_SAMPLE = 20
"""How many random settings of a search are validated, besides the extremes."""


class Outline:
    """Owns all that is known of a sweep without its folder. Making one validates the sweep."""

    def __init__(self, options: SweepOptions, space: Space, configs: Configs) -> None:
        self.options, self.space, self.configs = options, space, configs
        self.search = Search(options, space)
        self.settings = min(options.trials or space.size, space.size)
        self.trials = self.settings * len(space.seeds)
        if options.method == "grid":
            # Seed by seed, so that every setting has a result as early as it can.
            grid = space.grid()
            self.points = [setting | seed for seed in space.seeds for setting in grid]
            self.variants = configs.validate(space, self.points)
            self._drop_repeats()
        else:
            require_few(self.trials)
            sample = [*space.extremes(), *map(self.search.draw_at_random, range(_SAMPLE))]
            self.points = [setting | space.seeds[0] for setting in sample]
            self.points += [sample[0] | seed for seed in space.seeds[1:]]
            self.variants = configs.validate(space, self.points)
        is_validated = all(each.config["eval"]["every"] for each in self.variants)
        if options.prune and options.metric.startswith("val/") and not is_validated:
            raise ConfigError(
                "sweep.prune: only the last step is validated, which is too late to prune. Set "
                "eval.every to a number of steps, or to 'epoch'."
            )

    def _drop_repeats(self) -> None:
        """Points can make the same config, as do the options of a plugin that is switched off."""
        distinct: dict[str, tuple[Point, Variant]] = {}
        for point, variant in zip(self.points, self.variants, strict=True):
            distinct.setdefault(variant.digest, (point, variant))
        self.points = [point for point, _ in distinct.values()]
        self.variants = [variant for _, variant in distinct.values()]
        self.trials = len(distinct)
        self.settings = len({identity(point | self.space.seeds[0]) for point in self.points})

    def variant(self, point: Point) -> Variant:
        return self.configs.resolve(self.space.overrides(point))


class Plan:
    """Owns the queue of trials, and decides which are drawn, pruned and skipped."""

    def __init__(self, outline: Outline, record: Record, *, accept_changes: bool) -> None:
        self._outline, self._record, options = outline, record, outline.options
        earlier = record.listed
        self._by_options = {identity(trial.options): trial for trial in (*record.trials, *earlier)}
        self._by_digest = {trial.digest: trial for trial in (*record.trials, *earlier)}
        self._names = {trial.name.lower() for trial in record.trials}
        for trial in record.trials:
            trial.listed = False
        variants = self._list_grid() if options.method == "grid" else self._list_drawn()
        self._reopen_pruned(earlier)
        take_over(record, variants, accept_changes=accept_changes)

        record.search, record.metric, record.score = options.method, options.metric, options.score
        record.mode, record.pruning_rules = options.mode or "min", options.pruning_rules
        for trial in variants:
            trial.curve = record.read_curve(trial, record.metric)
        self._queue = deque(trial for trial in variants if trial.state in ("waiting", "paused"))
        judged = [t for t in variants if t.state in ("finished", "pruned") and self._judge(t) is t]
        self._pruner = Pruner(options, judged) if options.prune else None

    def _list_grid(self) -> dict[Trial, Variant]:
        pairs = list(zip(self._outline.points, self._outline.variants, strict=True))
        for point, variant in pairs:
            self._recognise(point, variant)
        return {self._list(point, grid_name(point)): variant for point, variant in pairs}

    def _list_drawn(self) -> dict[Trial, Variant]:
        """The settings that were tried earlier count, if they lie in the space of today."""
        space, variants = self._outline.space, {}
        drawn = {identity(trial.setting): trial.setting for trial in self._record.trials}
        for number, setting in enumerate(drawn.values()):
            for seed in space.seeds if space.holds(setting) else ():
                point, name = setting | seed, drawn_name(number, setting, seed)
                try:
                    variant = self._outline.variant(point)
                except ConfigError as error:
                    trial = self._list(point, name)
                    if trial.digest:  # It has run, so the config has changed since.
                        raise
                    trial.state, trial.cause = "failed", str(error)
                    continue
                self._recognise(point, variant)
                variants[self._list(point, name)] = variant
        return variants

    def _recognise(self, point: Point, variant: Variant) -> None:
        """Gives the point the trial that has run with its config, whichever options were varied
        then. That happens when the seed is first varied, or an option is fixed at one value."""
        own, twin = self._by_options.get(identity(point)), self._by_digest.get(variant.digest)
        if twin is None or twin.listed or (own and own.digest == twin.digest):
            return
        if self._by_options.get(identity(twin.options)) is twin:
            del self._by_options[identity(twin.options)]
        twin.options, self._by_options[identity(point)] = point, twin

    def _reopen_pruned(self, earlier: Iterable[Trial]) -> None:
        """A verdict does not outlast its rules, nor the settings that the trial has lost to."""
        settings = {identity(trial.setting) for trial in self._record.listed}
        is_narrower = any(t.digest and identity(t.setting) not in settings for t in earlier)
        if is_narrower or self._record.pruning_rules != self._outline.options.pruning_rules:
            for trial in self._record.trials:
                if trial.state == "pruned":
                    trial.state = "paused"

    def _list(self, point: Point, name: str) -> Trial:
        """The trial that has these options, which is made with that name if there is none."""
        if (trial := self._by_options.get(identity(point))) is None:
            while name.lower() in self._names:  # Some file systems ignore the case of letters.
                name += f"-{digest(point)[:6]}"
            trial = self._by_options[identity(point)] = Trial(name=name, options=point)
            self._names.add(name.lower())
            self._record.trials.append(trial)
        trial.options, trial.listed = point, True
        return trial

    @property
    def total(self) -> int:
        return max(self._outline.trials, len(self._record.listed))

    def next_trial(self) -> Trial | None:
        options = self._outline.options
        if (options.prune or options.method == "tpe") and (why := missing_metric(self._record)):
            raise ConfigError(why)
        while self._queue or self._draw():
            trial = self._queue.popleft()
            if not (options.prune and self._judge(trial).state == "pruned"):
                return trial
            trial.state = "skipped"
        return None

    def _draw(self) -> bool:
        """Queues the trials of one more setting, unless there are enough."""
        history = settings_of(self._record)
        if len(history) >= self._outline.settings:
            return False
        number = len({identity(trial.setting) for trial in self._record.trials})
        setting = self._outline.search.draw(number, history)
        for seed in self._outline.space.seeds:
            self._queue.append(self._list(setting | seed, drawn_name(number, setting, seed)))
        return True

    def _judge(self, trial: Trial) -> Trial:
        """A setting is pruned or kept by its first seed, so that a mean never lacks a bad seed."""
        return self._by_options[identity(trial.setting | self._outline.space.seeds[0])]

    def should_prune(self, trial: Trial) -> bool:
        if self._pruner is None:
            return False
        judge = self._judge(trial)
        return self._pruner.should_prune(trial) if judge is trial else judge.state == "pruned"

    def note_end(self, trial: Trial) -> None:
        if self._pruner is not None and self._judge(trial) is trial:
            self._pruner.note_end(trial)
