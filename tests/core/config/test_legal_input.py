"""Legal YAML and JSON is read as meant, and what looks like one thing but is another is named."""

import json
from pathlib import Path
from typing import Any

import attrs
import pytest
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import hookloop
from hookloop import ConfigError, hookimpl
from hookloop._config import options, parser, reader
from hookloop._config.layers import load_tree
from hookloop._config.problems import MAX_PROBLEMS, Problems
from hookloop._config.writer import to_yaml
from hookloop._plugins import locate

JOB = {"task": {"use": "hookloop.testing:TinyTask"}, "train": {"steps": 1, "device": "cpu"}}


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("a:\tx\t# why\nb: y\t\n", {"a": "x", "b": "y"}),
        ("a:\n  b: 1\n\t\n\t# why\n  c: 2", {"a": {"b": 1, "c": 2}}),
        ("a:\n-\tx\n- \ty", {"a": ["x", "y"]}),
        ("a: x\ty\nb: 'x\ty'\nc: \"\\\t\"", {"a": "x\ty", "b": "x\ty", "c": "\t"}),
        ("a: |\t# why\n \tx\n \ty\n", {"a": "\tx\n\ty\n"}),
        ("a: x\n \ty", {"a": "x y"}),
        (
            "a: [shard-??.bin, ??.bin, http://h/?q]",
            {"a": ["shard-??.bin", "??.bin", "http://h/?q"]},
        ),
        ("a: {b:, c:}\t# why", {"a": {"b": None, "c": None}}),
        ("a: &v1.0\t1\nb: *v1.0", {"a": 1, "b": 1}),
        (
            'a: "\\ud83d\\ude00"\nb: \\ud83d\nc: "\\udce9"',
            {"a": "😀", "b": "\\ud83d", "c": "\udce9"},
        ),
        ('\t{"a":\t"x \u2028 \x85y"}\t', {"a": "x \u2028 \x85y"}),
    ],
)
def test_it_is_read_as_meant(parse, text, meant):
    assert parse(text) == meant


TEXTS = st.text(st.sampled_from("a1 \t\n?:,#'\"\\/{[é\xa0\x85\u2028😀\0"), max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True)
@given(VALUES, st.sampled_from([None, 2, "\t"]), st.sampled_from([", ", ","]), st.booleans())
def test_what_json_writes_is_read_from_a_file_and_an_override(value, indent, comma, escaped):
    style = {"indent": indent, "separators": (comma, ":"), "ensure_ascii": escaped}
    Path("c.json").write_text(json.dumps({"a": [value]}, **style), encoding="utf-8")
    problems = Problems()
    tree = load_tree("c.json", [f"b={json.dumps([value], **style)}"], problems)
    assert not problems
    assert options.read(tree, object) == {"a": [value], "b": [value]}


def events(stream):
    try:
        return [(type(event), getattr(event, "value", None)) for event in stream]
    except yaml.YAMLError:
        return None


PIECES = ["a", "a?", " ", "\t", "\n", "\n  ", ": ", ":", "- ", "[", "]", ",", "'", '"', " #", "|\n"]


@pytest.mark.parametrize("name", ["SafeLoader", "CSafeLoader"])
@settings(derandomize=True, max_examples=200)
@given(pieces=st.lists(st.sampled_from(PIECES), max_size=8))
def test_what_either_of_pyyamls_parsers_reads_is_read_alike(name, pieces):
    text = "".join(pieces)
    expected = events(yaml.parse(text, getattr(yaml, name, yaml.SafeLoader)))
    assume(expected is not None)
    assert events(parser.parse(text)) == expected


@attrs.define
class Inner:
    flag: Any = None


@attrs.define
class Loose:
    flag: Any = False
    extra: dict | None = None
    several: list[Any] = attrs.field(factory=list)
    inner: Inner = attrs.field(factory=Inner)
    language: Any = "en"
    converted: Any = attrs.field(default=True, converter=attrs.converters.to_bool)
    names: dict[str, str] = attrs.field(factory=dict)

    @hookimpl
    def on_run_start(self): ...


