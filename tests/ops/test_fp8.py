"""The casts and products of fp8 training, against float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from dsops._fp8 import casts, layers, products
from dsops._ops import reference
from dsops._selftest import fp8, outputs_and_gradients

# Rounding to e4m3 adds an error of 2.7%. A product has two of those, and dweight has four.
ONE_PRODUCT, WEIGHT_GRADIENT = 0.045, 0.06


@pytest.fixture
def fp8_device(device):
    try:
        products.check_device(torch.empty(0, device=device))
    except RuntimeError as error:
        pytest.skip(str(error))
    return device


def error_of(actual, exact):
    return float((actual.detach().double() - exact.detach()).norm() / exact.detach().norm())


def errors_of(function, exact_function, *args):
    exact = outputs_and_gradients(exact_function, tuple(arg.double() for arg in args))
    actual = outputs_and_gradients(function, args)
    assert [x.dtype for x in actual] == [args[0].dtype] * len(exact)
    return [error_of(*pair) for pair in zip(actual, exact, strict=True)]


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
@settings(max_examples=25)
@given(
    rows=st.integers(1, 300),
    multiples=st.integers(1, 20),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_the_casts_at_any_size(device, rows, multiples, dtype):
    a, b, c = torch.randn(3, rows, 16 * multiples, device=device).to(dtype)
    fp8.check_transpose_pair(a, b[:, :16])
    fp8.check_transpose_weights(a, None)
    fp8.check_transpose_weights(*(x[:21].repeat(16, 1) for x in (a, b)))
    fp8.check_gate_backward(*(x[:9].bfloat16() for x in (a, b, c)))


@pytest.mark.parametrize("width", [8192, 16400, 40016])
def test_gates_wider_than_a_block_holds(width, device):
    fp8.check_gate_backward(*torch.randn(3, 3, width, device=device).bfloat16())


def test_a_weight_may_start_anywhere(device):
    flat = torch.randn(2 * 32 * 48 + 3, device=device).bfloat16()
    fp8.check_transpose_weights(*flat[3:].view(2, 32, 48))


def test_other_widths_are_refused(device):
    x = torch.randn(4, 24, device=device)
    with pytest.raises(ValueError, match="24 columns; expected a multiple of 16"):
        casts.transpose_pair(casts.cast(x), casts.cast(x))


@pytest.mark.parametrize("rows", [(1, 301), (4, 64)], ids=str)
def test_linear(rows, dtype, fp8_device):
    x, weight, bias = (
        torch.randn(size, device=fp8_device).to(dtype) for size in ((*rows, 144), (80, 144), 80)
    )
    y, dx, dweight, dbias = errors_of(layers.linear, functional.linear, x, weight, bias)
    assert max(y, dx) < ONE_PRODUCT and dweight < WEIGHT_GRADIENT and dbias < 0.005


@pytest.mark.parametrize("gate_name", ["swiglu", "geglu, tanh"])
def test_a_norm_and_an_mlp(gate_name, dtype, fp8_device):
    def ours(x, residual, norm_weight, *weights):
        return layers.add_norm_and_mlp(x, residual, norm_weight, 1e-6, weights, gate_name)

    def exact(x, residual, norm_weight, gate, up, down):
        normalized, total = reference.add_rms_norm(x, residual, norm_weight)
        gated = reference.swiglu if gate_name == "swiglu" else reference.geglu
        return total + gated(normalized @ gate.T, normalized @ up.T) @ down.T

    def rand(*size, deviation=1.0):
        return (torch.randn(size, device=fp8_device) * deviation).to(dtype)

    inputs = (rand(3, 67, 96, deviation=0.01), rand(3, 67, 96, deviation=0.01), rand(96))
    weights = (rand(*size, deviation=0.1) for size in ((160, 96), (160, 96), (96, 160)))
    assert max(errors_of(ours, exact, *inputs, *weights)) < 0.09  # of three products in a row


def test_a_token_with_huge_activations_costs_the_others_nothing(fp8_device):
    """Language models have such tokens. One scale for the matrix would flush the rest to zero."""
    x, dy = torch.randn(2, 256, 64, device=fp8_device)
    x[0, 5] = 1e6
    weight = torch.randn(64, 64, device=fp8_device, requires_grad=True)
    y = layers.linear(x, weight, None)
    y.backward(dy)
    assert error_of(y[1:], x[1:].double() @ weight.double().T) < ONE_PRODUCT
    exact = dy.double().T @ x.double()
    assert error_of(weight.grad[:, 6:], exact[:, 6:]) < 0.1


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_gradients_of_any_size(size, fp8_device):
    x, dy = torch.randn(2, 256, 64, device=fp8_device)
    dy[::2] = 0  # as for tokens with no label
    gradient = products.weight_gradient(casts.cast(dy * size), casts.cast(x))
    assert error_of(gradient, dy.double().T @ x.double() * size) < WEIGHT_GRADIENT
    assert not products.weight_gradient(casts.cast(0 * dy), casts.cast(x)).any()


def test_a_long_sum_of_like_terms_has_no_bias(fp8_device):
    x, dy = torch.rand(2, 2**16, 32, device=fp8_device)
    gradient = products.weight_gradient(casts.cast(dy), casts.cast(x))
    assert error_of(gradient, dy.double().T @ x.double()) < 0.006


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_an_overflow_reaches_every_gradient(bad, fp8_device):
    """A GradScaler looks for it there."""
    shapes = ((48, 32), (64, 32), (64, 32), (32, 64))
    leaves = [torch.randn(shape, device=fp8_device, requires_grad=True) for shape in shapes]
    dy = torch.randn(48, 32, device=fp8_device)
    dy[7, 3] = bad
    layers.gated_mlp(leaves[0], leaves[1:], "swiglu").backward(dy)
    assert not any(leaf.grad.isfinite().all() for leaf in leaves)
