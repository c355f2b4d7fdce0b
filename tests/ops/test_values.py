"""Transformer ops against their references, and at the edges of their domains."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dsops
from dsops import _selftest
from dsops._ops import reference
from dsops._selftest import TOLERANCE, cases, check_op, outputs_and_gradients

LABELS = list(cases((1, 1, 1, 4), torch.float32, "cpu"))
# Either side of each change of kernel: a chunk, a warp, a block, and what registers can hold.
WIDTHS = [1, 7, 8, 33, 264, 769, 1024, 1032, 5120, 8200, 32768, 32776, 50257, 262152]


@pytest.mark.parametrize("width", WIDTHS)
def test_every_op_matches_its_reference(width, dtype, device):
    for name, args in cases((2, 3, 2, width), dtype, device).values():
        if width > 1 or "norm" not in name:  # there the true gradient is all rounding error
            check_op(name, args)


@given(
    label=st.sampled_from(LABELS),
    shape=st.tuples(st.integers(1, 4), st.integers(1, 9), st.integers(1, 40), st.integers(5, 300)),
)
def test_any_shape(label, shape, dtype, device):
    torch.manual_seed(0)
    check_op(*cases(shape, dtype, device)[label])


@pytest.mark.parametrize("width", [72, 77, 1001, 2051, 4096, 8200, 16387])
def test_norm_gradients_over_more_rows_than_partial_sums(width, dtype, device):
    rows = 3_000_000 // width
    check_op(*cases((1, 1, rows, width), dtype, device)["add_layer_norm"])


def test_norm_gradients_are_deterministic(device):
    name, args = cases((1, 9, 333, 520), torch.float32, device)["layer_norm"]
    first, second = (outputs_and_gradients(getattr(dsops, name), args) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("shape", [(0, 2, 2, 8), (2, 0, 2, 8), (2, 2, 2, 0)])
def test_empty_tensors(shape, device):
    for name, args in cases(shape, torch.float32, device).values():
        y, *others = outputs_and_gradients(getattr(dsops, name), args)
        assert y.shape == args[0].shape
        assert not any(other.any() for other in others)


def test_layer_norm_of_a_constant_row_is_the_bias(device):
    x, bias = torch.full((3, 771), 1234.567, device=device), torch.randn(771, device=device)
    assert torch.equal(dsops.layer_norm(x, None, bias), bias.expand_as(x))


def test_layer_norm_keeps_its_precision_far_from_zero(device):
    x = torch.randn(4, 4096, device=device) + 1e4
    expected = reference.layer_norm(x.double(), None).float()
    torch.testing.assert_close(dsops.layer_norm(x, None), expected, rtol=0, atol=1e-3)


def test_half_precision_sums_do_not_overflow(device):
    x = torch.full((2, 4096), 60000.0, dtype=torch.float16, device=device)
    assert torch.equal(dsops.rms_norm(x, None), torch.ones_like(x))


def test_fused_norm_equals_adding_first(dtype, device):
    _, (x, residual, weight, bias) = cases((1, 2, 3, 520), dtype, device)["add_layer_norm"]
    y, total = dsops.add_layer_norm(x, residual, weight, bias)
    assert torch.equal(total, x + residual)
    assert torch.equal(y, dsops.layer_norm(total, weight, bias))


@pytest.mark.parametrize("hidden", [False, -math.inf])
def test_a_fully_masked_row_is_zero_both_ways(hidden, dtype, device):
    x = torch.randn(3, 40, device=device).to(dtype)
    mask = torch.ones_like(x, dtype=torch.bool if hidden is False else dtype)
    mask[1] = hidden
    for result in outputs_and_gradients(dsops.softmax, (x, 1.0, mask)):
        assert not result[1].any()
        assert result[0].any()


@pytest.mark.parametrize(
    ("shape", "mask_shape"),
    [
        ((9,), (9,)),
        ((4, 9), ()),
        ((4, 9), (4, 1)),
        ((2, 3, 4, 16), (2, 1, 4, 16)),
        ((2, 3, 4, 16), (1, 3, 1, 16)),
        ((2,) * 8 + (9,), (2, 1) * 4 + (1,)),
        ((2, 3, 2, 3, 4, 9), (2, 1, 2, 1, 4, 9)),
    ],
)
def test_masks_broadcast(shape, mask_shape, device):
    x, mask = torch.randn(shape, device=device), torch.randn(mask_shape, device=device)
    check_op("softmax", (x, 0.7, mask > -1, len(shape) > 1))
    check_op("softmax", (x, -0.7, mask))


@pytest.mark.parametrize("shape", [(2, 70, 70), (2, 64, 64), (2, 5, 40), (2, 40, 5)])
def test_causal_softmax_is_attentions_and_ignores_the_masked_half(shape, device):
    x = torch.randn(shape, device=device)
    visible = torch.ones(shape[1:], dtype=torch.bool, device=device).tril()
    y = dsops.softmax(x.masked_fill(~visible, math.nan), 0.3, causal=True)
    torch.testing.assert_close(y, (x * 0.3).masked_fill(~visible, -math.inf).softmax(-1))


@pytest.mark.parametrize("shape", [(2, 1, 40), (2, 5, 40), (2, 9, 9), (2, 40, 8)])
def test_a_causal_mask_from_the_last_key_continues_a_cache(shape, device):
    (_, queries, keys), x = shape, torch.randn(shape, device=device)
    y, shared = dsops.softmax(x, causal=True, align="last"), min(queries, keys)
    square = torch.cat([x.new_zeros(2, keys - shared, keys), x[:, -shared:]], 1)
    assert torch.equal(y[:, -shared:], dsops.softmax(square, causal=True)[:, -shared:])
    assert not y[:, :-shared].any()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("batch", [(), (1,), (3,)])
def test_every_form_of_rotary_is_the_plain_one(batch, interleaved, dtype, device):
    x = torch.randn(3, 5, 6, 48, device=device).to(dtype)
    tables, positions = (
        torch.randn(2, 9, 16, device=device),
        torch.randint(9, (*batch, 5), device=device),
    )
    by_sequence = [
        dsops.rotary(sequence[None], *tables[:, rows], interleaved)
        for sequence, rows in zip(x, positions.expand(3, 5), strict=True)
    ]
    expected = torch.cat(by_sequence)
    assert torch.equal(dsops.rotary(x, *tables[:, positions], interleaved), expected)
    q, k = x.transpose(1, 2).split([4, 2], 1)
    both = dsops.rotary_qk(q, k, *tables, interleaved, positions, heads_first=True)
    assert torch.equal(torch.cat(both, 1).transpose(1, 2), expected)
    assert torch.equal(
        dsops.rotary_qk(q[:, :0], k, *tables, interleaved, positions, True)[1], both[1]
    )


@pytest.mark.parametrize("position", [-1, 9, 2**40])
def test_a_position_beyond_the_tables_gives_nan_and_reads_nothing(position, device):
    x, tables = torch.randn(1, 3, 2, 24, device=device), torch.randn(2, 9, 8, device=device)
    y = dsops.rotary(x, *tables, positions=torch.tensor([0, position, 8], device=device))
    assert y.isnan().sum(-1).tolist() == [[[0, 0], [16, 16], [0, 0]]]


def test_fp32_weights_keep_their_bits(device):
    """bf16 would round these weights to 0, before or after the offset."""
    x = torch.randn(700, 64, device=device).bfloat16()
    weight = torch.full((64,), 2**-10 - 1, device=device)
    y, _, dweight = outputs_and_gradients(dsops.rms_norm, (x, weight, 1e-6, 1.0))
    assert torch.equal(y * 2**10, dsops.rms_norm(x, None))
    exact = outputs_and_gradients(reference.rms_norm, (x.double(), weight.double(), 1e-6, 1.0))
    torch.testing.assert_close(dweight, exact[2].float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("width", [64, 40001])
def test_softmax_of_huge_values(width, device):
    x = torch.randn(4, width, device=device) * 1e30
    assert torch.equal(dsops.softmax(x, 0.3), (x == x.amax(-1, keepdim=True)).float())


def test_fp32_tables_serve_half_precision_input(dtype, device):
    x = torch.randn(2, 5, 3, 48, device=device).to(dtype)
    check_op("rotary", (x, *torch.randn(2, 5, 16, device=device)))
    check_op("softmax", (x, 1.0, torch.randn(3, 48, device=device)))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("op", [dsops.softmax, lambda x: dsops.layer_norm(x, None)])
def test_a_nan_or_infinity_spoils_its_row_and_no_other(op, bad, dtype, device):
    x = torch.randn(3, 77, device=device).to(dtype)
    x[1, 5] = bad
    assert op(x).isnan().sum(-1).tolist() == [0, 77, 0]


@pytest.mark.parametrize("name", ["tanh", "none", "swiglu"])
def test_activations_over_their_whole_range(name, device):
    x = torch.cat([torch.linspace(-120, 120, 48001), torch.tensor([-1e30, 1e30, 1e-30, math.nan])])

    def run(module, x):
        if name == "swiglu":
            return outputs_and_gradients(lambda x: module.swiglu(x, torch.ones_like(x)), (x,))
        return outputs_and_gradients(module.bias_gelu, (x, None, name))

    for got, exact in zip(
        run(dsops, x.to(device)), run(reference, x.double().to(device)), strict=True
    ):
        torch.testing.assert_close(got.double(), exact, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_half_precision_value_converts_and_rounds_as_in_torch(half, device):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(half).to(device)
    for other in (torch.zeros_like(x), x.roll(1), x[torch.randperm(len(x))]):
        expected = (x.float() + other.float()).to(half)
        actual = dsops.bias_dropout_add(x, None, other, 0)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("p", [0.0, 0.001, 0.25, 0.9, 1.0])
def test_dropout_drops_its_share(p, device):
    x = torch.ones(1000, 1001, device=device)
    y = dsops.bias_dropout_add(x, None, torch.zeros_like(x), p)
    assert abs((y == 0).float().mean() - p) <= 5 * math.sqrt(p * (1 - p) / x.numel())
    assert y.max().item() == pytest.approx(1 / (1 - p) if p < 1 else 0)


def test_philox_gives_its_published_answer():
    zero = torch.zeros(1, dtype=torch.int64)
    assert reference.philox(zero, zero).tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ]


def test_the_comparison_can_fail(monkeypatch, dtype):
    real = dsops.swiglu
    monkeypatch.setattr(dsops, "swiglu", lambda *args: real(*args) * (1 + 3 * TOLERANCE[dtype]))
    with pytest.raises(AssertionError):
        check_op(*cases((1, 2, 3, 40), dtype, "cpu")["swiglu"])


def zeroed_tail(y):
    return torch.cat([y[..., :-1], y[..., -1:] * 0], -1)


def one_wrong_row(y):
    rows = y.flatten(0, -2)
    return torch.cat([rows[:-1], rows[:1]]).view_as(y)


def small_values_zeroed(y):
    return y * (y.abs() > y.abs().flatten().float().quantile(0.65))


SABOTAGES = {
    "zeroed tail": zeroed_tail,
    "dropped scale": lambda y: y * 1.1,
    "swapped pair": lambda y: y[..., [1, 0, *range(2, y.shape[-1])]],
    "one wrong row": one_wrong_row,
    "small values zeroed": small_values_zeroed,
}


@pytest.mark.parametrize("sabotage", SABOTAGES)
@pytest.mark.parametrize("name", ["layer_norm", "softmax", "swiglu", "bias_gelu", "rotary"])
def test_the_selftest_catches_a_sabotaged_op(name, sabotage, monkeypatch):
    real = getattr(dsops, name)

    def sabotaged(*args):  # in the forward pass alone
        y = real(*args)
        return y + (SABOTAGES[sabotage](y) - y).detach()

    monkeypatch.setattr(dsops, name, sabotaged)
    op_checks = [check for label, check in _selftest.checks("cpu") if label.startswith(f"{name},")]
    unmasked = [check for check in op_checks if name != "softmax" or len(check.args[1]) < 3]
    assert len(unmasked) >= 6
    for check in unmasked:
        with pytest.raises(AssertionError):
            check()


@pytest.mark.parametrize("ends", [(3000.0, 3000.0), (3000.0, 0.0), (-3000.0, 3000.0)])
def test_norm_gradients_with_outliers_at_the_ends_of_a_row(ends, dtype, device):
    name, (x, *rest) = cases((1, 1, 5, 8192), dtype, device)["layer_norm"]
    x[..., 0], x[..., -1] = ends
    check_op(name, (x, *rest))