def train_with(override):
    config = JOB | {"plugins": {"loose": {"use": Loose}}}
    return hookloop.train(config, overrides=[f"plugins.loose.{override}"])


@pytest.mark.parametrize(
    ("override", "key", "fix"),
    [
        ("flag=no", "flag", "false"),
        ("flag=None", "flag", "null"),
        ("extra={a: {b: [OFF, no]}}", "extra.a.b[0]", "false"),
        ("several=[1, No]", "several[1]", "false"),
        ("inner.flag=off", "inner.flag", "false"),
    ],
)
def test_a_false_word_that_stays_text_is_warned_of_once(caplog, override, key, fix):
    train_with(override)
    [said] = [message for message in caplog.messages if "stays text" in message]
    assert said.startswith(f"command line: plugins.loose.{key}: ")
    assert f"Write {fix}" in said


@pytest.mark.parametrize(
    "override",
    ["flag='no'", "flag=false", "flag=none", "language=no", "converted=no", "names={a: no}"],
)
def test_text_that_is_meant_is_not_warned_of(caplog, override):
    train_with(override)
    assert "stays text" not in caplog.text


def test_an_argument_with_no_type_is_warned_of_too(caplog):
    node = load_tree({}, ["a=no", "b=no", "c=no"], Problems())
    values = options.read_arguments(node, lambda b=True, c="yes", **others: None, skip=0)
    assert values == {"a": "no", "b": False, "c": "no"}
    assert [message.split(": ")[1] for message in caplog.messages] == ["a"]


def test_config_yaml_quotes_the_words_that_would_be_warned_of(parse, caplog):
    words = {"flag": ["no", "OFF", "None"]}
    assert parse(to_yaml(words), kind=Inner) == Inner(**words)
    assert not caplog.messages


@pytest.mark.parametrize(
    "url",
    ["s3://bucket/run", "GS://b", "https://host/run", "file:///run", "a::b+c://d", Path("s3://b")],
)
def test_a_url_is_no_run_folder(url):
    with pytest.raises(ConfigError, match=r"config: run\.dir: .* is a URL"):
        hookloop.train(JOB | {"run": {"dir": url}})
    assert not list(Path().iterdir())


def test_a_url_is_no_other_path_but_may_be_text(value, refusal):
    assert "c.yaml:1: a[1]: 'gs://b/x' is a URL" in refusal(
        "a: [x, gs://b/x]", kind=dict[str, list[Path]]
    )
    assert "extends: 'https://h/c.yaml' is a URL" in refusal("extends: https://h/c.yaml")
    assert value("s3://b", Path | str) == "s3://b"
    assert value("./s3://b", Path) == Path.cwd() / "s3:/b"
    assert value("12:30/a", Path) == Path.cwd() / "12:30/a"


@pytest.mark.parametrize("section", ["", "train.", "task.", "optimizer.", "plugins."])
def test_reading_stops_after_too_many_unknown_names(section, monkeypatch):
    looked_up = []
    monkeypatch.setattr(locate, "installed", lambda group: looked_up.append(group) or [])
    with pytest.raises(ConfigError) as caught:
        hookloop.train(JOB, overrides=[f"{section}name{i}=" for i in range(1000)])
    *named, last = str(caught.value).splitlines()
    assert len(named) == MAX_PROBLEMS
    assert last.startswith("There are more mistakes")
    assert len(looked_up) <= MAX_PROBLEMS + 1


def test_an_override_has_the_limit_of_a_file(refusal):
    said = refusal("", "a=" + "x" * (reader.MAX_BYTES + 1))
    assert said.startswith("command line: a: is longer than 256 KiB")


def test_a_long_name_is_cut_short_in_a_message(refusal):
    long = "x" * 100_000
    assert len(refusal(f"? {long}\n: 1", kind=Inner)) < 200
    assert len(refusal(f"? {long}\n: [1, 'a']", kind=dict[str, list[int]])) < 200
    assert len(refusal("", long)) < 200
    assert len(refusal(f"a: !{long} 1")) < 700
