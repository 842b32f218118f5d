"""Logs on a full disk. RLIMIT_FSIZE cuts a write short and fails the next, as a full disk does."""

import io
import resource
import tracemalloc
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hookloop.kit import LogFile, LogStream


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@given(st.lists(st.tuples(st.integers(1, 30), st.booleans(), st.integers(0, 200)), max_size=12))
def test_a_file_only_ever_holds_whole_records_and_in_the_end_all(writes):
    path, failures, whole = Path("log"), [], [b""]
    path.write_bytes(b"")
    with closing(LogFile(path, lambda: True, on_failure=failures.append)) as log:
        for size, joins, room in writes:
            overwrite = joins and len(whole) > 1
            record = b"x" * size + b"\n"
            whole.append((whole[-1][:-1] if overwrite else whole[-1]) + record)
            with room_for(room):
                log.append(record, overwrite=int(overwrite))
            assert path.read_bytes() in whole
    assert path.read_bytes() == whole[-1]
    assert len(failures) <= 1


def test_what_waits_is_bounded_and_the_loss_is_counted(caplog):
    caplog.set_level("INFO", "hookloop")
    path, line = Path("log"), b"x" * ((1 << 20) - 1) + b"\n"
    with closing(LogFile(path, lambda: True, on_failure=lambda _: None)) as log:
        tracemalloc.start()
        with room_for(0):
            for _ in range(40):
                log.append(b"y" + line[1:])
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        log.append(b"the rest of a dropped record\n", overwrite=1)
        log.append(b"last\n")
    assert held < 18 << 20
    assert path.read_bytes() == (b"y" + line[1:]) * 16 + b"last\n"
    assert "25 records are missing" in caplog.text


def test_a_line_that_a_kill_left_unfinished_is_removed():
    Path("log").write_bytes(b"whole\n" + b"torn" * 9000)
    with closing(LogFile(Path("log"), lambda: True)) as log:
        log.append(b"next\n")
    assert Path("log").read_bytes() == b"whole\nnext\n"


def test_a_file_that_was_replaced_by_its_copy_is_followed():
    with closing(LogFile(Path("log"), lambda: True)) as log:
        log.append(b"1\n")
        Path("copy").write_bytes(b"1\n")
        Path("copy").replace("log")
        log.append(b"2\n")
    assert Path("log").read_bytes() == b"1\n2\n"


@pytest.mark.parametrize("buffering", [-1, 0])
def test_a_stream_gets_every_line_once_there_is_room(buffering, caplog):
    lines = [f"line {number} {'x' * 50}\n" for number in range(500)]
    with io.TextIOWrapper(open("out", "wb", buffering), write_through=not buffering) as stream:
        log = LogStream(stream)
        with room_for(1000):
            for line in lines[:-1]:
                log.write(line)
        log.write(lines[-1])
    assert Path("out").read_text() == "".join(lines)
    assert caplog.text.count("cannot write to out") == 1
