import copy
import dataclasses
import io
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

import dsops
from dsops._selftest import check_fused, check_quantizer

formats = pytest.mark.parametrize("format", ["int8", "int4"])
schemes = pytest.mark.parametrize(
    ("format", "symmetric"),
    [("int8", True), ("int8", False), ("int4", True), ("int4", False), ("fp8", True)],
)
needs_fp8 = pytest.mark.skipif(not hasattr(torch, "float8_e4m3fn"), reason="this torch has no fp8")


@schemes
@pytest.mark.parametrize("stochastic", [False, True])
def test_matches_the_reference_bit_for_bit(format, symmetric, stochastic, dtype, device):
    sizes = [(1, 128), (7, 2), (256, 128), (264, 128), (769, 128), (769, 769), (4096, 2048)]
    for width, group in [*sizes, (40000, 40000), (70001, 50000)]:
        x = torch.randn(5, width, device=device).to(dtype)
        check_quantizer(x, format, group, symmetric, stochastic)


@given(
    shape=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    format=st.sampled_from(["int8", "int4"]),
    group=st.integers(1, 80),
    symmetric=st.booleans(),
    size=st.sampled_from([1e-30, 1e-3, 1.0, 1e4, 1e30]),
    centre=st.sampled_from([0.0, -3.0, 1000.0]),
)
def test_error_is_at_most_half_a_step(shape, format, group, symmetric, size, centre, device):
    torch.manual_seed(0)
    group += group % 2 if format == "int4" else 0
    x = (torch.randn(shape, device=device) + centre) * size
    check_quantizer(x, format, group, symmetric)
    q = dsops.quantize(x, format, group, symmetric)
    step = q.scale.repeat_interleave(group, -1)[..., : shape[-1]]
    assert ((dsops.dequantize(q) - x).abs() <= step * 0.5001 + x.abs() * 3e-7).all()


def test_the_documented_layout(device):
    x = torch.tensor([[7.0, -7.0, 1.0, -1.4, 14.0]], device=device)
    q = dsops.quantize(x, "int4", group_size=4)
    assert q.data.dtype == torch.uint8
    assert q.data.tolist() == [[0x97, 0xF1, 0x07]]
    assert (q.scale.tolist(), q.offset) == ([[1.0, 2.0]], None)

    q = dsops.quantize(torch.tensor([0.0, 255.0, 2.5, 3.5], device=device), symmetric=False)
    assert q.data.dtype == torch.int8
    assert q.data.tolist() == [-128, 127, -126, -124]  # ties go to even
    assert (q.scale.tolist(), q.offset.tolist()) == ([1.0], [128.0])


@schemes
def test_zero_and_subnormal_groups_give_zeros(format, symmetric, device):
    x = torch.tensor([[0.0] * 8, [0.0, 1e-41] * 4], device=device)
    q = dsops.quantize(x, format, 8, symmetric, stochastic=True)
    assert not q.data.any()
    assert not dsops.dequantize(q).any()


@formats
def test_a_constant_group_is_exact_when_asymmetric(format, dtype, device):
    x = torch.full((2, 16), -3.3, dtype=dtype, device=device)
    assert torch.equal(dsops.dequantize(dsops.quantize(x, format, symmetric=False)), x)


@schemes
def test_the_widest_range_comes_back(format, symmetric, dtype, device):
    top = min(torch.finfo(dtype).max, 3e38)  # the documented limit
    x = torch.tensor([top, -top, 0, 1], dtype=dtype, device=device)
    y = dsops.dequantize(dsops.quantize(x, format, symmetric=symmetric))
    torch.testing.assert_close(y[:2], x[:2])


@schemes
@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf])
def test_a_nan_or_infinity_spoils_its_group_and_no_other(bad, format, symmetric, dtype, device):
    x = torch.randn(3 * 128, device=device).to(dtype)
    x[200] = bad
    y = dsops.dequantize(dsops.quantize(x, format, 128, symmetric))
    assert y.view(3, 128).isnan().sum(-1).tolist() == [0, 128, 0]


@formats
def test_stochastic_rounding_is_unbiased_and_keeps_exact_values(format, device):
    top = 127.0 if format == "int8" else 7.0
    row = torch.tensor([top, -top, 3.0, 0.0, 0.3, -2.9, 5.5, top - 0.01], device=device)
    y = dsops.dequantize(dsops.quantize(row.expand(200_000, 8), format, stochastic=True))
    assert (y[:, :4] == row[:4]).all()
    assert (y - row).abs().max() < 1
    torch.testing.assert_close(y.double().mean(0), row.double(), rtol=0, atol=0.005)


def test_stochastic_fp8_is_unbiased_and_keeps_exact_values(device):
    row = torch.tensor([448.0, -448.0, 3.0, 0.0, 0.003, -2.9, 17.5, 447.0], device=device)
    y = dsops.dequantize(dsops.quantize(row.expand(200_000, 8), "fp8", stochastic=True))
    assert (y[:, :4] == row[:4]).all()
    assert [len(column.unique()) for column in y.T[4:]] == [2] * 4
    torch.testing.assert_close(y.double().mean(0), row.double(), rtol=0.004, atol=0)


