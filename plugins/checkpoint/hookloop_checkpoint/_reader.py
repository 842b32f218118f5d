"""Chooses a checkpoint, verifies it, and puts its state together again."""

import json
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
import torch
from safetensors import SafetensorError

from hookloop import ConfigError, Run
from hookloop.kit import children, is_sharded, map_leaves
from hookloop_checkpoint._finite import broken_stored_weights
from hookloop_checkpoint._format import (
    FINAL,
    MANIFEST,
    SHARED,
    SUMS,
    TENSOR_TAG,
    CheckpointError,
    rank_part,
    read_manifest,
    verify,
)
from hookloop_checkpoint._ranks import gather_results
from hookloop_checkpoint._remote.reading import local_copy
from hookloop_checkpoint._store import CheckpointStore, first_intact
from hookloop_checkpoint._tensors import Opener, StoredTensor, TensorFile, open_on_disk, read_file

logger = logging.getLogger("hookloop.checkpoint")

LEFT_OUT = "hookloop:left_out"
"""Core's entry among the weights, which docs/checkpoint-format.md describes."""


def load(
    path: str | os.PathLike[str], checkpoint: int | Literal["last", "best"] = "last"
) -> dict[str, Any]:
    """Returns a verified state for `hookloop.evaluate`, with whole tensors on the CPU.

    `path` is a run folder, of which `checkpoint` chooses one, a checkpoint folder, or an exported
    file. It may also be the URL of a run's `remote`. The weights are under "model". Nothing there
    changes, so the run may still be going.

    Where `on_train_end` changed the weights, the state has those, except with "best", whose score
    belongs to the trained ones.
    """
    with local_copy(path, checkpoint) as (folder, which):
        return read_chosen(folder, which)


def read_chosen(path: Path, which: int | str) -> dict[str, Any]:
    state: dict[str, Any] = _map_stored(open_chosen(path, which), StoredTensor.read)
    return state


def open_chosen(path: Path, which: int | str) -> dict[str, Any]:
    """The state that `load` gives. Its tensors are not read yet."""
    chosen, _ = first_intact(_candidates(path, which), lambda each: each.is_file() or verify(each))
    state = open_state(chosen)
    if which != "best" and (chosen / FINAL).exists():
        verify(chosen / FINAL)
        state["model"] = open_state(chosen / FINAL)["model"]
    return state


def _candidates(path: Path, which: int | str) -> list[Path]:
    if not path.exists():
        raise ConfigError(f"{path} does not exist. Name a run, a checkpoint or an exported file.")
    if not (path.is_file() or (path / MANIFEST).exists() or (path / SUMS).exists()):
        return CheckpointStore(path).candidates(which)
    if which != "last":
        raise ConfigError(f"{path} is one checkpoint. To choose {which!r}, name its run's folder.")
    return [path]


def open_state(
    path: Path, rank: int = 0, world_size: int = 1, opener: Opener = open_on_disk
) -> dict[str, Any]:
    """The state in a verified folder or an exported file. Its tensors are not read yet."""
    if path.is_file():
        try:
            return {"model": read_file(path)}
        except SafetensorError as error:
            raise ConfigError(f"{path} is no whole safetensors file ({error}).") from None
    saved_by = read_manifest(path).world_size
    shards = [TensorFile(path / f"{rank_part(r)}.safetensors", opener) for r in range(saved_by)]

    def read_part(stem: str) -> Any:
        whole = [TensorFile(path / f"{stem}.safetensors", opener)]

        def resolve(entries: dict[str, Any]) -> Any:
            if (tensor := entries.get(TENSOR_TAG)) is None:
                return entries
            dtype, shape = getattr(torch, tensor["dtype"]), torch.Size(tensor["shape"])
            files = shards[: tensor.get("shards")] if tensor["sharded"] else whole
            return StoredTensor(tensor["name"], dtype, shape, files, lazy=tensor["sharded"])

        with opener(path / f"{stem}.json") as file:
            return json.load(file, object_hook=resolve)

    own = rank_part(rank if saved_by == world_size else 0)
    return {**read_part(SHARED), "rank": read_part(own)}


def _map_stored(value: Any, change: Callable[[StoredTensor], object]) -> Any:
    """A copy of the state `value`, with `change` applied to each tensor that is still on disk."""
    return map_leaves(
        lambda leaf: change(leaf) if isinstance(leaf, StoredTensor) else leaf,
        value,
        split=lambda each: children(each) if isinstance(each, dict | list) else None,
    )


def resume(run: Run) -> dict[str, Any] | None:
    """The state of the run's newest sound checkpoint. Every rank calls it, and all choose alike."""
    store = CheckpointStore(run.dir, run.holds_dir)

    def recover_and_list() -> list[Path]:
        store.recover()
        return list(store.folders().values())

    folders = _from_rank_0(run, recover_and_list)
    while folders:
        chosen = _skip_damaged(run, store, folders)
        state, nonfinite = (
            open_state(chosen, run.rank, run.world_size),
            read_manifest(chosen).nonfinite,
        )
        if nonfinite is None:
            nonfinite = broken_stored_weights(run, state["model"])
        if not nonfinite:
            return read_for_loop(run, state) | _final_model(run, chosen)
        run.all_gather(None)  # Every rank has finished reading the folder that is about to move.
        if run.rank == 0:
            message = "%s has moved to %s, because %s is not finite"
            logger.warning(message, chosen.name, store.set_aside(chosen, "nonfinite"), nonfinite[0])
        folders = folders[folders.index(chosen) + 1 :]
    return None


