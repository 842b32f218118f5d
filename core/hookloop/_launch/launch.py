"""One launch, from `on_run_start` to `on_run_end`, to train, evaluate, predict or replay."""

import logging
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

from hookloop._checkpoints.final_weights import final_weights_in
from hookloop._config.problems import ConfigError
from hookloop._data.randomness import Randomness
from hookloop._distributed.network import follow_nccl_interface
from hookloop._distributed.topology import Topology
from hookloop._launch.build import Builder, Job
from hookloop._launch.changes import require_one_config
from hookloop._launch.defaults import SetupDefaults
from hookloop._launch.devices import choose_device
from hookloop._launch.lifetime import Lifetime
from hookloop._launch.recipe import Recipe
from hookloop._launch.resume import restore, restore_without_training, resume
from hookloop._launch.sandbox import Sandbox
from hookloop._launch.shared_folder import SharedFolder
from hookloop._launch.signals import exit_after, is_signal
from hookloop._launch.warning_log import WarningLog
from hookloop._launch.wiring import Wiring
from hookloop._loop.activity import Activity, Ending
from hookloop._loop.owners import Owners, Setup
from hookloop._loop.position import Position
from hookloop._loop.requests import Requests
from hookloop._loop.run import Run
from hookloop._metrics.metrics import Metrics
from hookloop._metrics.rows import Rows

logger = logging.getLogger("hookloop")


