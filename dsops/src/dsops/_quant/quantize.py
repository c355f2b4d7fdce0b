"""Group-wise quantization, alone and fused with the op that produces its input."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsops._core import checks as _check
from dsops._core.declare import (
    SEED,
    Args,
    Input,
    Op,
    Option,
    Output,
    Shape,
    first_shape,
    leading,
    per_column,
)
from dsops._core.launch import DTYPES, new_seed, rows
from dsops._core.registry import define
from dsops._quant import search as _search
from dsops._quant.tensor import FORMATS, QuantizedTensor

_FORMATS = tuple(FORMATS)


def _codes(shape: Shape) -> Shape:
    return lambda a: (*shape(a)[:-1], (shape(a)[-1] * FORMATS[a.format][0] + 7) // 8)


def _groups(shape: Shape) -> Shape:
    return lambda a: (*shape(a)[:-1], (shape(a)[-1] + a.group_size - 1) // a.group_size)


def codes(shape: Shape) -> tuple[Input, Input, Input]:
    """The parts of an argument q, which has this shape."""
    data = Input(
        "data", _codes(shape), lambda a: (FORMATS[a.format][1],), layout="dense", label="q.data"
    )
    scale = Input(
        "scale", _groups(shape), lambda a: (torch.float32,), layout="dense", label="q.scale"
    )
    return data, scale, scale._replace(name="offset", optional=True, label="q.offset")


def _check_groups(a: Args, width: int | None = None) -> None:
    if a.group_size < 1:
        raise ValueError(f"group_size is {a.group_size}; expected a positive number")
    width = a.first.shape[-1] if width is None else width
    if a.format == "int4" and a.group_size % 2 and a.group_size < width:
        raise ValueError(f"group_size is {a.group_size}; int4 needs an even one, as it packs pairs")


def check_codes(a: Args, width: int) -> None:
    if a.format == "fp8" and a.offset is not None:
        raise ValueError("q.offset is a tensor; expected None, as fp8 is always symmetric")
    _check_groups(a, width)


def _check_quantize(a: Args) -> None:
    if a.format == "fp8" and not a.symmetric:
        raise ValueError("symmetric is False, and fp8 is always symmetric")
    _check_groups(a)


def _check_dequantize(a: Args) -> None:
    if a.dtype not in DTYPES:
        raise TypeError(f"q.dtype is {a.dtype}; expected {' or '.join(map(str, DTYPES))}")
    check_codes(a, a.shape[-1])


LAYOUT = (
    Option("format", "str", list(FORMATS).index),
    Option("group_size", "SymInt", lambda size: min(size, 2**62)),
)
_DATA = Output("data", _codes(first_shape), lambda a: FORMATS[a.format][1])
_SCALE = Output("scale", _groups(first_shape), lambda a: torch.float32)

_quantize = define(
    Op(
        "quantize",
        (leading("x"), *LAYOUT, Option("symmetric", "bool", number=None), SEED),
        (_DATA, _SCALE, _SCALE._replace(name="offset", when=lambda a: not a.symmetric)),
        check=_check_quantize,
    )
)
_swiglu_quantize = define(
    Op(
        "swiglu_quantize",
        (leading("gate"), Input("up"), *LAYOUT),
        (_DATA, _SCALE),
        check=_check_groups,
    )
)
_add_rms_norm_quantize = define(
    Op(
        "add_rms_norm_quantize",
        (leading("x"), Input("residual"), per_column("weight"), Option("eps", "float"), *LAYOUT),
        (_DATA, _SCALE, Output("total")),
        check=_check_groups,
        scratch=lambda a: rows(a.x),
    )
)
_dequantize: Callable[..., Tensor] = define(
    Op(
        "dequantize",
        (
            *codes(lambda a: a.shape),
            *LAYOUT,
            Option("shape", "SymInt[]", number=None),
            Option("dtype", "ScalarType", number=None),
        ),
        [Output("x", lambda a: a.shape, lambda a: a.dtype)],
        check=_check_dequantize,
    )
)


def _group_size(format: str, value: int) -> int:
    _check.choice("format", format, _FORMATS)
    return _check.integer("group_size", value)


def quantize(
    x: Tensor,
    format: str = "int8",
    group_size: int = 128,
    symmetric: bool = True,
    stochastic: bool = False,
    *,
    search: bool = False,
) -> QuantizedTensor:
    """Quantizes each `group_size` elements along the last dimension to "int8", "int4" or "fp8".

    A row's last group may be short. Stochastic rounding is unbiased and follows torch.manual_seed.
    `search` tries several ranges for each group of integers, which is slow and suits weights.
    """
    if search and (stochastic or format == "fp8"):
        raise ValueError("search is True, which needs int8 or int4, rounded to nearest")
    _check.tensor("x", x, DTYPES)
    _check.no_gradient({"x": x})
    group_size, seed = _group_size(format, group_size), new_seed(x) if stochastic else None
    data, scale, offset = _quantize(x, format, group_size, bool(symmetric), seed)
    offset = None if symmetric else offset
    q = QuantizedTensor(data, scale, offset, format, group_size, x.shape, x.dtype)
    if search:
        _search.improve(q, x)
    return q


def swiglu_quantize(
    gate: Tensor, up: Tensor, format: str = "int8", group_size: int = 128
) -> QuantizedTensor:
    """quantize(swiglu(gate, up), format, group_size), without writing the wide tensor."""
    _check.no_gradient({"gate": gate, "up": up})
    group_size = _group_size(format, group_size)
    data, scale = _swiglu_quantize(gate, up, format, group_size)
    return QuantizedTensor(data, scale, None, format, group_size, gate.shape, gate.dtype)


def add_rms_norm_quantize(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    format: str = "int8",
    group_size: int = 128,
) -> tuple[QuantizedTensor, Tensor]:
    """add_rms_norm, with its first result quantized and never written wide."""
    _check.no_gradient({"x": x, "residual": residual, "weight": weight})
    eps, group_size = _check.number("eps", eps, 0, math.inf), _group_size(format, group_size)
    data, scale, total = _add_rms_norm_quantize(x, residual, weight, eps, format, group_size)
    return QuantizedTensor(data, scale, None, format, group_size, x.shape, x.dtype), total


def parts_of(q: QuantizedTensor) -> tuple[Any, ...]:
    """For the arguments that `codes` and LAYOUT declare."""
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"q must be the result of dsops.quantize, not {type(q).__name__}")
    _check.choice("q.format", q.format, _FORMATS)
    if torch.is_grad_enabled():
        _check.no_gradient({"q.scale": q.scale, "q.offset": q.offset})
    return q.data, q.scale, q.offset, q.format, _check.integer("group_size", q.group_size)


def dequantized(data: Tensor, *parts: Any) -> Tensor:
    """Of those parts, then the width and a dtype."""
    return _dequantize(data, *parts[:-2], torch.Size((*data.shape[:-1], parts[-2])), parts[-1])


def dequantize(q: QuantizedTensor) -> Tensor:
    """A tensor of the shape and dtype that was quantized."""
    return _dequantize(*parts_of(q), q.shape, q.dtype)
