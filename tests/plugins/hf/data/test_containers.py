"""Every container gives the tokens that the same samples give as JSON Lines."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import os
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import datasets
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

from hookloop import ConfigError
from hookloop_hf._data import json_array
from hookloop_hf._data.cache import copy_of
from hookloop_hf._data.containers import open_rows

ANSWERS = ["NA", "null", "", "007", "1e3", "2024-01-02", "True", ' "a", b;\tc\r\nd ', "é\u2028🦊"]
PAIRS = [{"prompt": f"{n:02}:", "completion": answer} for n, answer in enumerate(ANSWERS)]


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    turns = [{"role": "user", "content": "go"}, {"role": "assistant", "tool_calls": [call]}]
    schema = {"name": name, "parameters": {key: {"type": "any"} for key in arguments}}
    return {"messages": turns, "tools": [{"type": "function", "function": schema}]}


CHATS = [calling("walk", far=3, pace=0.5), calling("rest", until="2024-01-02"), calling("wait")]


def as_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def as_csv(rows, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **options)
    writer.writeheader()
    for row in rows:
        writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    return text.getvalue().encode()


def as_zip(rows):
    with zipfile.ZipFile("data", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.json", json.dumps(rows))


def as_stream(rows):
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream("data", table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def as_saved(rows, **options):
    datasets.Dataset.from_list(rows, **options).save_to_disk("data", num_shards=2)


def as_saved_dict(rows):
    splits = {"test": rows[:1], "train": rows}
    splits = {name: datasets.Dataset.from_list(part) for name, part in splits.items()}
    datasets.DatasetDict(splits).save_to_disk("data")


def as_parquet_with_json(rows):
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet("data")


WRITERS = {
    "gzip": lambda rows: gzip.compress(as_lines(rows)),
    "bzip2": lambda rows: bz2.compress(as_lines(rows)),
    "xz": lambda rows: lzma.compress(as_lines(rows)),
    "zstd": lambda rows: b"".join(pa.compress(as_lines([r]), "zstd", True) for r in rows),
    "lz4": lambda rows: pa.compress(as_lines(rows), "lz4", asbytes=True),
    "zip": as_zip,
    "array": lambda rows: json.dumps(rows).encode(),
    "indented": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "csv": as_csv,
    "tsv": lambda rows: as_csv(rows, delimiter="\t", lineterminator="\n"),
    "excel": lambda rows: b"\xef\xbb\xbf" + as_csv(rows, delimiter=";") + b";\r\n",
    "csv.gz": lambda rows: gzip.compress(as_csv(rows, quoting=csv.QUOTE_ALL)),
    "parquet": lambda rows: parquet.write_table(pa.Table.from_pylist(rows), "data", 2),
    "feather": lambda rows: feather.write_feather(pa.Table.from_pylist(rows), "data"),
    "arrow": as_stream,
    "saved": as_saved,
    "saved-json": lambda rows: as_saved(rows, on_mixed_types="use_json"),
    "saved-dict": as_saved_dict,
    "parquet-json": as_parquet_with_json,
}


def store(kind, rows):
    """The file has no extension, so only its content can tell what it is."""
    if (content := WRITERS[kind](rows)) is not None:
        Path("data").write_bytes(content)
    return "data"


@pytest.mark.parametrize("kind", WRITERS)
def test_text_stays_as_it_is(read, warned, kind):
    expected = [f"<s>{pair['prompt']}«{pair['completion']}</s>»" for pair in PAIRS]
    assert read(store(kind, PAIRS)) == expected
    assert warned() == []


@pytest.mark.parametrize("kind", ["array", "csv", "parquet", "saved", "saved-json", "parquet-json"])
def test_a_tool_gets_none_of_the_others_arguments(read, write, warned, kind):
    found = read(store(kind, CHATS))
    assert found == read(write("plain", *CHATS))
    assert found[0].endswith('«walk{"far": 3, "pace": 0.5}</s>»')
    assert warned() == []


@pytest.mark.parametrize("values", [(1, 2.5), (datetime.datetime(2024, 1, 2), None)])
def test_arguments_that_a_table_may_have_changed_are_spoken_of(read, warned, values):
    read(store("parquet", [calling("f", x=value) for value in values]))
    [warning] = warned()
    assert "in 1 of 2 samples, first at data, row 1: a tool's arguments are stored in" in warning


def test_types_that_json_lacks(read):
    row = {"day": datetime.date(2024, 1, 2), "body": "é".encode(), "image": b"\xff", "gap": None}
    table = pa.Table.from_pylist([row]).append_column(
        "map", pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))
    )
    parquet.write_table(table, "data")
    seen = []
    read("data", convert=lambda row: seen.append(row) or {"text": "a"})
    plain = {"day": "2024-01-02", "body": "é", "image": {"bytes": 1}, "gap": None, "map": {"k": 1}}
    assert seen[0] == plain


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        ("gzip", "data:3"),
        ("indented", "data, row 3"),
        ("parquet", "data, row 3"),
        ("saved", r"data/data-00001-of-00002\.arrow, row 1"),
    ],
)
def test_a_bad_row_is_named(read, kind, place):
    rows = [{"text": "a\nb"}, {"text": "c"}, {"text": None}]
    with pytest.raises(ConfigError, match=f"{place}: a sample needs"):
        read(store(kind, rows))


@pytest.mark.parametrize(
    "content",
    [
        b'prompt,completion\r"a,",b\r',
        b"\nsep=;\nprompt;completion\n\na,;b\n;\n",
        b'Prompt, Completion\n"a,", "b"\n',
        b',prompt,completion,\n0,"a,",b,\n',
        b'text,prompt,completion,messages\n,"a,",b,\n',
        b"prompt|completion\na,|b",
    ],
)
def test_csv_as_people_save_it(read, warned, content):
    Path("a.csv").write_bytes(content)
    assert (read("a.csv"), warned()) == (["<s>a,«b</s>»"], [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'text,id\n"a\nb",1\nc,d,2\n', ":4: the row has 3 cells"),
        (b"text,id\na\n", ":2: the row has 1 cells"),
        (b'text,id\n"a" b,1\n', ":2: this is no CSV"),
        (b'text,id\na,1\n"b,2\nc,3\n', ":3: this is no CSV"),
        (b"text,id\ncaf\xe9,1\n", ":2: this is not UTF-8"),
        (b"text,text\na,b\n", ':1: two columns are named "text"'),
        (b"messages,id\n\n\"[{'role': 1}]\",1\n", ':3: "messages" is text, but no JSON'),
        (b"text,id\n", " has no samples"),
        (b'[\n{"text": "a"}\n{"text": "b"}]', ":3: this is no JSON array"),
        (b'[\n{"text": "a"},\n{"text": "b', ":3: this is no JSON array"),
        (b'[{"text": "a"}', ":1: this is no JSON array"),
        (b'[{"text": "a"}]\n[{"text": "b"}]', ":2: .*More follows"),
        (b'["a"]', ", row 1: expected an object"),
        (b'[{"text": "a", "text": "b"}]', ', row 1: "text" is given twice'),
        (b'[{"text": "caf\xe9"}]', ", row 1: .*not UTF-8"),
        (b"[]", " has no samples"),
        (gzip.compress(as_lines(PAIRS), mtime=0)[:-9], " cannot be read"),
        (pa.compress(as_lines(PAIRS), "zstd", asbytes=True)[:-9], " cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_each_time(read, content, message):
    Path("data").write_bytes(content)
    for _ in range(2):
        with pytest.raises(ConfigError, match=f"^data{message}"):
            read("data")


VALUES = st.recursive(
    st.none() | st.integers() | st.text('[]{},"\\\n é'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("a]"), inner),
    max_leaves=5,
)


@given(
    st.lists(st.dictionaries(st.text("ab"), VALUES, max_size=2), max_size=4),
    st.integers(1, 9),
    st.sampled_from([None, 0, 3]),
)
def test_an_array_is_cut_rightly_wherever_the_window_ends(rows, chunk, indent):
    stream = io.BytesIO(json.dumps(rows, indent=indent, ensure_ascii=False).encode())
    with mock.patch.object(json_array, "_CHUNK", chunk):
        lines = b"".join(json_array.lines(stream, Path())).splitlines()
    assert [json.loads(line) for line in lines] == rows


@pytest.mark.parametrize("kind", ["plain", "gzip", "array", "csv", "parquet"])
def test_a_file_is_never_in_memory_whole(write, kind):
    rows = [{"text": "x" * 2000, "id": n} for n in range(4000)]
    path = Path(write("data", *rows) if kind == "plain" else store(kind, rows))
    tracemalloc.start()
    try:
        assert len(open_rows(path)) == 4000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8e6 / 5


def test_a_copy_is_made_once_and_is_never_stale(read, cache):
    assert read(store("csv", [{"text": "a", "id": 1}])) == ["<s>«a</s>»"]
    [copy], before = cache.glob("*.jsonl"), os.stat("data")
    inode = copy.stat().st_ino
    read("data")
    assert copy.stat().st_ino == inode

    store("csv", [{"text": "b", "id": 1}])
    os.utime("data", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read("data") == ["<s>«b</s>»"]


def test_of_several_at_once_one_writes_the_copy():
    writers = []

    def content():
        writers.append(1)
        yield from [b"line\n"] * 100_000

    path = Path(store("csv", PAIRS))
    with ThreadPoolExecutor(4) as pool:
        sizes = list(pool.map(lambda _: copy_of(path, content()).stat().st_size, range(4)))
    assert (sizes, writers) == ([500_000] * 4, [1])


def test_a_file_that_changes_while_it_is_copied_leaves_no_copy(cache):
    def content():
        yield b"old\n"
        store("csv", PAIRS[1:])

    with pytest.raises(ConfigError, match="still being written"):
        copy_of(Path(store("csv", PAIRS)), content())
    assert not list(cache.glob("*.jsonl*"))


def test_a_cache_that_cannot_be_written(read, cache):
    cache.parent.write_text("a file")
    with pytest.raises(ConfigError, match=r"cannot be written .* HF_DATASETS_CACHE"):
        read(store("csv", PAIRS))


def test_a_saved_dict_gives_each_split_its_own(read):
    store("saved-dict", PAIRS)
    assert len(read("data", "test", test_files="data")) == 1
    assert len(read("data", "val", val_files="data/test")) == 1
    assert len(read(dataset="data", split="train[2:]+test")) == len(PAIRS) - 1
    with pytest.raises(ValueError, match="no split 'validation', but test, train"):
        read("data", val_files="data")
