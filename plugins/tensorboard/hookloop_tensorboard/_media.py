"""Checks and encodes what `on_media` carries."""

import io
import numbers
import wave
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookloop.kit import is_sharded
from hookloop_tensorboard import _summaries as summaries
from hookloop_tensorboard._measures import histograms
from hookloop_tensorboard._protos import Summary


def encode(name: str, kind: str, value: Any) -> Iterator[Summary.Value]:
    try:
        if kind not in _ENCODERS:
            raise ValueError(f"the kind must be one of {', '.join(_ENCODERS)}, not {kind!r}.")
        # The kind is part of the tag, because TensorBoard fixes a tag's kind for good, and a
        # histogram may have the name of a metric.
        yield from _ENCODERS[kind](f"{name}/{kind}", value)
    except ValueError as error:
        raise ValueError(f"on_media '{name}': {error}") from None


def _text(tag: str, value: Any) -> Iterator[Summary.Value]:
    if not isinstance(value, str):
        raise ValueError(f"text must be a str, not {type(value).__name__}.")
    yield summaries.text(tag, value)


def _image(tag: str, value: Any) -> Iterator[Summary.Value]:
    from PIL import Image  # a run without images is spared its start-up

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
    png = io.BytesIO()
    Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()).save(png, "PNG")
    channels, height, width = pixels.shape
    image = Summary.Image(
        height=height, width=width, colorspace=channels, encoded_image_string=png.getvalue()
    )
    yield Summary.Value(tag=tag, image=image)


def _audio(tag: str, value: Any) -> Iterator[Summary.Value]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError("audio must be a pair: (samples, sample rate).")
    samples, rate = _tensor(value[0]).cpu(), value[1]
    if samples.ndim != 1 or not samples.is_floating_point():
        raise ValueError(
            f"audio must be 1-D floats in [-1, 1], not {samples.dtype} of {tuple(samples.shape)}."
        )
    if not isinstance(rate, numbers.Real) or not 1 <= float(rate) < 2**31:
        raise ValueError(f"the sample rate must be a number of samples a second, not {rate!r}.")
    levels = (samples.float().nan_to_num(0).clamp(-1, 1) * 32767).round().short()
    wav = io.BytesIO()
    with wave.open(wav, "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(float(rate))
        file.writeframes(levels.numpy().tobytes())
    audio = Summary.Audio(
        sample_rate=rate,
        num_channels=1,
        length_frames=len(levels),
        encoded_audio_string=wav.getvalue(),
        content_type="audio/wav",
    )
    yield Summary.Value(tag=tag, audio=audio)


def _histogram(tag: str, value: Any) -> Iterator[Summary.Value]:
    values = _tensor(value)
    return summaries.histogram(tag, *histograms([values], values.device, sharded_in=None))


def _tensor(value: Any) -> Tensor:
    if is_sharded(value):
        raise ValueError("the tensor is sharded. Pass its full_tensor(), called on every rank.")
    if isinstance(value, np.ndarray):
        value = value.copy()  # torch refuses one that is flipped, and warns of a read-only one
    try:
        return torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"the value must be a tensor, not {type(value).__name__}.") from None


_ENCODERS = {"text": _text, "image": _image, "audio": _audio, "histogram": _histogram}
