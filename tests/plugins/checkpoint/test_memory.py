"""A resume needs no more memory than the training that saved it."""

import ctypes
import gc
import platform
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from augmenting import pause_after
from hookloop import Task
from hookloop.kit import leaves
from processes import in_a_process
from support import plugin, train

MB = 1 << 10  # in the unit of /proc


def status():
    lines = [line.split() for line in Path("/proc/self/status").read_text().splitlines()]
    return {line[0][:-1]: int(line[1]) for line in lines if line[0].startswith("Vm")}


def fill_the_heap():
    """Memory that earlier tests have freed would take in a table and hide it from the peaks."""
    blocks, size = [], status()["VmSize"]
    while status()["VmSize"] < size + 64 * MB:
        blocks.append(torch.empty(1 << 22, dtype=torch.uint8))
    return blocks


def give_large_blocks_their_own_pages():
    """Otherwise malloc cuts them from its heap, whose gaps add up to 24 MB to a peak."""
    m_mmap_threshold = -3
    assert ctypes.CDLL(None).mallopt(m_mmap_threshold, 1 << 17) == 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads /proc and tunes malloc")
@pytest.mark.parametrize("frozen", [False, True])
def test_the_peaks_are_those_of_training(frozen):
    def build():
        table = nn.Embedding(20_000 if frozen else 9_000, 1024).requires_grad_(not frozen)
        return nn.Sequential(table, nn.Linear(1024, 1))

    def peaks(steps):
        give_large_blocks_their_own_pages()
        _filling = fill_the_heap()
        start, sections = status(), {"plugins": {"checkpoint": {"background": False}, "ema": {}}}
        Path("/proc/self/clear_refs").write_text("5")
        task = Task(model=build, train=torch.arange(8), loss=lambda model, ids: model(ids).mean())
        assert train(task, sections=sections, steps=steps).step == steps
        end = status()
        return end["VmPeak"] - start["VmSize"], end["VmHWM"] - start["VmRSS"]

    trained, resumed = (in_a_process(lambda n=steps: peaks(n)).value for steps in (2, 3))
    # The loop reads 4 MB at a time. A second copy of the table would be 36 MB, or 80 if frozen.
    assert resumed[0] < trained[0] + 16 * MB
    assert resumed[1] < trained[1] + 16 * MB


def test_a_wrapper_gets_real_tensors_and_the_weights_are_freed_before_training():
    loaded, alive = [], []

    def load_checkpoint():
        state = yield
        loaded.extend(weakref.ref(tensor.mul_(1)) for _, tensor in leaves(state["model"]))
        return state

    def on_train_start():
        alive.extend(reference for reference in loaded if reference() is not None)

    options = {"sections": {"plugins": {"checkpoint": {}}}, "steps": 2}
    train(None, pause_after(1), **options)
    gc.disable()
    try:
        train(
            None, plugin(load_checkpoint=load_checkpoint, on_train_start=on_train_start), **options
        )
    finally:
        gc.enable()
    assert (bool(loaded), alive) == (True, [])
