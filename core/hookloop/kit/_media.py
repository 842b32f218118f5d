"""Checks what `on_media` carries, and turns it into plain values."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookloop.kit._shards import is_sharded


def plain_media(name: str, kind: str, value: Any) -> Any:
    """Checks the arguments of `on_media`, and returns the value in one form for each kind.

    Text is a str. An image is a uint8 array of (height, width, channels), or of (height, width) if
    it is grey. Audio is a pair of an int16 array and its sample rate. A histogram is a tensor,
    which stays on its device. Anything else raises a `ValueError` that names the media.
    """
    try:
        if kind not in _KINDS:
            raise ValueError(f"the kind must be one of {', '.join(_KINDS)}, not {kind!r}.")
        return _KINDS[kind](value)
    except ValueError as error:
        raise ValueError(f"on_media '{name}': {error}") from None


def _text(value: Any) -> Any:
    if not isinstance(value, str):
        raise ValueError(f"text must be a str, not {type(value).__name__}.")
    return value


def _image(value: Any) -> Any:
    pixels = _tensor(value).cpu()
    if pixels.ndim != 3 or len(pixels) > 4 or not pixels.numel():
        raise ValueError(
            "an image must be (channels, height, width) with 1 to 4 channels, "
            f"not {tuple(pixels.shape)}."
        )
    if pixels.is_floating_point() or pixels.dtype == torch.bool:
        pixels = (pixels.float().nan_to_num(0).clamp(0, 1) * 255).round().byte()
    elif pixels.dtype != torch.uint8:
        raise ValueError(f"an image must be uint8, or floats in [0, 1], not {pixels.dtype}.")
    return pixels.permute(1, 2, 0).squeeze(2).numpy()


def _audio(value: Any) -> Any:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError("audio must be a pair: (samples, sample rate).")
    samples, rate = _tensor(value[0]).cpu(), value[1]
    if samples.ndim != 1 or not samples.is_floating_point():
        raise ValueError(
            f"audio must be 1-D floats in [-1, 1], not {samples.dtype} of {tuple(samples.shape)}."
        )
    if not isinstance(rate, numbers.Real) or not 1 <= float(rate) < 2**31:
        raise ValueError(f"the sample rate must be a number of samples a second, not {rate!r}.")
    return (samples.float().nan_to_num(0).clamp(-1, 1) * 32767).round().short().numpy(), float(rate)


def _tensor(value: Any) -> Tensor:
    if is_sharded(value):
        raise ValueError("the tensor is sharded. Pass its full_tensor(), called on every rank.")
    if isinstance(value, np.ndarray):
        value = value.copy()  # torch refuses one that is flipped, and warns of a read-only one
    try:
        return torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"the value must be a tensor, not {type(value).__name__}.") from None


_KINDS = {"text": _text, "image": _image, "audio": _audio, "histogram": _tensor}
