"""quantize(search=True)."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dsops


def errors(x, *options):
    return [dsops.dequantize(dsops.quantize(x, *options, search=s)) - x for s in (True, False)]


@given(
    width=st.integers(1, 200),
    format=st.sampled_from(["int4", "int8"]),
    group=st.sampled_from([2, 16, 128]),
    symmetric=st.booleans(),
    size=st.sampled_from([1e-30, 1.0, 1e30]),
)
def test_no_group_gets_much_worse(width, format, group, symmetric, size, device):
    torch.manual_seed(0)
    x = (torch.randn(2, 3, width, device=device) ** 3 * size).transpose(0, 1)
    searched, plain = ((e / size).norm(dim=-1) for e in errors(x, format, group, symmetric))
    assert (searched <= 1.5 * plain + 1e-5 * (x / size).norm(dim=-1)).all()


@pytest.mark.parametrize(("symmetric", "share"), [(True, 0.9), (False, 0.98)])
def test_normal_weights_get_better(symmetric, share, device, monkeypatch):

    searched, plain = errors(torch.randn(50, 641, device=device), "int4", 128, symmetric)
    assert searched.norm() < share * plain.norm()


@pytest.mark.parametrize("symmetric", [True, False])
def test_groups_that_are_zero_or_not_finite_are_as_without(symmetric, device):
    x = torch.randn(3, 8, device=device)
    x[0], x[1, 0], x[2, 0] = 0, float("nan"), float("inf")
    torch.testing.assert_close(*errors(x, "int4", 8, symmetric), equal_nan=True, rtol=0, atol=0)
