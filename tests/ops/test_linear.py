"""linear, on quantized weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dsops
from dsops._core.launch import DTYPES
from dsops._quant import linear
from dsops._selftest.models import (
    check_expert_linear,
    check_linear,
    check_projections,
    check_quantized_projections,
)

SCHEMES = [("int4", True), ("int4", False), ("int8", True), ("int8", False), ("fp8", True)]


@pytest.fixture(params=["as chosen", "always the kernel"])
def path(request, monkeypatch):
    if request.param == "always the kernel":
        monkeypatch.setattr(linear, "_max_rows_for_kernel", lambda call: 10**6)


def layer(features, width, scheme, group, dtype, device, scale_dtype=torch.float32):
    # Groups differ in size, so that a scale from the wrong one shows.
    sizes = 1 + 3 * torch.rand(features, -(-width // group)).repeat_interleave(min(group, width), 1)
    weight = ((torch.randn(features, width) + 0.3) * sizes[:, :width] / 50).to(device, dtype)
    q = dsops.quantize(weight, scheme[0], group, scheme[1])
    q.scale = q.scale.to(scale_dtype)
    return q, torch.randn(features, device=device).to(dtype)


@given(
    rows=st.sampled_from([1, 2, 4, 5, 8, 9, 16, 17, 33, 70]),
    features=st.integers(8, 150),
    width=st.one_of(st.integers(9, 300), st.integers(1, 40).map(lambda n: 32 * n)),
    scheme=st.sampled_from(SCHEMES),
    group=st.sampled_from([6, 16, 32, 96, 128, 2**20]),
    scale_dtype=st.sampled_from(list(DTYPES)),
)
def test_any_shape(rows, features, width, scheme, group, scale_dtype, path, dtype, device):
    torch.manual_seed(0)
    x = torch.randn(rows, width, device=device).to(dtype)
    check_linear(x, *layer(features, width, scheme, group, dtype, device, scale_dtype))


@given(
    rows=st.sampled_from([1, 3, 8, 9, 40, 300]),
    count=st.sampled_from([1, 3, 8]),
    features=st.sampled_from([9, 32, 130]),
    width=st.sampled_from([45, 96, 288]),
    scheme=st.sampled_from(SCHEMES),
    scale_dtype=st.sampled_from(list(DTYPES)),
    is_sorted=st.booleans(),
)
def test_experts(rows, count, features, width, scheme, scale_dtype, is_sorted, dtype, device):
    """Two of the numbers that are drawn name no expert."""
    torch.manual_seed(0)
    x = torch.randn(rows, width, device=device).to(dtype)
    experts = torch.randint(-1, count + 1, (rows,), device=device)
    layers = [layer(features, width, scheme, 32, dtype, device, scale_dtype) for _ in range(count)]
    stack = torch.cat([q[None] for q, _ in layers])
    check_expert_linear(x, stack, experts.sort().values if is_sorted else experts)


@given(
    rows=st.sampled_from([1, 7, 16, 30, 64, 70]),
    features=st.sampled_from([9, 64, 202]),
    width=st.sampled_from([45, 96, 1056]),
    scheme=st.sampled_from(SCHEMES),
    scale_dtype=st.sampled_from(list(DTYPES)),
)
def test_a_gate_with_quantized_projections(
    rows, features, width, scheme, scale_dtype, dtype, device
):
    torch.manual_seed(0)
    x = torch.randn(rows, width, device=device).to(dtype)
    gate, up = (layer(features, width, scheme, 32, dtype, device, scale_dtype)[0] for _ in range(2))
    check_quantized_projections(x, gate, up)


def test_the_result_can_be_changed_in_place():
    x, q = torch.randn(2, 200, 64, requires_grad=True), dsops.quantize(torch.randn(8, 64))
    dsops.linear(x, q).mul_(2).sum().backward()
    torch.testing.assert_close(x.grad[0, 0], 2 * dsops.dequantize(q).sum(0))


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_gpu
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("rows", [7, 15, 31, 63, 95, *range(127, 320, 16), 257, 1031])
@pytest.mark.parametrize(
    ("features", "width"), [(16002, 544), (1002, 8224)], ids=["whole", "split"]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_each_tile_of_the_hopper_kernel(rows, features, width, scheme, dtype, monkeypatch):
    # With the portable kernels, more than 128 rows go to torch's product. By default that may round
    # partial sums to bf16, which the tolerance does not allow for.
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False)
    x = torch.randn(rows, width, device="cuda").to(dtype)
    q = dsops.quantize(torch.randn(features, width, device="cuda") / 50, scheme[0], 96, scheme[1])
    bias = torch.randn(features, device="cuda").to(dtype)
    check_linear(x, q, bias)
    assert torch.equal(dsops.linear(x, q, bias), dsops.linear(x, q, bias))


@needs_gpu
@pytest.mark.parametrize("rows", [5, 17, 70, 130, 257, 321])
def test_what_shared_memory_held_does_not_reach_the_result(rows):
    """A tile's rows past those of x are not copied, so here they keep the first product's NaNs."""
    q = dsops.quantize(torch.randn(17002, 1024, device="cuda") / 50, "int4", 32)
    x = torch.randn(rows, 1024, device="cuda").bfloat16()
    expected = dsops.linear(x, q)
    dsops.linear(x.new_full((1024, 1024), float("nan")), q)
    assert torch.equal(dsops.linear(x, q), expected)


@needs_gpu
@pytest.mark.parametrize("rows", [2, 256], ids=["portable", "hopper"])
def test_kernels_that_start_early_see_whole_results(rows):
    """Each op here reads what the one before it wrote, as x, as a weight or as both."""
    x = torch.randn(rows, 4096, device="cuda", dtype=torch.bfloat16)
    q = dsops.quantize(torch.randn(4096, 4096, device="cuda") / 64, "int4", 32)

    def chain(between):
        y = x
        for _ in range(20):
            y = between(dsops.linear(between(y), q))
            z = between(dsops.linear(x, between(dsops.quantize(y, "int8"))))
            y = torch.nn.functional.normalize(between(z.T @ y).float()).mul(64).to(y.dtype)
        return y

    def finished(value):
        torch.cuda.synchronize()
        return value

    expected = chain(finished)
    torch.cuda._sleep(10**8)  # so that all the launches are queued before the first runs
    assert torch.equal(chain(lambda value: value), expected)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(
    ("rows", "features", "width"),
    [
        (1, 40, 4352),
        (3, 6150, 288),
        (16, 12300, 64),
        (30, 6200, 160),
        (70, 6200, 96),
        (64, 3100, 64),
    ],
)
@pytest.mark.parametrize("group", [32, 128])
def test_each_way_to_share_out_a_block(rows, features, width, group, scheme, device, monkeypatch):
    monkeypatch.setattr(linear, "_max_rows_for_kernel", lambda call: 10**6)
    x = torch.randn(rows, width, device=device).bfloat16()
    check_linear(x, *layer(features, width, scheme, group, torch.bfloat16, device))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_an_identity_gives_the_weights(scheme, path, dtype, device):
    q, _ = layer(33, 64, scheme, 32, dtype, device)
    y, weight = dsops.linear(torch.eye(64, device=device).to(dtype), q), dsops.dequantize(q)
    limit = 2 * torch.finfo(dtype).eps * weight.abs().amax(1, keepdim=True)
    assert ((y.T - weight).abs() <= limit).all()


@given(rows=st.integers(1, 9), features=st.integers(8, 40), width=st.integers(1, 1200))
def test_a_gate_with_its_projections(rows, features, width, dtype, device):
    torch.manual_seed(0)
    x, weights = torch.randn(rows, width + 1), torch.randn(2, features, width) / width**0.5
    check_projections(x.to(device, dtype)[:, 1:], *weights.to(device, dtype))


def test_views_and_other_dtypes(path, device):
    q, bias = layer(50, 128, SCHEMES[0], 64, torch.float32, device)
    whole = torch.randn(3, 2, 400, device=device).bfloat16()
    for x in (whole[..., 128:256], whole[..., 3:131].transpose(0, 1), whole[0, 0, :256:2]):
        check_linear(x, q[5:45], bias[5:45])
        check_linear(x, q[::2])


def test_many_rows_and_features_go_in_parts(device):
    x, (q, bias) = torch.randn(6, 1024), layer(2100, 1024, SCHEMES[1], 128, torch.float32, device)
    check_linear(x.to(device), q, bias)


def test_a_nan_stays_in_its_row_or_feature(path, dtype, device):
    x, weight = torch.randn(2, 3, 96, device=device).to(dtype)
    x[1, 95] = weight[2, 0] = float("nan")
    y = dsops.linear(x, dsops.quantize(weight, "int4", 32))
    assert y.isnan().tolist() == [[False, False, True], [True] * 3, [False, False, True]]


@pytest.mark.parametrize(("rows", "features", "width"), [(0, 3, 8), (2, 0, 8), (2, 3, 0)])
def test_empty_tensors(rows, features, width, device):
    x, weight = (torch.ones(n, width, device=device) for n in (rows, features))
    bias = torch.ones(features, device=device)
    expected = torch.nn.functional.linear(x, weight, bias)
    assert torch.equal(dsops.linear(x, dsops.quantize(weight), bias), expected)


def test_autocast(device):
    x, (q, bias) = torch.randn(2, 64), layer(9, 64, SCHEMES[0], 32, torch.float32, device)
    with torch.autocast(device, torch.bfloat16):
        y = dsops.linear(x.to(device), q, bias)
    assert torch.equal(y, dsops.linear(x.to(device).bfloat16(), q, bias))


def test_the_backward_pass_keeps_no_wide_weight():
    saved, q = [], dsops.quantize(torch.randn(64, 64), "int4")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        dsops.linear(torch.randn(300, 64, requires_grad=True), q)
    assert {t.data_ptr() for t in saved} == {q.data.data_ptr(), q.scale.data_ptr()}


X, Q = torch.ones(3, 7), dsops.quantize(torch.ones(5, 7), "int4")


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("q", lambda: dsops.linear(X, torch.ones(5, 7))),
        ("q", lambda: dsops.linear(X, Q[0])),
        ("x", lambda: dsops.linear(torch.ones(3, 8), Q)),  # which takes as many bytes
        ("x", lambda: dsops.linear(X.double(), Q)),
        ("x", lambda: dsops.linear(None, Q)),
        ("bias", lambda: dsops.linear(X, Q, torch.ones(7))),
        ("q.data", lambda: dsops.linear(X, Q.to("meta"))),
    ],
)
def test_bad_input_is_named(name, call):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        call()


@needs_gpu
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(
    ("rows", "features"), [(1001, 4362), (190, 19002), (701, 15002), (601, 9002)]
)
def test_tiles_that_pass_from_block_to_block(rows, features, scheme):
    """These shapes have a last wave of few tiles. The portable kernel ignores the scratch."""
    x = torch.randn(rows, 4128, device="cuda").bfloat16()
    q = dsops.quantize(torch.randn(features, 4128, device="cuda") / 50, scheme[0], 96, scheme[1])
    bias = torch.randn(features, device="cuda").bfloat16()
    check_linear(x, q, bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = dsops.linear(x, q, bias)
    for _ in range(3):  # each replay finds the flags and sums of the one before
        x.normal_()
        graph.replay()
        assert torch.equal(replayed, dsops.linear(x, q, bias))
