import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import support
from hookloop import ConfigError
from hookloop_lm._token_files import TokenFiles
from hookloop_lm._windows import TokenRange, TrainingWindows

IDS = np.arange(3000) * 7 % 300


@pytest.mark.parametrize(
    ("tokens", "name", "write"),
    [
        ("uint16", "a.bin", lambda name: IDS.astype("<u2").tofile(name)),
        ("uint32", "a.bin", lambda name: IDS.astype("<u4").tofile(name)),
        ("npy", "a.npy", lambda name: np.save(name, IDS)),
        ("npy", "a.npy", lambda name: np.save(name, IDS.astype(">u2").reshape(30, 100))),
        ("uint16", "a.npy", lambda name: np.save(name, IDS.astype(np.uint64))),
    ],
)
def test_every_format_gives_its_ids(tokens, name, write):
    write(name)
    assert TokenFiles([Path(name)], tokens, 300)[:].tolist() == IDS.tolist()


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.data())
def test_shards_slice_like_one_array(lengths, data):
    whole, paths = np.arange(sum(lengths), dtype="<u2"), []
    for shard in np.split(whole, np.cumsum(lengths)[:-1]):
        paths.append(Path(f"{len(paths)}.bin"))
        shard.tofile(paths[-1])
    start = data.draw(st.integers(0, len(whole) - 1))
    span = slice(start, start + data.draw(st.integers(1, 30)))
    assert TokenFiles(paths, "uint16", 25)[span].tolist() == whole[span].tolist()


def test_many_shards_hold_few_descriptors():
    paths = [Path(f"{n}.bin") for n in range(400)]
    for n, path in enumerate(paths):
        np.array([n], "<u2").tofile(path)
    before = len(os.listdir("/dev/fd"))
    files = TokenFiles(paths, "uint16", 400)
    assert files[:].tolist() == list(range(400))
    assert len(os.listdir("/dev/fd")) - before <= 128


def test_a_corpus_far_larger_than_memory_trains(train_lm):
    IDS.astype("<u2").tofile("train.bin")
    IDS.astype("<u2").tofile("val.bin")
    os.truncate("train.bin", 2**40)  # sparse, so it takes no disk
    run = train_lm(files="train.bin", val_files="val.bin", tokens="uint16", vocab_size=300)
    os.remove("train.bin")
    assert run.counters["tokens"] == 2 * 4 * 8


def test_a_spawned_worker_gets_the_paths_and_not_the_tokens():
    IDS.astype("<u2").tofile("a.bin")
    windows = TrainingWindows(TokenRange(TokenFiles([Path("a.bin")], "uint16", 300), 0, 3000), 8)
    windows.set_epoch(1)
    expected = torch.stack([inputs for inputs, _ in windows])
    assert len(pickle.dumps(windows)) < 1000
    loader = DataLoader(windows, len(windows), num_workers=1, multiprocessing_context="spawn")
    ((inputs, _),) = loader
    assert torch.equal(inputs, expected)


def test_forked_workers_change_nothing(train_lm):
    np.save("a.npy", IDS[:100])
    options = {"files": "a.npy", "tokens": "npy", "vocab_size": 300}
    alone, forked = (train_lm(**options, train={"steps": 5, "workers": n}) for n in (0, 2))
    assert alone.epoch == 1
    assert torch.equal(support.weights(alone), support.weights(forked))


@pytest.mark.parametrize(("place", "workers"), [(5, 0), (2000, 0), (2000, 1)])
@pytest.mark.parametrize("wrong", [300, -100])
def test_a_token_beyond_the_vocabulary_is_named(train_lm, place, workers, wrong):
    np.save("a.npy", np.where(np.arange(3000) == place, wrong, IDS))
    message = f"a.npy: token {place:,} is {wrong}, but task.vocab_size allows 0 to 299"
    with pytest.raises(ConfigError, match=message):
        train_lm(
            files="a.npy",
            tokens="npy",
            vocab_size=300,
            train={"batch_size": 200, "workers": workers},
        )


def cut_short(name):
    np.save(name, IDS)
    os.truncate(name, 1000)


@pytest.mark.parametrize(
    ("tokens", "write", "message"),
    [
        ("uint32", lambda name: Path(name).write_bytes(b"123456"), "no multiple of 4 bytes"),
        ("uint16", lambda name: IDS.astype("<u4").tofile(name), "looks like uint32"),
        ("uint32", lambda name: IDS.astype("<u2").tofile(name), "check that the file is of uint32"),
        ("npy", lambda name: IDS.tofile(name), "is not a whole .npy file"),
        ("npy", cut_short, "is not a whole .npy file"),
        ("npy", lambda name: np.save(name, np.array([[1], None], object)), "not a whole .npy"),
        ("npy", lambda name: np.save(name, IDS / 2), "holds float64"),
        ("npy", lambda name: np.save(name, IDS[:0]), "of shape (0,)"),
        ("npy", lambda name: np.save(name, IDS.reshape(30, 100).T), "Save a flat array"),
    ],
)
def test_a_bad_token_file_is_refused(tokens, write, message):
    write("a.npy")
    with pytest.raises(ConfigError, match=re.escape(message)):
        TokenFiles([Path("a.npy")], tokens, 300)


@pytest.mark.parametrize(("prompt", "start"), [("7 299", [7, 299]), ("", IDS[2700:2716].tolist())])
def test_the_sample_is_ids(train_lm, prompt, start):
    np.save("a.npy", IDS)
    texts = []
    listener = support.plugin(on_media=lambda value: texts.append(value))
    train_lm(listener, files="a.npy", tokens="npy", vocab_size=300, prompt=prompt, sample_tokens=5)
    assert [int(word) for word in texts[0].split()][:-5] == start