@needs_fp8
@pytest.mark.parametrize("top", [448.0, 3.0, 0.0137, 60000.0])
def test_fp8_codes_are_torchs_cast(top, dtype, device):
    """Every fp16 or bf16 value up to `top`, which holds every tie; for fp32, their neighbours."""
    half = torch.float16 if dtype == torch.float32 else dtype
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(half).to(device, dtype)
    x = torch.cat([x, x * (1 + 2**-23), x * (1 - 2**-23)])
    x = x[x.abs() <= top]
    q = dsops.quantize(x, "fp8", len(x))
    cast = (x.float() / q.scale).to(torch.float8_e4m3fn)
    assert torch.equal(q.data, cast.view(torch.uint8))
    assert torch.equal(dsops.dequantize(q), (cast.float() * q.scale).to(dtype))


@needs_fp8
def test_every_fp8_code_decodes_as_in_torch(device):
    q = dsops.quantize(torch.full((256,), 448.0, device=device), "fp8")
    q.data = torch.arange(256, device=device).to(torch.uint8)
    expected = q.data.view(torch.float8_e4m3fn).float()
    torch.testing.assert_close(dsops.dequantize(q), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
def test_fused_producers_match_the_reference(format, dtype, device):
    sizes = [(7, 2), (64, 8), (264, 128), (769, 128), (1024, 96), (4096, 128), (5120, 256)]
    for width, group in [*sizes, (4096, 2048), (8192, 8192), (40000, 128), (70001, 70001)]:
        x, other = torch.randn(2, 5, width, device=device).to(dtype)
        check_fused("swiglu_quantize", x, other, format, group)
        for weight in (other[0], None):
            check_fused("add_rms_norm_quantize", x, other, weight, 1e-3, format, group)


@given(
    rows=st.integers(1, 40),
    width=st.integers(1, 300),
    group=st.integers(1, 80),
    by=st.sampled_from([1, 8]),
)
def test_fused_producers_at_any_shape(rows, width, group, by, device):
    torch.manual_seed(0)
    x, other = torch.randn(2, rows, width * by, device=device)
    check_fused("swiglu_quantize", x, other, "int8", group * by)
    check_fused("add_rms_norm_quantize", x, other, other[0], 1e-6, "fp8", group * by)


@pytest.mark.parametrize("width", [256, 259])
def test_a_nan_spoils_a_fused_norms_row_and_a_fused_swiglus_group(width, device):
    x = torch.randn(3, width, device=device)
    x[1, 5] = math.nan
    fused = dsops.add_rms_norm_quantize(x, x, None)[0], dsops.swiglu_quantize(x, x)
    spoilt = [dsops.dequantize(q).isnan().sum(-1).tolist() for q in fused]
    assert spoilt == [[0, width, 0], [0, 128, 0]]


@pytest.mark.parametrize("shape", [(0,), (0, 5), (5, 0)])
def test_empty_tensors(shape, device):
    x = torch.ones(shape, device=device)
    fused = dsops.swiglu_quantize(x, x), dsops.add_rms_norm_quantize(x, x, None)[0]
    for q in (dsops.quantize(x, "int4"), *fused):
        assert dsops.dequantize(q).shape == shape


def test_gradients_are_refused():
    x = torch.randn(8, requires_grad=True)
    with pytest.raises(ValueError, match=r"x requires a gradient.*x\.detach"):
        dsops.quantize(x)
    with pytest.raises(ValueError, match=r"^up requires a gradient"):
        dsops.swiglu_quantize(x.detach(), x)
    with pytest.raises(ValueError, match=r"^weight requires a gradient"):
        dsops.add_rms_norm_quantize(x.detach(), x.detach(), x)
    with torch.no_grad():
        assert not dsops.dequantize(dsops.quantize(x)).requires_grad


@schemes
def test_survives_torch_save_and_a_change_of_device(format, symmetric, dtype, device):
    q = dsops.quantize(torch.randn(3, 77, device=device).to(dtype), format, 32, symmetric)
    file = io.BytesIO()
    torch.save({"weight": q}, file)
    file.seek(0)
    loaded = torch.load(file, map_location="cpu")["weight"]
    assert torch.equal(dsops.dequantize(loaded), dsops.dequantize(q).cpu())
    assert torch.equal(dsops.dequantize(loaded.to(device)), dsops.dequantize(q))


def test_a_file_in_stored_version_1_still_opens():
    stored = torch.load(Path(__file__).parent / "data" / "quantized_v1.pt")
    assert len(stored) == 4
    for q, expected in stored:
        assert torch.equal(dsops.dequantize(q), expected)


def test_a_newer_stored_version_is_refused():
    q = dsops.quantize(torch.ones(4))
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        q.__setstate__({**q.__getstate__(), "version": 3})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"shape": (4, 999)}, "q.data"),
        ({"format": "int4"}, "q.data"),
        ({"format": "int3"}, "q.format"),
        ({"group_size": 8}, "q.scale"),
        ({"offset": torch.ones(1)}, "q.offset"),
        ({"dtype": torch.int32}, "q.dtype"),
    ],
)
def test_inconsistent_fields_never_reach_the_kernel(change, named):
    q = dataclasses.replace(dsops.quantize(torch.randn(4, 64), group_size=32), **change)
    with pytest.raises((TypeError, ValueError), match=f"^{named} "):
        dsops.dequantize(q)


