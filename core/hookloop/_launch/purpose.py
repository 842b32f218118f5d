"""What a launch is for, and what it can do without."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import attrs

from hookloop._config.options import describe_error
from hookloop._config.problems import ConfigError
from hookloop._plugins.checks import TASK_HOOKS
from hookloop._plugins.registry import Hooks

logger = logging.getLogger("hookloop")

T = TypeVar("T")


@attrs.frozen
class Purpose:
    """Owns the differences between the launches that train, evaluate and predict."""

    name: Literal["train", "evaluate", "predict"]
    splits: tuple[str, ...]
    """The splits besides "train" for which the task is asked."""
    task_hooks: tuple[str, ...] = TASK_HOOKS

    @property
    def trains(self) -> bool:
        return self.name == "train"

    def for_training(self, what: str, build: Callable[[], T]) -> T | None:
        """Builds something that only training needs. Another launch goes on if that fails.

        It still tries, because a task may get its vocabulary from its training data, and an
        optimizer may hold the weights that are to be scored.
        """
        try:
            return build()
        except Exception as error:
            if self.trains:
                raise
            logger.info("going on without %s: %s", what, describe_error(error))
            return None

    def datasets(self, hooks: Hooks, *, has_rollouts: bool) -> dict[str, Any]:
        """Asks the task for its data, and returns it by split, with named sets as `val/NAME`."""
        train = self.for_training("training data", lambda: hooks.build_dataset(split="train"))
        if isinstance(train, Mapping) or (train is None and self.trains and not has_rollouts):
            raise _not_one_dataset("train", train)
        datasets = {"train": train}
        for split in self.splits:
            found = _to_predict(hooks) if split == "predict" else hooks.build_dataset(split=split)
            if isinstance(found, Mapping):
                datasets |= {f"{split}/{name}": part for name, part in found.items()}
            else:
                datasets[split] = found
        return {split: dataset for split, dataset in datasets.items() if dataset is not None}


def _to_predict(hooks: Hooks) -> object:
    try:
        found = hooks.build_dataset(split="predict")
    except Exception as error:  # Many tasks know only the splits that training asks for.
        advice = "Have build_dataset return the data to predict on when `split` is 'predict'."
        if isinstance(error, KeyError) and error.args == ("predict",):
            raise ConfigError(f"The task has no split 'predict'. {advice}") from error
        error.add_note(advice)
        raise
    if found is None or isinstance(found, Mapping):
        raise _not_one_dataset("predict", found)
    return found


def _not_one_dataset(split: str, found: object) -> ConfigError:
    kind = "None" if found is None else "a mapping"
    return ConfigError(
        f"build_dataset returned {kind} for '{split}'. Return one dataset. A hookloop.Task takes "
        f"it as `{split}=`."
    )


TRAIN = Purpose("train", ("val", "test"))
EVALUATE = Purpose("evaluate", ("val", "test"))
PREDICT = Purpose("predict", ("predict",), ("build_dataset", "build_model"))
