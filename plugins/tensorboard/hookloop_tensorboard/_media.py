"""Encodes what `on_media` carries."""

import io
import wave
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from hookloop.kit import plain_media
from hookloop_tensorboard import _summaries as summaries
from hookloop_tensorboard._measures import histograms
from hookloop_tensorboard._protos import Summary


def encode(name: str, kind: str, value: Any) -> Iterator[Summary.Value]:
    plain = plain_media(name, kind, value)
    # The kind is part of the tag, because TensorBoard fixes a tag's kind for good, and a
    # histogram may have the name of a metric.
    yield from _ENCODERS[kind](f"{name}/{kind}", plain)


def _text(tag: str, text: Any) -> Iterator[Summary.Value]:
    yield summaries.text(tag, text)


def _image(tag: str, pixels: Any) -> Iterator[Summary.Value]:
    from PIL import Image  # a run without images is spared its start-up

    png, picture = io.BytesIO(), Image.fromarray(pixels)
    picture.save(png, "PNG")
    image = Summary.Image(
        height=picture.height,
        width=picture.width,
        colorspace=len(picture.getbands()),
        encoded_image_string=png.getvalue(),
    )
    yield Summary.Value(tag=tag, image=image)


def _audio(tag: str, sound: Any) -> Iterator[Summary.Value]:
    levels, rate = sound
    wav = io.BytesIO()
    with wave.open(wav, "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(rate)
        file.writeframes(levels.tobytes())
    audio = Summary.Audio(
        sample_rate=rate,
        num_channels=1,
        length_frames=len(levels),
        encoded_audio_string=wav.getvalue(),
        content_type="audio/wav",
    )
    yield Summary.Value(tag=tag, audio=audio)


def _histogram(tag: str, values: Tensor) -> Iterator[Summary.Value]:
    return summaries.histogram(tag, *histograms([values], values.device, sharded_in=None))


_ENCODERS = {"text": _text, "image": _image, "audio": _audio, "histogram": _histogram}
