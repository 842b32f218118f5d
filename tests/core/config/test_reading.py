"""Files as people save them, YAML's own features, and the limits."""

import codecs
import os
from pathlib import Path

import pytest

from hookloop._config import layers, reader

TEXT = "# é\nrun: {name: Café 挥, seed: 1}\ntrain:\n  steps: 5\n"
MEANT = {"run": {"name": "Café 挥", "seed": 1}, "train": {"steps": 5}}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_encodings_and_line_ends(parse, refusal, mark, encoding, end):
    def saved(text):
        return mark + text.replace("\n", end).encode(encoding)

    assert parse(saved(TEXT)) == MEANT
    assert refusal(saved(TEXT + "  lr: 0,5")).startswith("c.yaml:5: train.lr:")


@pytest.mark.parametrize(
    ("content", "start"),
    [
        ("a:\n\tb: 1", "c.yaml:2: a tab"),
        ("a:\n  b: 1\n \tc: 1", "c.yaml:3: a tab"),
        ("a:\n\t- 1", "c.yaml:2: a tab"),
        ("a:\n  - x\n\t\t\t- y", "c.yaml:3: a tab"),
        ("a: |\n\ttext", "c.yaml:2: a tab"),
        ('{\n\t"a": "1"\n\t"b": 2\n}', "c.yaml:3: not valid YAML"),
        ("a:\n  b:\xa01\n  c: 2", "c.yaml:2: a no-break"),
        ("a:\n\xa0\xa0b: 1", "c.yaml:2: a no-break"),
        ("a: text\xa0", "c.yaml:1: a no-break"),
        ("```yaml\na: 1\n```", "c.yaml:1: a Markdown code fence"),
        (b"a: 1\nb: caf\xe9", "c.yaml:2: byte 0xe9 is not valid text. Save the file as UTF-8."),
        ("a: 1\nb: \x07", "c.yaml:2: character U+0007"),
        ("a: [1, 2\nb: 1", "c.yaml:2: not valid YAML"),
        ('a: 1\nb: "\\UFFFFFFFF"', "c.yaml:2: not valid YAML"),
        ("a: 1\n---\nb: 1", "c.yaml:3: a second YAML document"),
        ("a: *nothing", "c.yaml:1: a: *nothing refers to no anchor"),
        ("a: &loop [*loop]", "c.yaml:1: a.0: *loop refers to no anchor"),
        ("- a", "c.yaml:1: expected a mapping"),
        ("a: {{ template }}", "c.yaml:1: a.?: a key must be a name"),
    ],
)
def test_a_broken_file_names_the_line_and_the_cause(refusal, content, start):
    assert refusal(content).startswith(start)


@pytest.mark.parametrize(
    ("content", "line"),
    [('// why\n{\n  "a": 1\n}', 1), ('{\n  "a": "x",\n  // why\n  "b": 2\n}', 3)],
)
def test_a_comment_of_another_language_is_named(refusal, content, line):
    assert f"Line {line} starts with //, but a comment starts with #." in refusal(content)


def test_odd_spaces_inside_text_and_document_markers_are_fine(parse):
    assert parse("---\na: 10\xa0km\nb: '\xa0'\n...\n") == {"a": "10\xa0km", "b": "\xa0"}


def test_duplicate_keys_are_refused_with_both_lines(refusal):
    assert refusal("a:\n  x: 1\n  y: 2\n  'x': 3\nb: 1\nb: 1").splitlines() == [
        "c.yaml:4: a.x: is given twice, on lines 2 and 4. Keep one.",
        "c.yaml:6: b: is given twice, on lines 5 and 6. Keep one.",
    ]


def test_anchors_and_merge_keys(parse):
    text = """
    x-small: &small {width: 1, depth: 1}
    x-other: &other {depth: 2, heads: 2}
    size: &size 64
    a: {width: *size, <<: [*small, *other]}
    """
    assert parse(text) == {"size": 64, "a": {"width": 64, "depth": 1, "heads": 2}}


@pytest.mark.parametrize(
    "tagged", ["!!python/object/apply:os.mkdir [made]", "!!python/name:os.mkdir ''", "!include a"]
)
def test_tags_build_nothing(refusal, tagged):
    assert f"c.yaml:1: a: the tag {tagged.split()[0]} is not supported" in refusal(f"a: {tagged}")
    assert not Path("made").exists()


def test_the_str_tag_quotes(parse):
    assert parse("a: !!str 12") == {"a": "12"}


def _doubling(first, template):
    return "\n".join([first, *(template.format(i, i - 1) for i in range(1, 30))])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * (reader.MAX_BYTES + 1), "larger than 256 KiB"),
        ("a: " + "[" * 100_000, "nested more than 32 levels"),
        ("a: " + "{a: " * 50_000, "nested more than 32 levels"),
        ("- " * 100_000, "nested more than 32 levels"),
        ("a: &a " + "[" * 20 + "]" * 20 + "\nb: " + "[" * 20 + "*a" + "]" * 20, "nested more"),
        (_doubling("a0: &a0 [1]", "a{0}: &a{0} [*a{1}, *a{1}]"), "more than 20,000 values"),
        (_doubling("a0: &a0 {k: 1}", "a{0}: &a{0} {{<<: *a{1}, k{0}: *a{1}}}"), "20,000 values"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 1000}]", "aliases expand to over 256 KiB"),
        (f"a: &a {{{'x' * 1000}: 1}}\nb: [{'*a, ' * 1000}]", "aliases expand to over 256 KiB"),
        ("a: [" + "".join(f"&a{i} 1," for i in range(20_000)) + "]", "more than 20,000 values"),
    ],
    ids=range(10),
)
def test_limits(refusal, content, message):
    assert message in refusal(content)


def test_an_endless_file(refusal):
    assert "larger than 256 KiB" in refusal(None, name="/dev/zero")
    assert "larger than 256 KiB" in refusal("extends: /dev/zero")


def test_a_pipe_with_no_writer_is_not_waited_for(refusal):
    os.mkfifo("pipe.yaml")
    assert "pipe.yaml: is a pipe that nothing was written to" in refusal(None, name="pipe.yaml")


def test_a_config_from_a_pipe_has_paths_from_the_working_directory(parse):
    out, into = os.pipe()
    os.write(into, b"data: a.txt")
    os.close(into)
    assert parse(None, name=f"/dev/fd/{out}", kind=dict[str, Path]) == {
        "data": Path.cwd() / "a.txt"
    }
    os.close(out)


def test_a_missing_file_or_a_folder(refusal, write):
    write("conf/digits.yaml", "")
    assert "Did you mean 'conf/digits.yaml'?" in refusal(None, name="conf/digit.yml")
    assert "Is a directory" in refusal(None, name="conf")
    assert "too long" in refusal(None, name="x" * 300 + "/c.yaml")


def test_a_long_chain_of_extends(refusal, write):
    for i in range(40):
        write(f"{i}.yaml", f"extends: {i + 1}.yaml")
    assert "more than 32 files" in refusal("extends: 0.yaml")


def test_diamonds_of_extends_read_each_file_once(parse, write, monkeypatch):
    read = []
    monkeypatch.setattr(layers, "read_file", lambda *a: read.append(a[0]) or reader.read_file(*a))
    for i in range(29):
        write(f"{i}.yaml", f"extends: [{i + 1}.yaml, ./{i + 1}.yaml]")
    write("29.yaml", "a: 1")
    assert parse("extends: 0.yaml") == {"a": 1}
    assert len(read) == 31
