"""Checks of the norms, softmax, activations, dropout and rotary embedding."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import dsops
from dsops._ops import reference
from dsops._ops.pointwise import ELEMENTWISE_OPS
from dsops._selftest.compare import (
    TOLERANCE,
    Check,
    assert_within,
    max_magnitude,
    outputs_and_gradients,
    smallest_accurate,
    to_float64,
)

Case = tuple[str, tuple[Any, ...]]  # the name of a function of dsops, and its arguments


def cases(shape: tuple[int, int, int, int], dtype: torch.dtype, device: str) -> dict[str, Case]:
    """Each way to call each transformer op, by its label, on random input of this shape."""

    def rand(*size: int) -> Tensor:
        return torch.randn(size, device=device).to(dtype)

    batch, seq, heads, width = shape
    pairs = width // 2
    x, other = rand(*shape), rand(*shape)
    weight, bias = rand(width), rand(width)
    cos_table, sin_table = rand(2, seq + 3, pairs)
    positions = torch.randint(seq + 3, (batch, seq), device=device)
    # Views, as from fused projections. q and k have their heads first, and differ in their number.
    fused_qk = rand(batch, seq, 2 * heads + 1, width).transpose(1, 2)[:, 1:]
    q, k = fused_qk.tensor_split([heads + 1], 1)
    left, right = rand(batch, seq, heads, 2 * width).tensor_split(2, -1)
    transposed = right.transpose(0, 1).contiguous().transpose(0, 1)
    fp32_weight, fp32_bias = torch.randn(2, width, device=device)
    return {
        **{name: (name, (x, other)[:count]) for name, count in ELEMENTWISE_OPS.items()},
        "layer_norm": ("layer_norm", (x, weight, bias)),
        "layer_norm, bare": ("layer_norm", (x, None, None, 0.1)),
        "rms_norm": ("rms_norm", (x, weight)),
        "add_layer_norm": ("add_layer_norm", (x, other, weight, bias)),
        "add_rms_norm": ("add_rms_norm", (x, other, weight)),
        "rms_norm, 1 + w": ("rms_norm", (x, weight, 1e-6, 1.0)),
        "add_layer_norm, fp32 weights, views": (
            "add_layer_norm",
            (left, transposed, fp32_weight, fp32_bias),
        ),
        "softmax": ("softmax", (x,)),
        "softmax, causal": ("softmax", (x, 0.5, None, True)),
        "softmax, causal from the last key": ("softmax", (left, 0.5, None, True, "last")),
        "softmax, boolean mask": ("softmax", (x, 2.0, rand(batch, 1, 1, width) > -0.5)),
        "softmax, added mask": ("softmax", (x, 0.5, rand(heads, width))),
        "bias_gelu, tanh": ("bias_gelu", (x, bias)),
        "bias_gelu, exact": ("bias_gelu", (x, bias, "none")),
        "bias_gelu, fp32 bias, a view": ("bias_gelu", (right, torch.randn(width, device=device))),
        "geglu, exact, views": ("geglu", (left, right, "none")),
        "rotary": ("rotary", (x, rand(seq, pairs), rand(seq, pairs))),
        "rotary, interleaved": ("rotary", (x, rand(seq, width // 4), rand(seq, width // 4), True)),
        "rotary, by sequence": ("rotary", (left, *rand(2, batch, seq, pairs))),
        "rotary_qk, positions, heads first": (
            "rotary_qk",
            (q, k, cos_table, sin_table, False, positions, True),
        ),
        "bias_dropout_add": ("bias_dropout_add", (x, bias, other, 0.3)),
        "bias_dropout_add, eval": ("bias_dropout_add", (x, bias, other, 0.3, False)),
    }


def _softmax_gradient_floor(args: tuple[Any, ...], y: Tensor, gradient: Tensor) -> Tensor:
    """The gradient is y * (dy - the mean of dy), and is computed from a rounded y."""
    scale = max(abs(args[1]), 1.0) if len(args) > 1 else 1.0
    term_size = (y.detach() + smallest_accurate(args[0].dtype)) * scale
    # Where y is near 1 the gradient is small, but the error from rounding y is not.
    return torch.maximum((4 * term_size).clamp(max=max_magnitude(gradient)), 0.4 * term_size)


def _size_floor(name: str, args: tuple[Any, ...], results: list[Tensor], index: int) -> Any:
    """A value of a result that is smaller than this is allowed the error of one this large.

    It is the size of the terms that may cancel in the value and still leave their error.
    """
    x, result = args[0], results[index]
    has_row_for_each_row = result.shape == x.shape or (
        name == "rotary_qk" and result.dim() == x.dim()
    )
    if not has_row_for_each_row:  # a parameter's gradient, which is a sum over the rows
        return max(max_magnitude(tensor) for tensor in results)
    if name != "softmax":  # the terms are added in fp32
        return max_magnitude(result) * TOLERANCE[torch.float32] / TOLERANCE[x.dtype]
    if index == 0:
        return smallest_accurate(x.dtype)
    return _softmax_gradient_floor(args, results[0], result)


def check_op(name: str, args: tuple[Any, ...]) -> None:
    """Raises AssertionError unless an op's outputs and gradients match the float64 reference."""
    dtype = args[0].dtype
    exact_args = [to_float64(arg) for arg in args]
    if name.startswith("add_"):  # these normalize the rounded sum, so the reference must too
        rounded_sum = (args[0].float() + args[1].float()).to(dtype)
        exact_args[0] = rounded_sum - exact_args[1]
    results = outputs_and_gradients(getattr(dsops, name), args)
    exact_results = outputs_and_gradients(getattr(reference, name), tuple(exact_args))
    for index, (actual, exact) in enumerate(zip(results, exact_results, strict=True)):
        size = exact.abs().clamp(min=_size_floor(name, args, exact_results, index))
        assert_within(index, actual, exact, TOLERANCE[dtype] * size)


def checks(width: int, dtype: torch.dtype, device: str) -> Iterator[Check]:
    for label, (name, args) in cases((2, 3, 5, width), dtype, device).items():
        yield label, functools.partial(check_op, name, args)
