"""A linear layer with a quantized weight."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core import autocast as _autocast
from dsops._core.declare import Args, Gradient, Op, Option, Output, leading, per_column
from dsops._core.launch import rows
from dsops._core.registry import define
from dsops._ops import matmul as _matmul
from dsops._quant.quantize import LAYOUT, check_codes, codes, dequantized, parts_of
from dsops._quant.tensor import QuantizedTensor


def _weight_shape(a: Args) -> Sequence[int]:
    return *a.data.shape[:1], a.x.shape[-1]


def _check_width(a: Args) -> None:
    if a.x.shape[-1] != a.width:
        raise ValueError(f"x has shape {list(a.x.shape)}; expected {a.width} columns, as q has")
    check_codes(a, a.width)


def _most_rows(a: Args) -> int:
    """The kernel decodes the weight for every few rows. Past this many, once is cheaper."""
    width, lane = a.x.shape[-1], 32 if a.format == "int4" else 16
    suits = a.x.dtype != torch.float32 and width % lane == min(a.group_size, width) % lane == 0
    return 128 if _matmul.is_ampere_or_later(a.x) and suits and len(a.data) >= 32 else 4


def _for_many_rows(a: Args) -> Tensor | None:
    features, width = _weight_shape(a)
    if rows(a.x) <= _most_rows(a) and a.x.numel() and features:
        return None
    dtype = _matmul.dtype_for(a.x)
    x = a.x.reshape(a.x.shape[:-1].numel(), width).to(dtype)
    y: Tensor = x.new_empty(len(x), features)
    # A CPU's part of the weight stays in its cache, and a GPU's is only kept from being huge.
    step = max((2**26 if x.is_cuda else 2**20) // max(width, 1) // 128, 1) * 128
    for start in range(0, features, step):
        part = slice(start, start + step)
        offset, bias = (None if whole is None else whole[part] for whole in (a.offset, a.bias))
        weight = dequantized(
            a.data[part], a.scale[part], offset, a.format, a.group_size, width, dtype
        )
        bias = None if bias is None else bias.to(dtype)
        _matmul.linear(x, weight, bias, y[:, part])
    return y.view(*a.x.shape[:-1], features).to(a.x.dtype)


def _saved(y: Tensor, x: Tensor, bias: Tensor | None, *q: Any) -> Any:
    return q[:3], (*q[3:], None if bias is None else bias.dtype)


def _backward(
    parts: Sequence[Any], others: Sequence[Any], needed: Sequence[bool], dy: Tensor
) -> Any:
    format, group_size, width, bias_dtype = others
    dx, dbias, dtype = None, None, _matmul.dtype_for(dy)
    if needed[0]:
        data, scale, offset = parts
        weight = dequantized(data, scale, offset, format, group_size, width, dtype)
        dx = (dy.to(dtype) @ weight).to(dy.dtype)
    if needed[1]:
        dbias = dy.reshape(rows(dy), dy.shape[-1]).sum(0, dtype=bias_dtype)
    return dx, dbias


_linear: Callable[..., Tensor] = define(
    Op(
        "linear",
        (
            leading("x")._replace(layout="dense"),
            per_column("bias")._replace(shape=lambda a: a.data.shape[:1], axes=lambda a: {}),
            *(part._replace(axes=lambda a: {}) for part in codes(_weight_shape)),
            *LAYOUT,
            Option("width", "SymInt", number=None),
        ),
        [Output("y", lambda a: (*a.x.shape[:-1], a.data.shape[0]))],
        Gradient(_saved, _backward),
        _check_width,
        in_torch=_for_many_rows,
    )
)


def linear(x: Tensor, q: QuantizedTensor, bias: Tensor | None = None) -> Tensor:
    """x @ dequantize(q).T + bias, in x's dtype. It has gradients for x and bias."""
    parts = parts_of(q)
    if len(q.shape) != 2:
        raise ValueError(f"q has shape {list(q.shape)}; expected [features, columns]")
    return _linear(*_autocast.as_for_matmul(x), bias, *parts, q.shape[1])
