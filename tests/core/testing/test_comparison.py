import math
import pickle

import pytest
import torch

from hookloop.testing import differences, snapshot


def compare(one, other, ignore=()):
    return differences(snapshot(one), pickle.loads(pickle.dumps(snapshot(other))), ignore)


def test_each_difference_comes_with_its_path_and_both_values():
    one = {"a": {"b": [1, 2]}, "gone": None, "perf/seconds": 1, "nan": math.nan}
    other = {"a": {"b": [1, 3]}, "new": "absent", "perf/seconds": 2, "nan": math.nan}
    expected = {"a.b.1": (2, 3), "gone": (None, "absent"), "new": ("absent", "absent")}
    assert compare(one, other) == expected
    assert list(compare(one, other, "a.*")) == ["gone", "new"]


def test_a_key_with_a_dot_hides_no_difference():
    assert compare({"a": {"b": 1}, "a.b": 0}, {"a": {"b": 2}, "a.b": 0})


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int64, torch.bfloat16, torch.float8_e5m2, torch.complex128]
)
@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_a_tensor_differs_by_its_last_value_its_type_or_its_shape(dtype, shape):
    changed = torch.zeros(shape)
    changed.view(-1)[-1] = 1
    zeros = torch.zeros(shape).to(dtype)
    assert not compare({"x": zeros}, {"x": zeros.clone()})
    for other in (changed.to(dtype), torch.zeros(shape), zeros[None]):
        assert list(compare({"x": zeros}, {"x": other})) == ["x"]


def test_how_a_tensor_is_laid_out_is_no_difference():
    x = torch.tensor([[1, math.nan], [3, 4]])
    views = [x.T.contiguous().T, x.to_sparse(), x[:1, 1], x[:0]]
    assert not compare({"x": views}, {"x": [x, x, torch.tensor([math.nan]), torch.empty(0, 2)]})


def test_a_snapshot_stays_as_it_was_taken():
    state = {"weight": torch.nn.Parameter(torch.ones(2))}
    before = snapshot(state)
    state["weight"].detach()[1] += 2**-23
    assert list(differences(before, snapshot(state))) == ["weight"]
