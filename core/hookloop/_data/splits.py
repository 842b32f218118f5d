"""Asks the task for its data, and finds the right kind of source for each split."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sized
from typing import Any

import attrs
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from hookloop._config.problems import ConfigError
from hookloop._config.schema import Config
from hookloop._data import nested
from hookloop._data.by_tokens import ByTokens
from hookloop._data.capped import CappedLoader, capped
from hookloop._data.contents import Contents
from hookloop._data.indexed import Indexed
from hookloop._data.loader import Loader, visits_each_sample
from hookloop._data.ramp import Ramp
from hookloop._data.resizable_stream import ResizableStream
from hookloop._data.rollouts import Rollouts
from hookloop._data.source import Batching, Source
from hookloop._data.stream import Stream
from hookloop._distributed.topology import Topology
from hookloop._plugins.registry import Hooks

logger = logging.getLogger("hookloop")


def build_sources(
    hooks: Hooks,
    config: Config,
    topology: Topology,
    *,
    pin_memory: bool,
    resumable: bool,
    stateful: Collection[object],
    roll_out: Callable[[int], Any] | None,
    datasets: Mapping[str, Any],
    has_sampler: bool,
    ramp: Ramp | None,
) -> dict[str, Source]:
    """`stateful` are the plugins that save their own state, generators included.

    `roll_out` makes the training data, if the task has `build_rollout`.
    """
    train = config.train
    share = math.ceil(train.batch_size / topology.data_size)
    micro_size = None if train.micro_batch_size == "auto" else train.micro_batch_size
    batch_size = min(micro_size or share, share)
    eval_size = config.eval.batch_size or batch_size
    evaluation = Batching(
        split="",
        seed=config.run.seed,
        step_size=eval_size * topology.data_size,
        batch_size=eval_size,
        batch_tokens=None if config.eval.batch_size else train.micro_batch_tokens,
        workers=train.workers,
        may_shrink=train.micro_batch_size == "auto",
        pin_memory=pin_memory,
        rank=topology.data_rank,
        world_size=topology.data_size,
    )
    training = attrs.evolve(
        evaluation,
        step_size=train.batch_size,
        batch_size=batch_size,
        batch_tokens=train.micro_batch_tokens,
        ramp=ramp,
        accumulate=train.accumulate,
        shuffle=train.shuffle,
        drop_last=train.drop_last,
        resumable=resumable,
    )
    caps = {"val": config.eval.max_samples, "test": config.eval.max_test_samples}
    sources: dict[str, Source] = {}
    if roll_out is not None:
        _check_rollouts(config, has_dataset="train" in datasets, has_sampler=has_sampler)
        collate = hooks.build_collate(split="train") or nested.collate
        contents = Contents({"collate": collate}, stateful)
        sources["train"] = Rollouts(
            roll_out, collate, training, contents, topology, micro_batch_size=micro_size
        )
    elif "train" not in datasets:  # The launch does not train.
        sources["train"] = Indexed((), nested.collate, training, Contents({}, ()))
    _require_same("splits", list(datasets), topology)
    validates = any(split.partition("/")[0] in ("val", "predict") for split in datasets)
    if config.eval.every is not None and not validates and topology.rank == 0:
        logger.warning("eval.every is set, but build_dataset returned nothing for 'val'")
    for split, dataset in datasets.items():
        batching = training if split == "train" else evaluation
        batching = attrs.evolve(batching, split=split, max_samples=caps.get(split.split("/")[0]))
        source = _source(hooks, dataset, batching, stateful)
        _require_same(f"'{split}' data", source.shards_itself or source.fixed_facts(), topology)
        is_sampled = has_sampler and split == "train"  # A sampler may repeat samples.
        if not is_sampled and set(topology.gather(_steps_of(source))) == {0}:
            fix = "Lower train.batch_size, or unset train.drop_last."
            fix = fix if batching.drop_last else "Give it samples, or return None for the split."
            raise ConfigError(f"the '{split}' data is too short for a single batch. {fix}")
        sources[split] = source
    return sources


def _steps_of(source: Source) -> int | None:
    """The steps of an epoch that comes after any ramp."""
    if isinstance(source, Indexed):
        return source.batching.steps_for(len(source.data))
    return source.steps_left({})


def _check_rollouts(config: Config, *, has_dataset: bool, has_sampler: bool) -> None:
    if has_sampler:
        raise ConfigError("rollouts have no dataset for build_sampler to order. Remove that hook.")
    if has_dataset:
        raise ConfigError(
            "the task has both build_rollout and 'train' data. Return None for that split. Or, to "
            "have the model complete a dataset's samples, wrap fetch_batch instead."
        )
    if config.train.epochs is not None and config.train.steps is None:
        raise ConfigError("rollouts have no epochs. Set train.steps instead of train.epochs.")
    if config.train.micro_batch_tokens is not None:
        raise _no_lengths("train")
    if config.train.accumulate > 1:
        raise ConfigError("train.accumulate is for a loader. For rollouts, set micro_batch_size.")
    if config.eval.every == "epoch":
        logger.warning("rollouts have no epochs. Set eval.every to a number of steps.")


def _require_same(what: str, facts: object, topology: Topology) -> None:
    found = topology.gather(facts)
    for rank, other in enumerate(found):
        if other != found[0]:
            raise ConfigError(
                f"rank 0 and rank {rank} have different {what}. Every rank must build the "
                "same splits, and the whole of an indexable dataset: core shares it out."
            )


def _source(hooks: Hooks, dataset: Any, batching: Batching, stateful: Collection[object]) -> Source:
    split = batching.split
    loader = hooks.build_loader(split=split, dataset=dataset)
    is_stream = isinstance(dataset, IterableDataset)
    is_indexable = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    lengths_of = (
        None if loader is not None or is_stream else getattr(dataset, "sample_lengths", None)
    )
    if batching.batch_tokens is not None and not (is_indexable and lengths_of):
        raise _no_lengths(split)
    if loader is None and not isinstance(dataset, DataLoader) and (is_stream or is_indexable):
        if batching.accumulate > 1:
            raise ConfigError(
                "train.accumulate is for a loader of your own. For a dataset, set train.batch_size "
                "to the samples of a step and train.micro_batch_size to those of a forward pass."
            )
        collate = hooks.build_collate(split=split) or nested.collate
        contents = Contents({"dataset": dataset, "collate": collate}, stateful)
        dataset = capped(dataset, batching)
        if batching.batch_tokens is not None and lengths_of:
            return ByTokens(dataset, collate, batching, contents, lengths_of)
        if not is_stream:
            return Indexed(dataset, collate, batching, contents)
        if batching.size_at(0) < (ranks := batching.world_size):
            option = "batch_size" if batching.ramp is None else "start_batch_size"
            raise ConfigError(
                f"train.{option} is {batching.size_at(0)}, so some of the {ranks} ranks "
                f"would never read their stream. The nearest size that works is {ranks}."
            )
        if split == "train":
            _say_limits("a stream, so it shuffles and shards itself", dataset)
        return (ResizableStream if batching.may_shrink else Stream)(
            dataset, collate, batching, contents
        )

    loader = dataset if loader is None else loader
    if split == "predict" and visits_each_sample(loader):
        size, parts = loader.batch_size, {"dataset": loader.dataset, "collate": loader.collate_fn}
        batching = attrs.evolve(batching, batch_size=size, step_size=size * batching.world_size)
        batching = attrs.evolve(batching, workers=batching.workers or loader.num_workers)
        return Indexed(loader.dataset, loader.collate_fn, batching, Contents(parts, stateful))
    if not isinstance(loader, Iterable):
        raise ConfigError(
            f"the '{split}' data is a {type(loader).__name__}. A dataset needs __getitem__ and "
            "__len__, a stream is an IterableDataset, and a loader needs __iter__."
        )
    if batching.ramp is not None:
        raise ConfigError(
            "train.start_batch_size cannot resize the batches of a loader of your own. Give "
            "hookloop the dataset, or leave the ramp out."
        )
    if split == "train" and batching.may_shrink:
        raise ConfigError(
            "train.micro_batch_size: 'auto' cannot resize the batches of a loader of your own. "
            "Give hookloop the dataset, or size the loader's batches and set train.accumulate."
        )
    if split == "train":
        batches = f"{batching.accumulate} batch{'es' if batching.accumulate > 1 else ''} a step"
        sizes = f"{batches}, whatever train.batch_size says"
        _say_limits(f"a loader, so it batches, shuffles and shards itself ({sizes})", loader)
    if batching.world_size > 1 and batching.rank == 0:
        _warn_of_sampler(split, loader, batching.world_size)
    kind = Loader if batching.max_samples is None else CappedLoader
    return kind(loader, batching, Contents({"loader": loader}, stateful))


def _no_lengths(split: str) -> ConfigError:
    other = "train.micro_batch_size instead" if split == "train" else "eval.batch_size"
    return ConfigError(
        f"train.micro_batch_tokens needs the lengths of the '{split}' samples. Give hookloop an "
        f"indexable dataset with a method sample_lengths(indices), or set {other}."
    )


def _warn_of_sampler(split: str, loader: Any, ranks: int) -> None:
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    if isinstance(sampler, RandomSampler | SequentialSampler):
        fault = "does not shard, so unless each rank has its own dataset, all read every sample"
    elif isinstance(sampler, DistributedSampler) and len(loader.dataset) % ranks:
        fault = "evens out the ranks by repeating or dropping samples"
    else:
        return
    fix = "Give hookloop the dataset instead, and it counts each sample once."
    logger.warning("the sampler of the '%s' loader %s. %s", split, fault, fix)


def _say_limits(what: str, data: object) -> None:
    how = "its state_dict" if hasattr(data, "state_dict") else "replaying the epoch"
    logger.info(
        "the training data is %s. It resumes by %s, with the same ranks and workers.", what, how
    )
