"""The `best` section of the plugin's options, and the checks on the others."""

from pathlib import Path
from typing import Literal

import attrs
from attrs.validators import ge

from hookloop_checkpoint._remote.storage import check_location, is_url


def _check_metric(_best: object, _field: object, metric: str) -> None:
    if metric.startswith("train/"):
        raise ValueError(f"{metric} is a mean over earlier weights. Choose a validation metric.")
    if metric.startswith("test/"):
        raise ValueError(f"{metric} comes after the last step only. Choose a validation metric.")


def check_minutes(_plugin: object, _field: object, minutes: float | None) -> None:
    if minutes is not None and not minutes > 0:
        raise ValueError(f"must be more than 0, not {minutes}. Write null to switch it off.")


def check_keep(_plugin: object, _field: object, keep: object) -> None:
    if keep != "all" and not (isinstance(keep, int) and keep >= 1):
        raise ValueError(f"must be 1 or more, or 'all', not {keep!r}: a resume needs the newest.")


def check_source(_plugin: object, _field: object, location: str | Path | None) -> None:
    if location is not None:
        check_location(location)


def check_remote(_plugin: object, _field: object, location: str | Path | None) -> None:
    if isinstance(location, str) and not is_url(location):
        # A relative path that does not exist yet would be read otherwise once it does.
        if not location.startswith(("/", "./", "../", "~/")):
            raise ValueError(
                "write a URL such as s3://bucket/prefix, or a path with / or ./ first."
            )
    elif location is not None:
        check_location(location)


@attrs.frozen(kw_only=True)
class Best:
    """Which checkpoints to keep for their score."""

    metric: str = attrs.field(default="val/loss", validator=_check_metric)
    """A validation metric, by its full name. A NaN or an infinity is never best."""
    mode: Literal["min", "max"] | None = None
    """Whether less or more is better. A name that ends in `loss`, `/wer` or `/cer` needs none:
    less is."""
    keep: int = attrs.field(default=1, validator=ge(1))
    """How many of the best to keep."""
    test: bool = False
    """Score the test split with the best checkpoint's weights, and not with the last ones."""

    def __attrs_post_init__(self) -> None:
        less_is_better = self.metric.endswith(("loss", "/wer", "/cer"))
        if self.mode not in ("min", "max") and (self.mode or not less_is_better):
            raise ValueError(f"is more of {self.metric} better, or less? Set mode to max or min.")
