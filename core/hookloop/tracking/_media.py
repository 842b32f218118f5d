"""Turns what `on_media` carries into a file's content."""

import io
import json
import wave
from typing import Any

import numpy as np
from torch import Tensor

from hookloop.kit import plain_media

_BUCKETS = 64


def encode(name: str, kind: str, value: Any) -> tuple[bytes, str]:
    """The content, and the suffix of its file."""
    plain, file = plain_media(name, kind, value), io.BytesIO()
    if kind == "text":
        return plain.encode(errors="backslashreplace"), ".txt"
    if kind == "histogram":
        return json.dumps(_histogram(plain)).encode(), ".json"
    if kind == "image":
        from PIL import Image  # Each tracker's package requires pillow, and core does not.

        Image.fromarray(plain).save(file, "PNG")
        return file.getvalue(), ".png"
    levels, rate = plain
    with wave.open(file, "wb") as sound:
        sound.setparams((1, levels.itemsize, round(rate), len(levels), "NONE", ""))
        sound.writeframes(levels.tobytes())
    return file.getvalue(), ".wav"


def _histogram(tensor: Tensor) -> dict[str, Any]:
    values = tensor.cpu().double().flatten().numpy()
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    # NumPy's own edges fail on values that are nearly equal, or further apart than a float holds.
    shares = np.linspace(0, 1, _BUCKETS + 1)
    edges = np.maximum.accumulate(low * (1 - shares) + high * shares)
    counts, _ = np.histogram(finite, edges)
    nonfinite = values.size - finite.size
    return {"edges": edges.tolist(), "counts": counts.tolist(), "nonfinite": nonfinite}
