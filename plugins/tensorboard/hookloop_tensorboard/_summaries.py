"""Numbers, text, histograms and hyperparameters in the form that TensorBoard reads."""

import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from hookloop.kit import leaves
from hookloop_tensorboard._measures import Histogram
from hookloop_tensorboard._protos import DT_STRING, HParamsPluginData, Summary


def scalar(tag: str, number: float) -> Summary.Value:
    return Summary.Value(tag=tag, simple_value=number)


def text(tag: str, content: str) -> Summary.Value:
    """The page renders Markdown, so the text goes in a fence that nothing in it can close."""
    fence = "`" * (1 + max(map(len, re.findall("``+", content)), default=2))
    value = Summary.Value(tag=tag)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.append(_utf8(f"{fence}\n{content}\n{fence}"))
    return value


def histogram(tag: str, found: Histogram) -> Iterator[Summary.Value]:
    if found.nonfinite:
        yield scalar(f"{tag}/nonfinite", found.nonfinite)
    if any(found.counts):
        counts = found.counts if found.low < found.high else found.counts[:1]
        width = (found.high - found.low) / len(counts)
        fields = {
            "min": found.low,
            "max": found.high,
            "num": sum(counts),
            "sum": found.total,
            "sum_squares": found.squares,
            "bucket": counts,
            "bucket_limit": [found.low + width * i for i in range(1, len(counts))] + [found.high],
        }
        yield Summary.Value(tag=tag, histo=fields)


def hyperparameters(config: Mapping[str, Any]) -> Summary.Value:
    """The page finds the metrics by itself: the latest value of each scalar in the same run."""
    data = HParamsPluginData()
    data.session_start_info.start_time_secs = time.time()
    for keys, setting in leaves(config, split=_split_section):
        entry = data.session_start_info.hparams[".".join(keys)]
        if isinstance(setting, bool):
            entry.bool_value = setting
        elif isinstance(setting, int | float) and math.isfinite(setting):
            entry.number_value = setting
        else:
            entry.string_value = _utf8(setting if isinstance(setting, str) else json.dumps(setting))
    value = Summary.Value(tag="_hparams_/session_start_info")
    value.metadata.plugin_data.plugin_name = "hparams"
    value.metadata.plugin_data.content = data.SerializeToString()
    return value


def _split_section(value: object) -> dict[str, Any] | None:
    """A list, or a section with nothing in it, is one hyperparameter."""
    return dict(value) if isinstance(value, Mapping) and value else None


def _utf8(content: str) -> bytes:
    return content.encode(errors="backslashreplace")  # a decoded sample may have lone surrogates
