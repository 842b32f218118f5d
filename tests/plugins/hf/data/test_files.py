import codecs
import json
from pathlib import Path

import pytest

from hookloop import ConfigError
from hookloop_hf._data.containers import open_rows
from support import plugin

GOOD = b'{"text": "fine"}\n'
TEXTS = ["café  ", " a\u2028b\x85c", "two\r\nlines", "\U0001f98a"]
ONE, TWO, THREE, FOUR = (json.dumps({"text": t}, ensure_ascii=False).encode() for t in TEXTS)


@pytest.fixture
def index(read):
    def index(content):
        Path("data.jsonl").write_bytes(content)
        return read("data.jsonl")

    return index


@pytest.mark.parametrize(
    "content",
    [
        b"%s\n%s\n%s\n%s\n",
        b"%s\n%s\n%s\n%s",
        b"%s\r\n%s\r\n%s\r\n%s\r\n",
        b"\n\n%s\n \t\n%s\r\n\r\n  %s  \n%s\n\n",
        codecs.BOM_UTF8 + b"%s\r\n%s\r\n" + codecs.BOM_UTF8 + b"%s\n%s\n",
        codecs.BOM_UTF8 + b"\r\n%s\n%s\n%s\n%s\n",
    ],
)
def test_the_samples_are_the_same_however_the_file_was_saved(index, content):
    assert index(content % (ONE, TWO, THREE, FOUR)) == [f"<s>«{text}</s>»" for text in TEXTS]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "open', "no JSON (Unterminated string starting at column 10)"),
        (b'{"text": "a"}\r{"text": "b"}', "end it with LF or CRLF"),
        (b'{"text": "caf\xe9"}', "byte 14 is not UTF-8"),
        (rb'{"text": "\ud83e"}', "half of a character"),
        (b'["text"]', 'expected an object, not ["text"]'),
        (b"[" * 100_000, "cannot be read"),
        (b'{"text": "a", "text": "b"}', '"text" is given twice'),
        (b'{"text": 5}', '"text" must be text in quotes, not 5'),
        (b'{"text": null}', "but has no values"),
        (b'{"question": "a", "answer": "b"}', 'but has "question", "answer"'),
        (b'{"text": "a", "completion": "b"}', 'but has "text", "completion"'),
        (b'{"prompt": "a", "completion": ["b"]}', '"completion" must be text'),
        (b'{"messages": [{"role": "assistant", "weight": "0"}]}', 'be 0 or 1, not "0"'),
        (b'{"messages": "hi"}', '"messages" must be like'),
        (b'{"messages": [{"role": "human", "content": "a"}]}', 'not "human"'),
        (b'{"messages": [{"role": "assistant"}]}', '"content" must be text'),
        (b'{"messages": [{"role": "user", "content": "a"}]}', 'no "assistant" message'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_by_file_and_number(index, line, message):
    with pytest.raises(ConfigError, match=r"^data\.jsonl:3: ") as caught:
        index(GOOD + b"\r\n" + line + b"\n" + GOOD)
    assert message in str(caught.value)


def test_the_first_five_bad_lines_are_named_together(index):
    with pytest.raises(ConfigError, match="Later lines were not read") as caught:
        index((GOOD + b"oops\n") * 9)
    numbers = [line.split(":")[1] for line in str(caught.value).splitlines()[:-1]]
    assert numbers == ["2", "4", "6", "8", "10"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n\n", "has no samples"),
        (GOOD.decode().encode("utf-16"), "Save it as UTF-8"),
        (GOOD.decode().encode("utf-16-le"), "Save it as UTF-8"),
        (b"PAR1\x15", "cut short or damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["empty", "utf-16", "utf-16-le", "parquet", "pointer"],
)
def test_a_file_of_another_kind(index, content, message):
    with pytest.raises(ConfigError, match=rf"^data\.jsonl .*{message}"):
        index(content)


def test_a_bad_last_line_fails_before_the_model_is_built(tune):
    def never():
        pytest.fail("the model is being built")
        return (yield)

    with Path("tv").open("a") as file:
        file.write("oops\n")
    with pytest.raises(ConfigError, match="tv:2: this is no JSON"):
        tune(plugins=[plugin(build_model=never)])


def test_a_file_that_changes_under_the_run_is_not_misread(tune):
    def edit():
        Path("tv").write_text(Path("tv").read_text().replace("old", "new"))

    with pytest.raises(ConfigError, match="tv:1: the file has changed"):
        tune(plugins=[plugin(on_step_end=edit)])


def test_an_endless_line_is_refused_without_being_read_whole():
    with Path("data.jsonl").open("wb") as file:
        file.write(GOOD + b'{"text": "')
        file.truncate(1 << 30)  # The file is sparse, so it takes no room.
    with pytest.raises(ConfigError, match=r"^data\.jsonl:2: the line is longer than 64 MiB"):
        open_rows(Path("data.jsonl"))
