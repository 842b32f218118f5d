"""A value is read by its field's type, and never guessed."""

import enum
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NewType

import attrs
import pytest
from attrs.validators import ge
from hypothesis import given
from hypothesis import strategies as st

from hookloop import ConfigError


class Mode(enum.Enum):
    FAST = "quick"
    SLOW = 2


@attrs.frozen
class Inner:
    size: int = attrs.field(default=1, validator=ge(1))


@pytest.mark.parametrize(
    ("text", "kind", "expected"),
    [
        ("3e-4", float, 0.0003),
        ("312e12", float, 312_000_000_000_000.0),
        ("1E+3", float, 1000.0),
        (".5", float, 0.5),
        ("2", float, 2.0),
        ("'0.25'", float, 0.25),
        ("-.inf", float, -math.inf),
        ("10_000", int, 10000),
        ("010", int, 10),
        ("1e4", int, 10000),
        ("2.0", int, 2),
        ("0x1F", int, 31),
        ("9007199254740993", int, 2**53 + 1),
        ("no", str, "no"),
        ("010", str, "010"),
        ("1.10", str, "1.10"),
        ("12:30:00", str, "12:30:00"),
        ("2024-03-01", str, "2024-03-01"),
        ("'null'", str, "null"),
        ("''", str, ""),
        ("'false'", bool, False),
        ("No", bool, False),
        ("ON", bool, True),
        ("BF16", Literal["fp32", "bf16"], "bf16"),
        ("2", Literal[1, 2], 2),
        ("fast", Mode, Mode.FAST),
        ("Quick", Mode, Mode.FAST),
        ("2", Mode, Mode.SLOW),
        ("abc", list[str], ["abc"]),
        ("[1,2,3]", list[int], [1, 2, 3]),
        ("[0,1]", list[int], [0, 1]),
        ("[64,128, 256]", Sequence[int], [64, 128, 256]),
        ("[1, no]", tuple[float, str], (1.0, "no")),
        ("[1, 2]", tuple[int, ...], (1, 2)),
        ("[a, a]", frozenset[str], frozenset("a")),
        ("{1: 1e-3}", Mapping[int, float], {1: 0.001}),
        ("{size: 2}", Inner, Inner(2)),
        ("[{size: 2}, {}]", list[Inner], [Inner(2), Inner(1)]),
        ("", int | None, None),
        ("~", str | None, None),
        ("None", float | None, None),
        ("None", Path | None, None),
        ("none", str | None, "none"),
        ("None", Literal["none", "all"] | None, "none"),
        ("5", str | int, 5),
        ("'5'", int | str, "5"),
        ("5", float | int, 5),
        ("2.5", int | float, 2.5),
        ("Epoch", int | Literal["epoch"], "epoch"),
        ("a", list[str] | str, "a"),
        ("{size: 3}", bool | Inner, Inner(3)),
        ("7", Annotated[int, "steps"], 7),
        ("7", NewType("Steps", int), 7),
        ("[1e-4, 010, no, true, '1', ~, 12:30]", Any, [0.0001, 10, "no", True, "1", None, "12:30"]),
    ],
)
def test_reads_as_meant(value, text, kind, expected):
    assert repr(value(text, kind)) == repr(expected)


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("2.5", int, "expected a whole number, not 2.5"),
        ("1e-1", int, "expected a whole number"),
        ("10.000", int, "ambiguous. If the point groups thousands, write 10000"),
        ("true", int, "expected a whole number, not 'true'"),
        ("12:30:00", int, "expected a whole number"),
        ("10k", int, "Write it like 12, 10_000"),
        ("inf", int, "expected a whole number"),
        ("9" * 5000, int, "too large"),
        ("1e999", float, "too large"),
        ("nan", float, "expected a number"),
        ("0,5", float, "decimal comma"),
        ("1,5e-3", float, "decimal comma"),
        ("1,5e-3", Any, "decimal comma"),
        ("1,000,000", Any, "decimal comma"),
        ("10,000", int, "decimal comma"),
        ("{a: 0,5}", dict[str, float], "decimal comma"),
        ("{a: 1,000,000, b: 1}", dict[str, int], "not '1,000,000'. A decimal comma"),
        ("[0,9, 0,99]", list[float], "not '0,9'. A decimal comma"),
        ("[1,000]", list[int], "decimal comma"),
        ("[0,9,0,99]", tuple[float, float], "decimal comma"),
        ("maybe", bool, "expected true or false, not 'maybe'"),
        ("2", bool, "expected true or false"),
        ("", str, "expected text, not an empty value"),
        ("null", str, "expected text, not an empty value"),
        ("[a]", str, "expected text, not a list"),
        ("''", Path, "expected a path"),
        (r'"a\0"', Path, "expected a path"),
        (r'"\ud800"', Path, "expected a path"),
        ("bf61", Literal["fp32", "bf16"], "Did you mean 'bf16'?"),
        ("double", Literal["fp32", "bf16"], "Choose from: fp32, bf16."),
        ("epohc", int | Literal["epoch"], "It may also be 'epoch'."),
        ("{a: 1}", list[int], "expected a list, not a mapping"),
        ("[1]", Inner, "expected a mapping"),
        ("{szie: 1}", Inner, "unknown option 'szie'. Did you mean 'size'?"),
        ("{size:1}", Inner, "Put a space after the colon."),
        ("{size: 0}", Inner, "x.size: 'size' must be >= 1"),
        ("1/2", Fraction, "an option of type Fraction cannot be set in YAML"),
    ],
    ids=lambda item: str(item)[:20],
)
def test_refuses_with_the_place_and_the_cause(value, text, kind, message):
    with pytest.raises(ConfigError) as caught:
        value(text, kind)
    assert str(caught.value).startswith("c.yaml:1: x")
    assert message in str(caught.value)


