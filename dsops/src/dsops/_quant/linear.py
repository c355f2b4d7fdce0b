"""The product with a quantized weight."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core import autocast, install
from dsops._core.declare import (
    Call,
    Gradient,
    Gradients,
    Op,
    Option,
    Output,
    Saved,
    column_input,
    float_input,
    no_shared_dims,
)
from dsops._core.launch import ceil_div, row_count
from dsops._core.registry import define
from dsops._ops import matmul
from dsops._quant.quantize import (
    LAYOUT_OPTIONS,
    check_quantized_inputs,
    dequantize_op,
    quantized_arguments,
    quantized_inputs,
)
from dsops._quant.tensor import QuantizedTensor

_MAX_ROWS_ON_HOPPER = 6144
# Blocks that hand tiles over are at different columns, so each reads x alone. L2 has to hold it.
_MAX_ELEMENTS_TO_HAND_OVER = 20 * 2**20
# The Hopper kernel hands over tiles of 144 to 320 rows, which it uses for more than 128 rows.
_TILE_FEATURES, _MIN_TILE_ROWS, _MAX_TILE_ROWS = 128, 144, 320
_MAX_ROWS_WITHOUT_HAND_OVER = 128


def _weight_shape(call: Call) -> Sequence[int]:
    return (*call.data.shape[:1], call.x.shape[-1])


def check_width(call: Call) -> None:
    if call.x.shape[-1] != call.width:
        shape = list(call.x.shape)
        raise ValueError(f"x has shape {shape}; expected {call.width} columns, as q has")
    check_quantized_inputs(call, call.width)


def can_use_tensor_cores(call: Call, features: int) -> bool:
    width = call.width
    codes_per_load = 32 if call.format == "int4" else 16
    return (
        call.x.dtype != torch.float32
        and width % codes_per_load == 0
        and min(call.group_size, width) % codes_per_load == 0
        and features >= 32
        and matmul.is_on_ampere_or_later(call.x)
    )


def can_use_hopper_kernel(x: Tensor, features: int, group_size: int) -> bool:
    width = x.shape[-1]
    return (
        x.is_cuda
        and x.dtype != torch.float32
        and install.uses_hopper_kernels(x.get_device())
        and width % 32 == 0
        and min(group_size, width) % 32 == 0
        and features % 2 == 0
    )


def _max_rows_for_kernel(call: Call) -> int:
    """The kernel decodes the weight again for every few rows. Past this many, once is cheaper."""
    features = call.data.shape[0]
    if can_use_hopper_kernel(call.x, features, call.group_size):
        return _MAX_ROWS_ON_HOPPER
    return 128 if can_use_tensor_cores(call, features) else 4


def _scratch_size(call: Call) -> int:
    """Room for each multiprocessor to hand a tile's sums to the next, if there are more tiles."""
    x, features = call.x, call.data.shape[0]
    if not can_use_hopper_kernel(x, features, call.group_size):
        return 0
    if x.numel() > _MAX_ELEMENTS_TO_HAND_OVER:
        return 0
    multiprocessors: int = torch.cuda.get_device_properties(x.device).multi_processor_count
    most_tiles = ceil_div(row_count(x), _MIN_TILE_ROWS) * ceil_div(features, _TILE_FEATURES)
    if row_count(x) <= _MAX_ROWS_WITHOUT_HAND_OVER or most_tiles <= multiprocessors:
        return 0
    sums_and_flag = _MAX_TILE_ROWS * _TILE_FEATURES + 1
    return multiprocessors * sums_and_flag


def _features_per_chunk(x: Tensor, width: int) -> int:
    """On a CPU a chunk of the weight stays in the cache. On a GPU it only bounds the memory."""
    max_elements = 2**26 if x.is_cuda else 2**20
    tiles = max_elements // max(width, 1) // 128
    return 128 * max(tiles, 1)


def _dequantize_and_multiply(call: Call) -> Tensor:
    features, width = _weight_shape(call)
    leading_dims = call.x.shape[:-1]
    dtype = matmul.compute_dtype(call.x)
    x = call.x.reshape(leading_dims.numel(), width).to(dtype)
    y: Tensor = x.new_empty(*leading_dims, features)  # no view, which could not be changed in place
    chunk_size = _features_per_chunk(x, width)
    for start in range(0, features, chunk_size):
        chunk = slice(start, start + chunk_size)
        data, scale = call.data[chunk], call.scale[chunk]
        offset = None if call.offset is None else call.offset[chunk]
        bias = None if call.bias is None else call.bias[chunk].to(dtype)
        shape = torch.Size((data.shape[0], width))
        weight = dequantize_op(data, scale, offset, call.format, call.group_size, shape, dtype)
        matmul.linear(x, weight, bias, out=y.view(len(x), features)[:, chunk])
    return y.to(call.x.dtype)


def _unless_kernel_suits(call: Call) -> Tensor | None:
    is_empty = call.x.numel() == 0 or call.data.shape[0] == 0
    if is_empty or row_count(call.x) > _max_rows_for_kernel(call):
        return _dequantize_and_multiply(call)
    return None


def _save(
    y: Tensor,
    x: Tensor,
    bias: Tensor | None,
    data: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    *layout: Any,
) -> Saved:
    bias_dtype = None if bias is None else bias.dtype
    return (data, scale, offset), (*layout, bias_dtype)


def _gradients(
    tensors: Sequence[Any], constants: Sequence[Any], needs_grad: Sequence[bool], dy: Tensor
) -> Gradients:
    data, scale, offset = tensors
    format, group_size, width, bias_dtype = constants
    dx = dbias = None
    if needs_grad[0]:
        dtype = matmul.compute_dtype(dy)
        shape = torch.Size((data.shape[0], width))
        weight = dequantize_op(data, scale, offset, format, group_size, shape, dtype)
        dx = (dy.to(dtype) @ weight).to(dy.dtype)
    if needs_grad[1]:
        dbias = matmul.column_sums(dy, bias_dtype)
    return dx, dbias


_BIAS = column_input("bias")._replace(
    shape=lambda call: call.data.shape[:1], shared_dims=no_shared_dims
)
_WEIGHT = [part._replace(shared_dims=no_shared_dims) for part in quantized_inputs(_weight_shape)]

_linear_op: Callable[..., Tensor] = define(
    Op(
        "linear",
        arguments=(
            float_input("x")._replace(layout="dense"),
            _BIAS,
            *_WEIGHT,
            *LAYOUT_OPTIONS,
            Option("width", "SymInt", to_number=None),
        ),
        outputs=[Output("y", lambda call: (*call.x.shape[:-1], call.data.shape[0]))],
        gradient=Gradient(_save, _gradients),
        check=check_width,
        scratch_size=_scratch_size,
        composite=_unless_kernel_suits,
    )
)


def linear(x: Tensor, q: QuantizedTensor, bias: Tensor | None = None) -> Tensor:
    """x @ dequantize(q).T + bias, in x's dtype. It has gradients for x and bias."""
    weight = quantized_arguments(q)
    if len(q.shape) != 2:
        raise ValueError(f"q has shape {list(q.shape)}; expected [features, columns]")
    (x,) = autocast.cast_for_matmul(x)
    return _linear_op(x, bias, *weight, q.shape[1])
