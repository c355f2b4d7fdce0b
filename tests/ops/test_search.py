"""quantize(search=True)."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dsops
from dsops._quant import reference
from dsops._quant.quantize import search_quantize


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
def test_normal_weights_get_better(symmetric, share, device):

    searched, plain = errors(torch.randn(50, 641, device=device), "int4", 128, symmetric)
    assert searched.norm() < share * plain.norm()


@pytest.mark.parametrize("symmetric", [True, False])
def test_groups_that_are_zero_or_not_finite_are_as_without(symmetric, device):
    x = torch.randn(3, 8, device=device)
    x[0], x[1, 0], x[2, 0] = 0, float("nan"), float("inf")
    torch.testing.assert_close(*errors(x, "int4", 8, symmetric), equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_nearly_every_group_is_the_references(symmetric, scale_dtype, device):
    x, importance = torch.randn(3, 40, 96, device=device), torch.rand(3, 1, 96, device=device) ** 3
    options = ("int4", 32, symmetric, scale_dtype)
    q = search_quantize(x, importance, *options)
    miss = dsops.dequantize(q) - reference.searched_values(x, importance, *options)
    # Some ranges put a group's extreme just between two codes, where the last bit decides.
    assert (miss.view(-1, 32).abs().amax(1) > 1e-4).float().mean() < 0.05
    assert q.scale.dtype == scale_dtype
    assert torch.equal(dsops.dequantize(q), reference.dequantize(q))
    on_cpu = search_quantize(x.cpu(), importance.cpu(), *options)
    assert torch.equal(q.data.cpu(), on_cpu.data) and torch.equal(q.scale.cpu(), on_cpu.scale)


@pytest.mark.parametrize(("format", "highest"), [("int4", 7), ("int8", 127)])
def test_with_short_scales_an_offset_is_a_zero_point(format, highest, device):
    x = torch.randn(50, 70, device=device) + torch.linspace(-4, 4, 50, device=device)[:, None]
    q = dsops.quantize(x, format, 32, symmetric=False, search=True, scale_dtype=torch.float16)
    zero_points = -q.offset / q.scale.float()
    assert torch.equal(zero_points, zero_points.round().clamp(-highest - 1, highest))


def test_short_scales_are_stored_as_version_2():
    q = dsops.quantize(torch.randn(4, 64), "int4", 32, search=True, scale_dtype=torch.bfloat16)
    flat = dsops.flatten_state_dict({"w": q})
    assert flat["w.dsops_layout"][0] == q.__getstate__()["version"] == 2
    assert torch.equal(dsops.dequantize(dsops.unflatten_state_dict(flat)["w"]), dsops.dequantize(q))
    with pytest.raises(ValueError, match="needs search=True"):
        dsops.quantize(torch.randn(4, 64), scale_dtype=torch.bfloat16)