@given(st.integers(-(10**20), 10**20), st.sampled_from(["{}", "{:_}", "{:+}", "{:025}", "'{}'"]))
def test_a_whole_number_in_any_spelling(value, number, spelling):
    assert value(spelling.format(number), int) == number
    assert value(f"{number}0e-1", int) == number
    assert value(spelling.format(number), float) == float(number)


@given(st.floats(allow_nan=False), st.sampled_from(["{!r}", "{:.17e}", "{:+.17E}", "{:_}"]))
def test_a_float_in_any_spelling(value, number, spelling):
    assert value(spelling.format(number), float) == number
    assert value(spelling.format(number), Any) == number


@given(st.integers(0, 999), st.integers(0, 9999), st.sampled_from(["x: {}", "{{x: {}}}"]))
def test_a_decimal_comma_never_passes(refusal, whole, fraction, layout):
    text = layout.format(f"{whole},{fraction}")
    assert "decimal comma" in refusal(text, kind=dict[str, float])


@attrs.define
class Range:
    name: str
    low: int = 10
    high: int = attrs.field(default=20)
    inner: list[Inner] = attrs.field(factory=list)
    _private: int = 0
    state: int = attrs.field(default=0, init=False)

    @high.validator
    def _above(self, _field, high):
        if high <= self.low:
            raise ValueError("must be above 'low'.")


def test_every_mistake_of_a_class_is_reported_on_its_line(refusal):
    text = "low: 5\nhigh: 5\ninner:\n- size: 0\n- size: x\nstate: 1\n"
    assert [line.split(": ")[:2] for line in refusal(text, kind=Range).splitlines()] == [
        ["c.yaml:1", "the option 'name' is required. Add it."],
        ["c.yaml:2", "high"],
        ["c.yaml:4", "inner[0].size"],
        ["c.yaml:5", "inner[1].size"],
        ["c.yaml:6", "unknown option 'state'. Choose from"],
    ]


def test_a_validator_is_not_run_against_the_default_of_an_unreadable_option(refusal):
    assert "above" not in refusal("{name: a, low: 1.5, high: 5}", kind=Range)


def test_a_private_field_is_set_by_its_public_name(parse):
    assert parse("{name: a, private: 3}", kind=Range)._private == 3


def _fraction(text: str) -> Fraction:
    return Fraction(text)


@attrs.define
class Converted:
    @attrs.define
    class Nested:
        size: int = 0

    share: Fraction = attrs.field(default="1", converter=_fraction, validator=ge(0))
    nested: "Nested | None" = None
    every: int = None
    cache: "OnlyForTheChecker" = attrs.field(init=False, default=None)  # noqa: F821


def test_a_converter_gets_the_type_that_it_asks_for(parse, refusal):
    found = parse("{share: 1/3, nested: {size: 2}, every: null}", kind=Converted)
    assert (found.share, found.nested.size, found.every) == (Fraction(1, 3), 2, None)
    assert refusal("every: 1\nshare: x", kind=Converted).startswith("c.yaml:2: share: Invalid")
    assert refusal("every: 1\nshare: -1", kind=Converted).startswith("c.yaml:2: share: 'share'")


@pytest.mark.parametrize(
    "converter",
    [
        attrs.Converter(int),
        attrs.Converter(lambda text, field: int(text), takes_field=True),
        attrs.Converter(lambda text, self: int(text) * self.every, takes_self=True),
        [str.strip, attrs.Converter(int)],
    ],
)
def test_an_error_has_its_line_with_any_form_of_converter(parse, refusal, converter):
    size = attrs.field(converter=converter, validator=ge(0))
    kind = attrs.make_class("Sized", {"every": attrs.field(type=int), "size": size})
    assert parse("every: 1\nsize: '3'", kind=kind).size == 3
    assert refusal("every: 1\nsize: x", kind=kind).startswith("c.yaml:2: size: invalid literal")
    assert refusal("every: 1\nsize: '-1'", kind=kind).startswith("c.yaml:2: size: 'size' must be")


def test_a_type_that_is_not_imported_is_named(refusal):
    kind = attrs.make_class("Lazy", {"x": attrs.field(type="Missing")})
    assert "'Missing' is not defined. Import it" in refusal("x: 1", kind=kind)


def test_a_bug_in_a_constructor_is_shown_with_its_line(refusal):
    @attrs.define
    class Buggy:
        def __attrs_post_init__(self):
            {}["key"]

    line = Buggy.__attrs_post_init__.__code__.co_firstlineno + 1
    assert refusal("", kind=Buggy) == f"c.yaml:1: KeyError: 'key' ({__file__}:{line})"


def test_a_message_carries_no_control_character(refusal):
    message = refusal(r'"\e[2J": "\e]0;title\a"', kind=dict[str, Literal["a"]])
    assert message.isprintable()