@pytest.mark.parametrize(
    "index",
    [1, slice(1, None), (0, [2, 0]), (None, 1), (..., 1, slice(None)), torch.tensor([True, False])],
    ids=str,
)
def test_indexing_the_leading_dimensions(index, device):
    q = dsops.quantize(torch.randn(2, 3, 21, device=device), "int4", 8, symmetric=False)
    assert torch.equal(dsops.dequantize(q[index]), dsops.dequantize(q)[index])
    assert q[index].device == q.data.device


@pytest.mark.parametrize("index", [(0, 0, 0), (..., 0), (..., slice(4)), (..., None)], ids=str)
def test_the_last_dimension_cannot_be_indexed(index):
    with pytest.raises(IndexError):
        dsops.quantize(torch.randn(2, 3, 16), "int8", 8)[index]


def test_cat_and_pytrees(device):
    x = torch.randn(5, 3, 21, device=device)
    q = dsops.quantize(x, "int4", 8)
    for same in (torch.cat([q[:2], q[2:]]), torch.cat([q[:, :1], q[:, 1:]], dim=-2)):
        assert torch.equal(dsops.dequantize(same), dsops.dequantize(q))
    flipped = tree_map(lambda part: part.flip(0), {"weight": q})["weight"]
    assert torch.equal(dsops.dequantize(flipped), dsops.dequantize(q).flip(0))
    with pytest.raises(ValueError, match=r"^dim "):
        torch.cat([q, q], 2)
    with pytest.raises(ValueError, match=r"^tensors differ"):
        torch.cat([q, dsops.quantize(x, "int4", 8, symmetric=False)])


def holder(seed, device, symmetric=False):
    torch.manual_seed(seed)
    module = torch.nn.Linear(2, 2, device=device)
    module.register_buffer(
        "q", dsops.quantize(torch.randn(5, 33, device=device), "int4", 8, symmetric)
    )
    return torch.nn.Sequential(module)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="older modules hold only real tensors")
def test_a_module_holds_one_as_a_buffer(device):
    model, other = holder(0, device), holder(1, device)
    other.load_state_dict(model.state_dict())
    assert torch.equal(dsops.dequantize(other[0].q), dsops.dequantize(model[0].q))
    assert dsops.dequantize(copy.deepcopy(other).half()[0].q).dtype == torch.float16
    on_meta = other.to("meta")
    assert on_meta[0].q.device.type == "meta"
    on_meta.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(dsops.dequantize(on_meta[0].q), dsops.dequantize(model[0].q))
    with pytest.raises(RuntimeError, match="asymmetric int4, in groups of 8; expected"):
        holder(1, device, symmetric=True).load_state_dict(model.state_dict())


def test_safetensors_round_trip(dtype, device, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    x = torch.randn(4, 3, 33, device=device).to(dtype)
    state = {
        "plain": x,
        "a.b": dsops.quantize(x, "int4", 8, False)[::2],
        "c": dsops.quantize(x[0, 0], "fp8"),
    }
    files.save_file(dsops.flatten_state_dict(state), tmp_path / "file")
    flat = files.load_file(tmp_path / "file", device)
    loaded = dsops.unflatten_state_dict(flat)
    assert loaded.keys() == state.keys()
    for name in ("a.b", "c"):
        torch.testing.assert_close(
            dsops.dequantize(loaded[name]), dsops.dequantize(state[name]), rtol=0, atol=0
        )
    for part in ("data", "scale", "offset"):
        with pytest.raises(ValueError, match=f"^state lacks 'a.b.{part}'"):
            dsops.unflatten_state_dict({k: v for k, v in flat.items() if k != f"a.b.{part}"})
    with pytest.raises(ValueError, match=r"^state has 'c\.scale'"):
        dsops.flatten_state_dict({**state, "c.scale": x})


def test_a_flat_state_dict_of_version_1_opens():
    flat = {
        "w.data": torch.tensor([[0x21, 0x0F]], dtype=torch.uint8),
        "w.scale": torch.tensor([[0.5, 2.0]]),
        "w.dsops_layout": torch.tensor([1, 1, 2, 0, 2, 1, 3]),
    }
    x = dsops.dequantize(dsops.unflatten_state_dict(flat)["w"])
    assert (x.tolist(), x.dtype) == ([[0.5, 1.0, -2.0]], torch.bfloat16)
    flat["w.dsops_layout"][0] = 3
    with pytest.raises(ValueError, match="Upgrade dsops"):
        dsops.unflatten_state_dict(flat)