def _skip_damaged(run: Run, store: CheckpointStore, folders: list[Path]) -> Path:
    """Returns the first whole checkpoint, and sets aside those before it."""
    try:
        chosen = _first_intact_on_all_ranks(run, folders)
    except CheckpointError as error:
        # The damaged checkpoints are not set aside, or the next launch would find none and start
        # over.
        fix = f"Put back a good copy, or move {store.path} away to start again at step 0."
        raise CheckpointError(f"{error}\n{fix}") from None
    if run.rank == 0:
        for folder in folders[: folders.index(chosen)]:
            logger.warning("%s has moved to %s", folder.name, store.set_aside(folder, "damaged"))
    return chosen


def _final_model(run: Run, checkpoint: Path) -> dict[str, Any]:
    """Core reads these weights only if the run is finished, so their damage stops no resume."""
    try:
        final = _final_folder(run, checkpoint)
    except CheckpointError as error:
        if run.rank == 0:
            logger.warning("passing over damaged final weights, for the trained ones: %s", error)
        return {}
    return {} if final is None else as_final_model(open_state(final)["model"])


def as_final_model(weights: dict[str, Any]) -> dict[str, Any]:
    unread = _map_stored(weights, lambda s: attrs.evolve(s, lazy=True) if s.shape else s.read())
    return {"final_model": unread}


def _final_folder(run: Run, checkpoint: Path) -> Path | None:
    if not run.broadcast((checkpoint / FINAL).exists()):
        return None
    gather_results(run, lambda: verify(checkpoint / FINAL, slice(run.rank, None, run.world_size)))
    return checkpoint / FINAL


def initial_weights(run: Run, source: Path) -> dict[str, Any]:
    try:
        chosen = _first_intact_on_all_ranks(
            run, _from_rank_0(run, lambda: _candidates(source, "last"))
        )
        chosen = _final_folder(run, chosen) or chosen
        weights = open_state(chosen)["model"]
    except ConfigError as error:
        raise ConfigError(f"init_from: {error}") from None
    if run.rank == 0:
        logger.info("starting from the weights of %s", chosen)
    return as_initial_state(run, weights)


def as_initial_state(run: Run, weights: Mapping[str, Any]) -> dict[str, Any]:
    weights = without_compile_prefixes(weights)
    here = without_compile_prefixes({name: name for name in run.model.state_dict()})
    return read_for_loop(run, {"model": {here.get(name, name): w for name, w in weights.items()}})


def left_out(state: Mapping[str, Any]) -> set[str]:
    """The names of the frozen weights for which an unread state has only checksums."""
    checksums = state["model"].get(LEFT_OUT)
    return set() if checksums is None else set(json.loads(checksums.read().numpy().tobytes()))


def kept_weights(state: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By plugin: the "weights" in its state, if those are entries of the model's state_dict."""
    plugins = state["rank"].get("plugins", {}).items()
    found = {name: own.get("weights") for name, own in plugins if isinstance(own, dict)}
    known = state["model"].keys() | left_out(state)
    return {
        name: weights
        for name, weights in found.items()
        if isinstance(weights, dict) and weights and weights.keys() <= known
    }


def open_best(run: Run) -> dict[str, Any] | None:
    """The unread state of the run's best checkpoint, if one has a score. Every rank calls it."""
    store = CheckpointStore(run.dir)
    folders = _from_rank_0(run, lambda: store.candidates("best") if store.by_score() else [])
    return open_state(_first_intact_on_all_ranks(run, folders)) if folders else None


def without_compile_prefixes(weights: Mapping[str, Any]) -> dict[str, Any]:
    """A module that its task passed through `torch.compile` has `_orig_mod.` in its keys."""
    return {name.replace("_orig_mod.", ""): value for name, value in weights.items()}


def _from_rank_0(run: Run, find: Callable[[], list[Path]]) -> list[Path]:
    return gather_results(run, find if run.rank == 0 else list)[0]


def _first_intact_on_all_ranks(run: Run, candidates: list[Path]) -> Path:
    share = slice(run.rank, None, run.world_size)
    return first_intact(
        candidates,
        lambda found: gather_results(run, lambda: found.is_file() or verify(found, share)),
        quiet=run.rank > 0,
    )[0]


def read_for_loop(run: Run, state: dict[str, Any]) -> dict[str, Any]:
    """Leaves the large parts unread, so that a resume never holds a second copy of them."""
    is_fsdp = run.world_size > 1 and run.config.train.strategy == "fsdp"
    # A plugin that wraps `load_checkpoint` to change the state needs real tensors.
    steering = [plugin for plugin in run.plugins.values() if not getattr(plugin, "observer", False)]
    goes_to_core = not any(hasattr(plugin, "load_checkpoint") for plugin in steering)
    unread = []
    if is_fsdp or goes_to_core:
        unread += [(state, "model"), *((each, "state") for each in state.get("optimizers", ()))]
        unread += [(state, "training_weights")] * ("training_weights" in state)
    # Beside a sharded model, core takes a plugin's unread tensor for one that was sharded.
    if goes_to_core and "rank" in state and not any(map(is_sharded, run.model.parameters())):
        unread.append((state["rank"], "plugins"))
    for owner, key in unread:
        owner[key] = _map_stored(owner[key], lambda s: attrs.evolve(s, lazy=bool(s.shape)))
    read: dict[str, Any] = _map_stored(
        state, lambda stored: stored if stored.lazy else stored.read()
    )
    return read
