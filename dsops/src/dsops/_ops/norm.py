"""Layer norm and RMS norm. They share a kernel, which subtracts the mean if `center` is set."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core import checks
from dsops._core.declare import (
    Call,
    Gradient,
    Gradients,
    Input,
    Op,
    Option,
    Output,
    Saved,
    column_input,
    float_input,
    one_per_column,
)
from dsops._core.launch import ceil_div, row_count
from dsops._core.registry import define

_OPTIONS = (
    Option("eps", "float"),
    Option("center", "bool"),
    Option("weight_offset", "float", default="0.0"),
)


def _backward_scratch_size(call: Call) -> int:
    """Room for six terms of each row, and for partial sums of dweight and dbias."""
    x = call.first
    rows = row_count(x)
    if x.is_cuda:
        partial_sums = min(rows, torch.cuda.get_device_properties(x.device).multi_processor_count)
    else:
        # Not the number of threads, which must not change the results.
        partial_sums = min(ceil_div(rows, 16), 64)
    return int(6 * rows + 2 * partial_sums * x.shape[-1])


norm_backward_op = define(
    Op(
        "norm_backward",
        arguments=(
            float_input("x"),
            column_input("weight"),
            Input("dy"),
            Input("dtotal", optional=True),
            Option("bias_dtype", "ScalarType?", to_number=None),
            *_OPTIONS,
        ),
        outputs=(
            Output("dx"),
            Output(
                "dweight",
                shape=one_per_column,
                dtype=lambda call: call.weight.dtype,
                is_present=lambda call: call.weight is not None,
            ),
            Output(
                "dbias",
                shape=one_per_column,
                dtype=lambda call: call.bias_dtype,
                is_present=lambda call: call.bias_dtype is not None,
            ),
        ),
        scratch_size=_backward_scratch_size,
    )
)


def _save_norm(
    y: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any
) -> Saved:
    bias_dtype = None if bias is None else bias.dtype
    return (x, weight), (bias_dtype, *options)


def _norm_gradients(
    tensors: Sequence[Any],
    constants: Sequence[Any],
    needs_grad: Sequence[bool],
    dy: Tensor,
    dresidual: Tensor | None = None,
) -> Gradients:
    x, weight = tensors
    dx, dweight, dbias = norm_backward_op(x, weight, dy, dresidual, *constants)
    return dx, dweight if needs_grad[1] else None, dbias if needs_grad[2] else None


norm_op: Callable[..., Tensor] = define(
    Op(
        "norm",
        arguments=(float_input("x"), column_input("weight"), column_input("bias"), *_OPTIONS),
        gradient=Gradient(_save_norm, _norm_gradients),
    )
)


def _save_add_norm(
    outputs: tuple[Tensor, Tensor], x: Tensor, residual: Tensor, *rest: Any
) -> Saved:
    y, total = outputs
    return _save_norm(y, total, *rest)


def _add_norm_gradients(
    tensors: Sequence[Any],
    constants: Sequence[Any],
    needs_grad: Sequence[bool],
    dy: Tensor,
    dtotal: Tensor,
) -> Gradients:
    total, weight = tensors
    dx, dweight, dbias = norm_backward_op(total, weight, dy, dtotal, *constants)
    return dx, dx, dweight if needs_grad[2] else None, dbias if needs_grad[3] else None


add_norm_op: Callable[..., tuple[Tensor, Tensor]] = define(
    Op(
        "add_norm",
        arguments=(
            float_input("x"),
            Input("residual"),
            column_input("weight"),
            column_input("bias"),
            *_OPTIONS,
        ),
        outputs=(Output("y"), Output("total")),
        gradient=Gradient(_save_add_norm, _add_norm_gradients),
    )
)


class _NormAndInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        y = norm_op(*args)
        tensors, ctx.constants = _save_norm(y, *args)
        ctx.save_for_backward(*tensors)
        return y, args[0].detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dresidual: Tensor) -> tuple[Tensor | None, ...]:
        needs_grad = ctx.needs_input_grad
        gradients = _norm_gradients(ctx.saved_tensors, ctx.constants, needs_grad, dy, dresidual)
        return *gradients, None, None, None  # the last three are for the options


def norm_and_input(*args: Any) -> tuple[Tensor, Tensor]:
    """norm_op(*args), and x for a residual connection. One kernel adds up their gradients."""
    return _NormAndInput.apply(*args)  # type: ignore[no-any-return]


def _checked_options(eps: float, center: bool, weight_offset: float) -> tuple[float, bool, float]:
    # The usual values skip the full checks, which would show in the time of a call.
    if not (type(eps) is float and eps >= 0):
        eps = checks.number("eps", eps, 0, math.inf)
    if not (type(weight_offset) is float and weight_offset == 0):
        weight_offset = checks.number("weight_offset", weight_offset, -3e38, 3e38)
    return eps, center, weight_offset


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * (weight + weight_offset) + bias, for each row."""
    return norm_op(x, weight, bias, *_checked_options(eps, True, weight_offset))


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, weight_offset: float = 0.0
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * (weight + weight_offset), for each row."""
    return norm_op(x, weight, None, *_checked_options(eps, False, weight_offset))


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns (layer_norm(total), total), where total = x + residual."""
    return add_norm_op(x, residual, weight, bias, *_checked_options(eps, True, weight_offset))


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns (rms_norm(total), total), where total = x + residual."""
    return add_norm_op(x, residual, weight, None, *_checked_options(eps, False, weight_offset))
