"""The task as a config declares it."""

from pathlib import Path

import attrs

from hookloop import Constructor
from hookloop_lightning._task import LightningTask

_NO_MATHS = {"maths": False}


@attrs.define(kw_only=True, eq=False, slots=False)
class ConfiguredTask(LightningTask):
    """Runs a LightningModule as it is. Classes are named with their constructors' options."""

    module: Constructor
    """The LightningModule, as in `{use: net.py:Net, hidden: 64}`. It is built under `run.seed`."""
    datamodule: Constructor | None = None
    """A LightningDataModule. Default: the loaders below, or else the module's own."""
    train: Constructor | None = None
    """A class or a function that gives the training loader."""
    val: Constructor | None = attrs.field(default=None, metadata=_NO_MATHS)
    """The same for the validation loader, or a list of them."""
    test: Constructor | None = attrs.field(default=None, metadata=_NO_MATHS)
    """The same for the test."""
    predict: Constructor | None = attrs.field(default=None, metadata=_NO_MATHS)
    """The same for `hookloop predict`."""
    callbacks: dict[str, Constructor] = attrs.field(factory=dict)
    """Lightning callbacks, each under a name of your choice."""
    loggers: dict[str, Constructor] = attrs.field(factory=dict, metadata=_NO_MATHS)
    """Lightning loggers, likewise. Default: one that writes to hookloop's metrics and media."""
    ckpt_path: Path | None = attrs.field(default=None, metadata=_NO_MATHS)
    """A .ckpt file to carry on from, as long as the run has no checkpoint of its own."""

    def __attrs_post_init__(self) -> None:
        options = attrs.asdict(self, recurse=False)
        options |= {"callbacks": self.callbacks.values(), "loggers": self.loggers.values()}
        LightningTask.__init__(self, **options)