class Launch:
    """Owns one process's part in a run. It is used for one call of one of its methods."""

    def __init__(self, recipe: Recipe) -> None:
        config, registry, topology = recipe.config, recipe.registry, Topology()
        declared = recipe.tree.child("train").child("device")
        device = choose_device(config.train.device, declared, topology.size)
        self._recipe = recipe
        setup = Setup(config.run.dir, device)
        self._owners = owners = Owners(
            topology=topology,
            position=Position(config.train),
            requests=Requests(topology, plugins_may_skip=registry.may_steer("on_gradients")),
            activity=Activity(),
            metrics=Metrics(topology, lambda: {**registry.instances, "model": setup.model}),
            rows=Rows(),
            setup=setup,
        )
        self._run = Run(config, registry, owners)
        self._hooks = self._run.hook
        self._randomness = Randomness(config.run.seed, device)
        self._lifetime = Lifetime(
            owners, self._hooks, registry.guards, self._randomness, config.train.timeout
        )
        defaults = SetupDefaults(recipe.optimizer, recipe.schedule, topology, owners.position)
        registry.add_defaults(defaults)

    def train(self, warnings: WarningLog, *, accept_changes: bool) -> Run:
        owners, saves = self._owners, self._recipe.registry.replaces("save_checkpoint")
        self._join_ranks()
        require_one_config(self._recipe, owners.topology)
        with self._training_folder(warnings, saves=saves) as folder, self._lifetime.running():
            job, state, final = self._start(saves=saves), None, None
            wiring = self._wiring(job, saves=saves)
            if saves or self._recipe.registry.implementers("load_checkpoint"):
                state = wiring.state()
                owners.activity.enter("setup")
                saved = self._hooks.load_checkpoint()
                final = final_weights_in(saved)
                folder.warn_if_restarting(saved)
                if saved is not None:
                    feed = job.feeds["train"]
                    resume(saved, state, self._recipe, owners, feed, accept_changes=accept_changes)
                del saved  # Training must not hold a second copy of the weights.
            loop, rescue = wiring.loop(state, folder)

            if folder.finished_at == owners.position.step and loop.done():
                self._explain_nothing_to_train()
                job.modes.eval()
                if state is not None and final is not None:
                    restore(final, state, owners, job.feeds["train"])
                owners.rows.note_latest(folder.last_row())
                rescue.finish(save=False)  # The last launch may have left an upload undone.
                owners.activity.end("already_finished")
                return self._run
            del final
            folder.begin_training(owners.position.step, owners.rows.written)
            self._lifetime.protect(rescue)
            if finished := loop.train():
                folder.mark_finished(owners.position.step)
            else:
                lost = "" if saves else ", with no plugin to save a checkpoint"
                logger.info("paused at step %d (%s)%s", self._run.step, owners.requests.pause, lost)
            owners.activity.end(self._ending(finished=finished))
        if not finished:
            exit_after(owners.requests.pause)
        return self._run

    def evaluate(self, saved: Mapping[str, Any]) -> dict[str, float]:
        owners = self._owners
        self._share_temporary_dir()
        with self._lifetime.running():
            job = self._start_from(saved)
            owners.position.forget_evaluations()
            owners.rows.take_scores()
            for kind in ("val", "test"):
                job.evaluator.evaluate_all(kind)
            owners.activity.end("evaluated")
        return owners.rows.take_scores()

    def predict(self, saved: Mapping[str, Any]) -> Generator[list[Any], None, None]:
        """Yields the items in rounds. The caller's code runs with the caller's random state."""
        rounds = self._predict(saved)
        try:
            while True:
                with self._randomness.preserved():
                    items = next(rounds, None)
                if items is None:
                    return
                with self._lifetime.waiting_for_caller():
                    yield items
        finally:
            with self._randomness.preserved():
                rounds.close()

    def _predict(self, saved: Mapping[str, Any]) -> Generator[list[Any], None, None]:
        self._share_temporary_dir()
        with self._lifetime.watched():
            predictor = self._start_from(saved).predictor
            assert predictor is not None
            with suppress(GeneratorExit):  # To stop reading is no failure.
                yield from predictor.rounds()
            self._owners.activity.end("evaluated")

    def _share_temporary_dir(self) -> None:
        self._join_ranks()
        self._owners.setup.move_to(self._owners.topology.broadcast(self._owners.setup.dir))

    def _start_from(self, saved: Mapping[str, Any]) -> Job:
        job = self._start(saves=False)
        state = self._wiring(job, saves=False).state()
        restore_without_training(saved, state, self._recipe, self._owners, job.feeds["train"])
        return job

    @contextmanager
    def sandbox(self) -> Iterator[Sandbox]:
        if self._owners.topology.size > 1:
            raise ConfigError("a step is repeated in one process. Start this without torchrun.")
        self._join_ranks()
        with self._folder(saves=False) as folder:
            folder.read(fetch=None)
            with self._lifetime.running():
                job = self._start(saves=False)
                job.events.fire("on_train_start")
                yield Sandbox(self._run, self._owners, job.forward)
                self._owners.activity.end("evaluated")

    def _join_ranks(self) -> None:
        if self._owners.topology.size > 1:
            follow_nccl_interface()
        self._hooks.init_distributed()
        self._owners.topology.require_group()

    def _folder(self, *, saves: bool) -> closing[SharedFolder]:
        setup = self._owners.setup
        folder = SharedFolder(self._recipe, self._owners.topology, setup.device, saves=saves)
        setup.note_claim(folder.claim)
        return closing(folder)

    @contextmanager
    def _training_folder(self, warnings: WarningLog, *, saves: bool) -> Iterator[SharedFolder]:
        """The folder of a real run, which plugins may bring from elsewhere and take there again."""
        setup, position, registry = self._owners.setup, self._owners.position, self._recipe.registry
        with self._folder(saves=saves) as folder:
            folder.read(self._hooks.fetch_run if registry.order("fetch_run") else None)
            warnings.write_to(setup.dir, setup.holds_dir, self._run.rank, lambda: position.step)
            try:
                yield folder
            except Exception as error:
                warnings.add_failure(error)
                raise
            finally:
                if registry.order("store_run"):
                    self._hooks.store_run()

    def _explain_nothing_to_train(self) -> None:
        """A changed config is refused, but nothing can tell that a Python object has changed."""
        plugins, folder = self._recipe.registry.plugins, self._run.dir
        passed = [each.name for each in plugins if each.declared is None and not each.observes]
        if not passed:
            logger.info("the run in %s is finished: there is nothing to train", folder)
        elif self._run.rank == 0:
            logger.warning(
                "nothing was trained, because the run in %s is finished. The model now has that "
                "run's saved weights, even if it was passed in with others. Give each new "
                "training, such as each fold, a run.dir of its own. To train this one further, "
                "make the run longer.",
                folder,
            )

    def _start(self, *, saves: bool) -> Job:
        self._hooks.on_run_start()
        return Builder(
            recipe=self._recipe,
            owners=self._owners,
            run=self._run,
            hooks=self._hooks,
            randomness=self._randomness,
            saves=saves,
            at_end=self._lifetime.at_end,
        ).job()

    def _wiring(self, job: Job, *, saves: bool) -> Wiring:
        return Wiring(
            job=job,
            recipe=self._recipe,
            owners=self._owners,
            randomness=self._randomness,
            saves=saves,
            at_end=self._lifetime.at_end,
        )

    def _ending(self, *, finished: bool) -> Ending:
        requests = self._owners.requests
        if finished:
            return "finished" if requests.stop is None else "stopped"
        return "signalled" if is_signal(requests.pause) else "paused"
