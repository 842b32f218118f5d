import dataclasses
import zlib
from collections import Counter, OrderedDict, UserDict, defaultdict, namedtuple
from types import MappingProxyType, SimpleNamespace

import attrs
import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from hookloop._data.nested import fingerprint
from hookloop.kit import children, count_samples, leaves, map_leaves

Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: object
    unset: object = dataclasses.field(init=False, compare=False, repr=False)


@attrs.frozen
class Converted:
    x: int = attrs.field(converter=lambda x: x + 100)


def test_leaves_come_in_order_with_their_keys():
    batch = {"a": [1, (2,)], "b": Pair(3, Frozen("four")), "empty": []}
    assert list(leaves(batch)) == [
        (("a", 0), 1),
        (("a", 1, 0), 2),
        (("b", "x"), 3),
        (("b", "y", "x"), "four"),
    ]
    assert list(leaves(5)) == [((), 5)]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: [x],
        lambda x: (x,),
        lambda x: Pair(x, [x]),
        lambda x: torch.Size([x]),
        lambda x: OrderedDict(a=x),
        lambda x: Counter(a=x),
        lambda x: defaultdict(list, a=x),
        lambda x: UserDict(a={"b": x}),
        Frozen,
        Converted,
    ],
)
def test_mapping_keeps_the_type_and_leaves_the_original_alone(make):
    original = make(1)
    mapped = map_leaves(lambda x: x + 1, original)
    assert (type(mapped), mapped, original) == (type(original), make(2), make(1))


def test_a_read_only_mapping_becomes_a_dict():
    assert map_leaves(str, MappingProxyType({"a": 1})) == {"a": "1"}


def test_a_container_inside_itself_is_a_leaf_and_one_held_twice_is_not():
    shared = [1]
    batch = {"a": shared, "b": shared}
    batch["self"] = batch
    assert [path for path, _ in leaves(batch)] == [("a", 0), ("b", 0), ("self",)]
    assert map_leaves(type, batch) == {"a": [int], "b": [int], "self": dict}


def test_split_decides_what_is_a_leaf():
    def split(value):
        if isinstance(value, SimpleNamespace):
            return vars(value)
        return None if isinstance(value, list) else children(value)

    batch = SimpleNamespace(a=[1, 2], b={"c": [3, 4]})
    assert map_leaves(sum, batch, split=split) == SimpleNamespace(a=3, b={"c": 7})
    assert (count_samples(batch), count_samples(batch, split=split)) == (None, 2)


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        ((torch.zeros(4, 2), np.zeros(4)), 4),
        ({"x": torch.zeros(4), "scale": torch.tensor(1.0), "name": "abc", "none": []}, 4),
        ({"x": torch.zeros(4), "shape": [3, 32, 32]}, 4),
        ({"x": torch.zeros(4), "other": SimpleNamespace(x=torch.zeros(7))}, 4),
        (Frozen(["a", "b", "c"]), 3),
        (pack_sequence([torch.zeros(5), torch.zeros(2)]), 2),
        (range(6), 6),
        ((torch.zeros(4), torch.zeros(5)), None),
        ([1, 2, 3], None),
    ],
)
def test_counting(batch, count):
    assert count_samples(batch) == count


def test_the_fingerprint_that_checkpoints_store_keeps_its_value():
    batch = {"x": torch.tensor([1, 2], dtype=torch.uint8), "t": ["a", "b"], "n": [3, 4.5], "e": []}
    assert fingerprint(batch) == zlib.crc32(b"\x01\x02['a', 'b']34.5[]")
