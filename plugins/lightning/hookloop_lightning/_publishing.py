"""Turns what a module logs into hookloop's metrics and media."""

import functools
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookloop import Mean, Run

_CORES_OWN = re.compile(r"(\d+/)?(loss|epoch_loss|grad_norm|lr|lr/.*)")


def metric_name(name: str, split: str) -> str:
    """A logged name goes under its split, and beside core's own metric if that has the same."""
    name = name.removeprefix(f"{split}/")
    is_taken = split == "train" and _CORES_OWN.fullmatch(name)
    return f"train/logged/{name}" if is_taken else f"{split}/{name}"


def publish(run: Run, name: str, value: Tensor | float, weight: float = 1) -> None:
    run.log(metric_name(name, run.split), Mean(value, weight))


@functools.cache
def default_logger_class(pl: ModuleType) -> Any:
    return type("HookloopLogger", (_DefaultLogger, pl.loggers.Logger), {})


class _DefaultLogger:
    """Owns `self.logger` where the user has given none. Lightning would give it TensorBoard's."""

    name, version = "hookloop", 0

    def __init__(self, run: Run) -> None:
        self.experiment = _Experiment(run)
        self._run = run

    @property
    def save_dir(self) -> str:
        return str(self._run.dir)

    log_dir = root_dir = save_dir

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            publish(self._run, name, value)

    def log_hyperparams(self, *_args: object, **_kwargs: object) -> None:
        """The run's config.yaml and its exports have them."""


class _Experiment:
    """Owns the usual calls of a SummaryWriter. Each shows its value at the run's own step."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def add_scalar(self, tag: str, scalar_value: Any, *_args: Any, **_kwargs: Any) -> None:
        publish(self._run, tag, scalar_value)

    def add_scalars(self, main_tag: str, tag_scalar_dict: Any, *_args: Any, **_kwargs: Any) -> None:
        for name, value in tag_scalar_dict.items():
            publish(self._run, f"{main_tag}/{name}", value)

    def add_text(self, tag: str, text_string: str, *_args: Any, **_kwargs: Any) -> None:
        self._show(tag, "text", text_string)

    def add_histogram(self, tag: str, values: Any, *_args: Any, **_kwargs: Any) -> None:
        self._show(tag, "histogram", torch.as_tensor(values).detach())

    def add_audio(
        self, tag: str, snd_tensor: Any, global_step: Any = None, sample_rate: int = 44100, **_: Any
    ) -> None:
        self._show(tag, "audio", (torch.as_tensor(snd_tensor).detach().flatten(), sample_rate))

    def add_image(
        self, tag: str, img_tensor: Any, *_args: Any, dataformats: str = "CHW", **_kwargs: Any
    ) -> None:
        image = torch.as_tensor(img_tensor).detach()
        for axis in "CN":
            if axis not in dataformats:
                image, dataformats = image.unsqueeze(0), axis + dataformats
        side_by_side = image.permute([dataformats.index(axis) for axis in "CHNW"]).flatten(2)
        self._show(tag, "image", side_by_side)

    add_images = functools.partialmethod(add_image, dataformats="NCHW")

    def add_figure(self, tag: str, figure: Any, *_args: Any, close: bool = True, **_: Any) -> None:
        from matplotlib import pyplot  # The caller has it, having made a figure.
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        for each in figure if isinstance(figure, list) else [figure]:
            (canvas := FigureCanvasAgg(each)).draw()
            self.add_image(tag, np.array(canvas.buffer_rgba())[..., :3], dataformats="HWC")
            if close:
                pyplot.close(each)

    def _show(self, name: str, kind: str, value: object) -> None:
        self._run.hook.on_media(name=name, kind=kind, value=value)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"self.logger.experiment has no '{name}' under hookloop. Give the task the logger that "
            "has, as in `loggers=[TensorBoardLogger(...)]`."
        )
