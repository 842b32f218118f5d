import re
from pathlib import Path

import pytest

import support
from hookloop import ConfigError
from hookloop_lm._text import python_reference, read_text
from hookloop_lm._vocabulary import CharacterVocabulary

TEXT = "Où est le café?\n\n\tLà-bas, à 5 €.\n"


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("é", "e\u0301").encode(),
        TEXT.rstrip().encode(),
        TEXT.replace("\t", "\ufeff\t").encode(),
        *(
            f"\ufeff{TEXT}".replace("\n", "\r\n").encode(f"utf-{bits}-{end}")
            for bits in (16, 32)
            for end in ("le", "be")
        ),
    ],
)
def test_text_is_the_same_however_it_was_saved(saved):
    Path("a.txt").write_bytes(saved)
    assert read_text(Path("a.txt"), "utf-8") == TEXT


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16"])
def test_a_named_encoding_is_used_unless_a_file_has_a_mark(encoding):
    Path("a.txt").write_bytes(TEXT.encode(encoding))
    Path("b.txt").write_bytes(TEXT.encode("utf-8-sig"))
    assert read_text(Path("a.txt"), encoding) == read_text(Path("b.txt"), encoding) == TEXT


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"one\r\ntwo\r\ncaf\xe9\r\n", "a.txt:3: the byte 0xe9 is not utf-8. Set task.encoding"),
        (TEXT.encode("utf-16")[:-1], "a.txt:3: the byte 0x0a is not utf-16. "),
        (TEXT.encode("utf-16-le"), "set task.encoding to utf-16-le"),
        (b"\x05\x00\x07\x00", "For a token file, set task.tokens"),
        pytest.param(b"line\n" * 2000 + b"\x00", "a.txt:2001: a NUL byte", id="late NUL"),
        (b"\xef\xbb\xbf", "a.txt has no text"),
        (b"", "a.txt is empty"),
        (b"too short", "takes 9 tokens, but the corpus has only 5 to train on"),
    ],
)
def test_a_bad_text_is_refused_with_its_place_and_the_fix(train_lm, saved, message):
    Path("a.txt").write_bytes(saved)
    with pytest.raises(ConfigError, match=re.escape(message)):
        train_lm(files="a.txt", val_fraction=0.5)


@pytest.mark.parametrize(("tokens", "size"), [("bytes", 256), ("characters", len(set(TEXT)))])
def test_a_sample_continues_the_prompt_as_text(train_lm, tokens, size):
    Path("a.txt").write_text(TEXT * 9, encoding="utf-8")
    media = []
    listener = support.plugin(on_media=lambda name, kind, value: media.append((name, kind, value)))
    run = train_lm(listener, files="a.txt", tokens=tokens, prompt="à 5 €", sample_tokens=20)
    ((name, kind, value),) = media
    assert (name, kind, value[:5]) == ("val/sample", "text", "à 5 €")
    assert 10 < len(value) <= 25
    assert run.model.embedding.num_embeddings == size


@pytest.mark.parametrize("size", [256, 257, 70_000])
def test_characters_are_numbered_in_order_however_many_there_are(size):
    alphabet = "".join(chr(0x10000 + 2 * n) for n in range(size))
    repeats = 2**20 // size + 1
    ids = CharacterVocabulary(alphabet).encode(alphabet * repeats)
    assert ids.tolist() == [*range(size)] * repeats


def test_the_default_text_is_long_and_repeats_no_paragraph():
    text = python_reference()
    paragraphs = text.split("\n\n")
    assert len(text) > 200_000
    assert len(set(paragraphs)) == len(paragraphs)
    assert "====" not in text
