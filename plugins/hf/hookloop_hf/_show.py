"""`hookloop show-hf`."""

import argparse
import itertools
import os
import random
import sys
from collections.abc import Iterator, Sequence
from importlib.metadata import entry_points
from typing import Any

import attrs
import numpy as np

from hookloop import ConfigError, ConfigTemplate, Constructor
from hookloop.kit import printable
from hookloop_hf._data.corpus import Corpus, spread
from hookloop_hf._data.packing import PackedText
from hookloop_hf._data.sources import Samples
from hookloop_hf._model.loading import load_config, load_tokenizer
from hookloop_hf._notices import Notices
from hookloop_hf._task import CausalLM
from hookloop_hf._tokens.encoder import NO_LABEL, SampleEncoder, TokenizedSample, build_encoder
from hookloop_hf._tokens.turns import common_prefix_length

_SPLITS = ("train", "val", "test")
_PERCENTILES = {"min": 0, "median": 50, "90%": 90, "99%": 99, "max": 100}
_BAR_WIDTH = 40
_COLOURS = {"target": "\x1b[32m", "cut": "\x1b[2m"}


def show_hf(argv: list[str]) -> None:
    """Print samples of an hf-causal-lm config as the model gets them, and their lengths."""
    parser = argparse.ArgumentParser("hookloop show-hf", description=show_hf.__doc__)
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or a run folder")
    parser.add_argument(
        "overrides", metavar="KEY=VALUE", nargs="*", default=[], help="as in task.max_length=512"
    )
    parser.add_argument(
        "--samples", type=int, default=3, metavar="N", help="print N of each source. Default: 3"
    )
    parser.add_argument(
        "--measure", type=int, default=2000, metavar="N",
        help="take the lengths from N of each source, chosen at random. Default: 2000",
    )  # fmt: skip
    parser.add_argument("--split", choices=_SPLITS, help="show this split alone")
    args = parser.parse_intermixed_args(argv)
    if args.samples < 0 or args.measure < 1:
        parser.error("--samples takes 0 or more, and --measure 1 or more.")

    task, seed = _read(args.config, args.overrides)
    encoder = build_encoder(task, load_config(task), load_tokenizer(task), task.max_length)
    corpus = Corpus(task.sources, encoder, seed, Notices())
    if args.split and not any(source.has(args.split) for source in task.sources.values()):
        raise ConfigError(f"no source has a {args.split} split. Leave out --split.")
    shown = set()
    for split in [args.split] if args.split else _SPLITS:
        for name, samples in corpus.samples(split).items():
            count = 0 if name in shown else args.samples
            shown.add(name)
            _print_source(f"{name} ({split})", samples, encoder, count, args.measure)


def _read(config: str, overrides: Sequence[str]) -> tuple[CausalLM, int]:
    """The task and the seed. No hook is called, so no plugin starts and no folder is made."""
    template = ConfigTemplate(config, sections=["sweep"])
    resolved, _ = template.resolve(overrides)
    use = resolved["task"]["use"]
    own = [each for each in overrides if each.startswith(("task.", "task="))]
    task = _build_task(template, use, own)
    if not isinstance(task, CausalLM):
        raise ConfigError(f"task.use: show-hf is for hf-causal-lm and its subclasses, not {use}.")
    for hook in ("build_dataset", "build_collate"):
        if getattr(type(task), hook) is not getattr(CausalLM, hook):
            Notices().warn(
                f"{type(task).__name__} has its own {hook}, which show-hf does not call. These are "
                "the samples before any change that it makes."
            )
    return task, resolved["run"]["seed"]


def _build_task(template: ConfigTemplate, use: str, overrides: Sequence[str]) -> object:
    if ":" in use:
        return template.section("task", Constructor, overrides).build()
    [installed] = entry_points(group="hookloop", name=use)
    fields = {"use": attrs.field(type=str, kw_only=True)}
    section: Any = attrs.make_class(installed.attr, fields, bases=(installed.load(),), eq=False)
    return template.section("task", section, overrides)


