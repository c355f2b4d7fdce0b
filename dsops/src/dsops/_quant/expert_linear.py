"""The product of each row with the quantized weight of its own expert."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core import autocast
from dsops._core.declare import (
    Call,
    Gradient,
    Gradients,
    Input,
    Op,
    Option,
    Output,
    Saved,
    float_input,
    no_shared_dims,
)
from dsops._core.registry import define
from dsops._ops import matmul
from dsops._quant.linear import can_use_tensor_cores, check_width
from dsops._quant.quantize import LAYOUT_OPTIONS, dequantize, quantized_arguments, quantized_inputs
from dsops._quant.tensor import QuantizedTensor

# Without tensor cores, the kernel decodes a weight anew for each row.
_MAX_ROWS_FOR_EACH_EXPERT = 4


def _weight_shape(call: Call) -> Sequence[int]:
    return (*call.data.shape[:2], call.width)


def _weight(call: Call, dtype: torch.dtype) -> QuantizedTensor:
    parts = (call.data, call.scale, call.offset)
    shape = torch.Size(_weight_shape(call))
    return QuantizedTensor(*parts, call.format, call.group_size, shape, dtype)


def _check(call: Call) -> None:
    if call.x.dim() != 2:
        raise ValueError(f"x has shape {list(call.x.shape)}; expected [rows, columns]")
    check_width(call)


def rows_by_expert(experts: Tensor, count: int) -> Iterator[tuple[int, Tensor]]:
    """Each expert that has rows, with their indices. On a GPU this waits for the device."""
    for expert in experts.unique().tolist():
        if 0 <= expert < count:
            yield expert, (experts == expert).nonzero()[:, 0]


def _multiply_wide(
    x: Tensor, experts: Tensor, q: QuantizedTensor, is_backward: bool = False
) -> Tensor:
    """Dequantizes one expert at a time, for torch's product."""
    dtype = matmul.compute_dtype(x)
    count, features, width = q.shape
    y = x.new_zeros(len(x), width if is_backward else features)
    for expert, rows in rows_by_expert(experts, count):
        weight = dequantize(q[expert].to(dtype))
        y[rows] = (x[rows].to(dtype) @ (weight if is_backward else weight.T)).to(y.dtype)
    return y


def _unless_kernel_suits(call: Call) -> Tensor | None:
    count, features, _ = _weight_shape(call)
    if call.x.numel() > 0 and count * features > 0:
        has_few_rows = len(call.x) <= _MAX_ROWS_FOR_EACH_EXPERT * count
        if has_few_rows or can_use_tensor_cores(call, features):
            return None
        if call.x.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
    return _multiply_wide(call.x, call.experts, _weight(call, call.x.dtype))


def _save(
    y: Tensor,
    x: Tensor,
    experts: Tensor,
    data: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    *layout: Any,
) -> Saved:
    return (experts, data, scale, offset), layout


def _gradients(
    tensors: Sequence[Any], constants: Sequence[Any], needs_grad: Sequence[bool], dy: Tensor
) -> Gradients:
    return (_backward_op(dy, *tensors, *constants),)


def _backward(call: Call) -> Tensor:
    return _multiply_wide(call.dy, call.experts, _weight(call, call.dy.dtype), is_backward=True)


_ARGUMENTS_AFTER_THE_FIRST: tuple[Input | Option, ...] = (
    Input(
        "experts",
        shape=lambda call: call.first.shape[:1],
        dtypes=lambda call: (torch.int64,),
        layout="dense",
        shared_dims=lambda call: {0: 0},
    ),
    *(part._replace(shared_dims=no_shared_dims) for part in quantized_inputs(_weight_shape)),
    *LAYOUT_OPTIONS,
    Option("width", "SymInt", to_number=None),
)

_forward_op: Callable[..., Tensor] = define(
    Op(
        "expert_linear",
        arguments=(float_input("x")._replace(layout="dense"), *_ARGUMENTS_AFTER_THE_FIRST),
        outputs=[Output("y", lambda call: (call.x.shape[0], call.data.shape[1]))],
        gradient=Gradient(_save, _gradients),
        check=_check,
        composite=_unless_kernel_suits,
    )
)
# It is an op of its own because torch.compile cannot trace a loop that depends on values.
_backward_op: Callable[..., Tensor] = define(
    Op(
        "expert_linear_backward",
        arguments=(float_input("dy"), *_ARGUMENTS_AFTER_THE_FIRST),
        outputs=[Output("dx", lambda call: (call.dy.shape[0], call.width))],
        composite=_backward,
        has_kernel=False,
    )
)


def expert_linear(x: Tensor, q: QuantizedTensor, experts: Tensor) -> Tensor:
    """Row i is dequantize(q)[experts[i]] @ x[i], or zeros if there is no such expert.

    With more rows than experts, it is fast only if each expert's rows are together.
    """
    weight = quantized_arguments(q)
    if len(q.shape) != 3:
        raise ValueError(f"q has shape {list(q.shape)}; expected [experts, features, columns]")
    (x,) = autocast.cast_for_matmul(x)
    return _forward_op(x, experts, *weight, q.shape[2])
