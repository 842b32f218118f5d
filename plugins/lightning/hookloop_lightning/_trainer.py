"""Makes the Trainer that stands behind a module, with the settings of the run."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

from hookloop import Run
from hookloop_lightning._internals import part_of, without_banner
from hookloop_lightning._ranks import Ranks
from hookloop_lightning._strategy import strategy_class

_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


class _Trainer:
    """Owns what differs from a Trainer that runs its own loops."""

    strategy: Any

    @property
    def num_devices(self) -> int:
        return int(self.strategy.ranks.local_size)

    @property
    def num_nodes(self) -> int:
        return int(self.strategy.ranks.nodes)

    def _refuse(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise RuntimeError(
            "this Trainer only stands behind a module that hookloop runs, so it cannot fit, "
            "validate, test or predict. Use hookloop.train, hookloop.evaluate or hookloop.predict, "
            "or make a Trainer of your own."
        )

    fit = validate = test = predict = _refuse


@functools.cache
def _trainer_class(pl: ModuleType) -> Any:
    return type("Trainer", (_Trainer, pl.Trainer), {})


def build_trainer(
    pl: ModuleType, run: Run, ranks: Ranks, callbacks: Sequence[Any], loggers: Sequence[Any]
) -> Any:
    train, every = run.config.train, run.config.eval.every
    precision = pl.plugins.Precision()  # Core has the autocast, so this only gives the name.
    precision.precision = _PRECISIONS[train.precision]
    by_steps = isinstance(every, int)
    pl.utilities.rank_zero_only.rank = ranks.rank
    with without_banner(pl):
        return _trainer_class(pl)(
            strategy=strategy_class(pl)(ranks, run.device, precision_plugin=precision),
            accelerator=run.device.type if run.device.type in ("cuda", "mps") else "cpu",
            devices=1,
            plugins=[part_of(pl, "plugins.environments").LightningEnvironment()],
            max_epochs=train.epochs or -1,
            max_steps=train.steps or -1,
            accumulate_grad_batches=train.accumulate,
            gradient_clip_val=train.clip_norm,
            val_check_interval=every * train.accumulate if isinstance(every, int) else None,
            check_val_every_n_epoch=None if by_steps else 1,
            num_sanity_val_steps=-1 if run.config.eval.at_start else 0,
            log_every_n_steps=train.log_every,
            callbacks=list(callbacks),
            logger=list(loggers),
            default_root_dir=run.dir,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