def _print_source(
    title: str, samples: Samples, encoder: SampleEncoder, count: int, measured: int
) -> None:
    size, limit = len(samples), encoder.max_length
    is_packed = isinstance(samples, PackedText)
    whole = samples.__getitem__ if isinstance(samples, PackedText) else samples.uncut
    noun = "packed row" if is_packed else "sample"
    for index in spread(count, size):
        sample = whole(index)
        print(f"{title}, {noun} {index + 1:,}: {_summary(sample, limit)}")
        _print_sample(sample, limit, encoder.tokenizer)
    chosen = sorted(random.Random(0).sample(range(size), min(size, measured)))
    some = f"{len(chosen):,} of " if len(chosen) < size else ""
    print(f"{title}: the lengths of {some}{size:,} {noun}{'s' * (size > 1)}")
    print(*_lengths(map(whole, chosen), limit), "", sep="\n")


def _targets_within(sample: TokenizedSample, limit: int) -> int:
    return sum(label != NO_LABEL for label in sample.labels[:limit])


def _summary(sample: TokenizedSample, limit: int) -> str:
    cut = f", cut to {limit:,}" if len(sample.ids) > limit else ""
    return f"{len(sample.ids):,} tokens{cut}, of which {_targets_within(sample, limit):,} targets"


def _print_sample(sample: TokenizedSample, limit: int, tokenizer: Any) -> None:
    """The marks are in a margin, where nothing that a sample says can pass for one."""
    is_coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for kind, text in _stretches(sample, limit, tokenizer):
        colour = _COLOURS.get(kind, "") if is_coloured else ""
        *ended, last = text.split("\n")
        for line in [f"{line}\n" for line in ended] + [last] * bool(last):
            print(f"{colour}  {kind:<6} | {printable(line)}" + "\x1b[0m" * bool(colour))
    print()


def _stretches(sample: TokenizedSample, limit: int, tokenizer: Any) -> Iterator[tuple[str, str]]:
    """The sample's text, in stretches that are "input", "target" or "cut"."""

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def kind_at(place: int) -> str:
        is_target = sample.labels[place] == sample.ids[place]
        return "cut" if place >= limit else "target" if is_target else "input"

    written = ""
    for kind, group in itertools.groupby(range(len(sample.ids)), kind_at):
        places = list(group)
        if kind == "input" and (label := sample.labels[places[0]]) != NO_LABEL:
            yield "target", decode([label])  # It is to stop here, though the conversation goes on.
        # Decoding a stretch alone would lose the space that it starts with.
        text = decode(sample.ids[: places[-1] + 1])
        yield kind, text[common_prefix_length(written, text) :]
        written = text


def _lengths(samples: Iterator[TokenizedSample], limit: int) -> Iterator[str]:
    lengths, targets = np.array([(len(s.ids), _targets_within(s, limit)) for s in samples]).T
    for name, counts in ("tokens", lengths), ("targets", targets):
        values = np.percentile(counts, list(_PERCENTILES.values()), method="inverted_cdf")
        pairs = zip(_PERCENTILES, values, strict=True)
        yield f"  {name:<8}" + ", ".join(f"{label} {int(value):,}" for label, value in pairs)

    powers = np.ceil(np.log2(lengths)).astype(int)
    bins = np.bincount(powers)
    for power in range(powers.min(), len(bins)):
        bar = "#" * int(np.ceil(_BAR_WIDTH * bins[power] / bins.max()))
        yield f"  {f'up to {2**power:,}':>14} {bins[power]:>7,} {bar}".rstrip()

    cut, empty = int((lengths > limit).sum()), int((targets == 0).sum())
    left = f", and {empty:,} with no target left" if empty else ""
    share = cut / len(lengths)
    yield f"  {cut:,} ({share:.1%}) are cut at {limit:,} tokens (task.max_length){left}"
