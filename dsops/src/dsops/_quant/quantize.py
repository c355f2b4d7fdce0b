"""Group-wise quantization, alone and fused with the op that produces its input."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core import checks
from dsops._core.declare import (
    SEED,
    Call,
    Input,
    Op,
    Option,
    Output,
    ShapeRule,
    column_input,
    float_input,
    only_fp32,
    same_shape,
)
from dsops._core.launch import DTYPES, ceil_div, new_seed, row_count
from dsops._core.registry import define
from dsops._quant.tensor import FORMATS, QuantizedTensor

_FORMAT_NAMES = tuple(FORMATS)

LAYOUT_OPTIONS = (
    Option("format", "str", to_number=_FORMAT_NAMES.index),
    Option("group_size", "SymInt", to_number=lambda size: min(size, 2**62)),
)


def _data_shape(wide_shape: ShapeRule) -> ShapeRule:
    def rule(call: Call) -> Sequence[int]:
        shape = wide_shape(call)
        return (*shape[:-1], ceil_div(shape[-1] * FORMATS[call.format].bits, 8))

    return rule


def _scale_shape(wide_shape: ShapeRule) -> ShapeRule:
    def rule(call: Call) -> Sequence[int]:
        shape = wide_shape(call)
        return (*shape[:-1], ceil_div(shape[-1], call.group_size))

    return rule


def quantized_inputs(wide_shape: ShapeRule) -> tuple[Input, Input, Input]:
    """Declares the tensors of an argument q, whose shape before quantizing was `wide_shape`."""
    data = Input(
        "data",
        shape=_data_shape(wide_shape),
        dtypes=lambda call: (FORMATS[call.format].storage_dtype,),
        layout="dense",
        label="q.data",
    )
    scale = Input(
        "scale",
        shape=_scale_shape(wide_shape),
        dtypes=lambda call: DTYPES,
        layout="dense",
        label="q.scale",
    )
    offset = scale._replace(name="offset", dtypes=only_fp32, optional=True, label="q.offset")
    return data, scale, offset


def as_quantized_tensor(q: Any) -> QuantizedTensor:
    """A quantized module's weight will do too."""
    if isinstance(q, QuantizedTensor):
        return q
    if not hasattr(q, "as_quantized_tensor"):
        raise TypeError(f"q must be the result of dsops.quantize, not {type(q).__name__}")
    return q.as_quantized_tensor()  # type: ignore[no-any-return]


def quantized_arguments(q: QuantizedTensor) -> tuple[Tensor, Tensor, Tensor | None, str, int]:
    """The values for `quantized_inputs` and LAYOUT_OPTIONS."""
    q = as_quantized_tensor(q)
    checks.choice("q.format", q.format, _FORMAT_NAMES)
    if torch.is_grad_enabled():
        checks.no_gradient({"q.scale": q.scale, "q.offset": q.offset})
    return q.data, q.scale, q.offset, q.format, checks.integer("group_size", q.group_size)


def _check_group_size(format: str, group_size: int, width: int) -> None:
    if group_size < 1:
        raise ValueError(f"group_size is {group_size}; expected a positive number")
    if format == "int4" and group_size % 2 and group_size < width:
        raise ValueError(f"group_size is {group_size}; int4 needs an even one, as it packs pairs")


def check_quantized_inputs(call: Call, width: int) -> None:
    if call.format == "fp8" and call.offset is not None:
        raise ValueError("q.offset is a tensor; expected None, as fp8 is always symmetric")
    _check_group_size(call.format, call.group_size, width)


def _check_output_groups(call: Call) -> None:
    _check_group_size(call.format, call.group_size, width=call.first.shape[-1])


def _check_quantize(call: Call) -> None:
    if call.format == "fp8" and not call.symmetric:
        raise ValueError("symmetric is False, and fp8 is always symmetric")
    _check_output_groups(call)


def _check_search(call: Call) -> None:
    if call.format == "fp8":
        raise ValueError("search is True, which needs int8 or int4")
    if call.scale_dtype not in DTYPES:
        raise TypeError(f"scale_dtype is {call.scale_dtype}; expected {checks.list_dtypes(DTYPES)}")
    _check_output_groups(call)


def _check_dequantize(call: Call) -> None:
    if call.dtype not in DTYPES:
        raise TypeError(f"q.dtype is {call.dtype}; expected {checks.list_dtypes(DTYPES)}")
    check_quantized_inputs(call, width=call.shape[-1])


_DATA = Output("data", _data_shape(same_shape), lambda call: FORMATS[call.format].storage_dtype)
_SCALE = Output("scale", _scale_shape(same_shape), lambda call: torch.float32)
_OFFSET = _SCALE._replace(name="offset", is_present=lambda call: not call.symmetric)

quantize_op = define(
    Op(
        "quantize",
        arguments=(
            float_input("x"),
            *LAYOUT_OPTIONS,
            Option("symmetric", "bool", to_number=None),
            SEED,
        ),
        outputs=(_DATA, _SCALE, _OFFSET),
        check=_check_quantize,
    )
)
_search_op = define(
    Op(
        "search_quantize",
        arguments=(
            float_input("x"),
            Input("importance", shape=None, dtypes=only_fp32, optional=True, layout="broadcast"),
            *LAYOUT_OPTIONS,
            Option("symmetric", "bool", to_number=None),
            Option("scale_dtype", "ScalarType", to_number=None),
        ),
        outputs=(_DATA, _SCALE._replace(dtype=lambda call: call.scale_dtype), _OFFSET),
        check=_check_search,
    )
)
_swiglu_quantize_op = define(
    Op(
        "swiglu_quantize",
        arguments=(float_input("gate"), Input("up"), *LAYOUT_OPTIONS),
        outputs=(_DATA, _SCALE),
        check=_check_output_groups,
    )
)
_add_rms_norm_quantize_op = define(
    Op(
        "add_rms_norm_quantize",
        arguments=(
            float_input("x"),
            Input("residual"),
            column_input("weight"),
            Option("eps", "float"),
            *LAYOUT_OPTIONS,
        ),
        outputs=(_DATA, _SCALE, Output("total")),
        check=_check_output_groups,
        scratch_size=lambda call: row_count(call.x),
    )
)
dequantize_op: Callable[..., Tensor] = define(
    Op(
        "dequantize",
        arguments=(
            *quantized_inputs(lambda call: call.shape),
            *LAYOUT_OPTIONS,
            Option("shape", "SymInt[]", to_number=None),
            Option("dtype", "ScalarType", to_number=None),
        ),
        outputs=[Output("x", lambda call: call.shape, lambda call: call.dtype)],
        check=_check_dequantize,
    )
)


def search_quantize(
    x: Tensor,
    importance: Tensor | None,
    format: str,
    group_size: int,
    symmetric: bool,
    scale_dtype: torch.dtype,
) -> QuantizedTensor:
    """`importance`, which broadcasts to x, says what an error in each element counts."""
    data, scale, offset = _search_op(x, importance, format, group_size, symmetric, scale_dtype)
    if symmetric:
        offset = None
    return QuantizedTensor(data, scale, offset, format, group_size, x.shape, x.dtype)


def quantize(
    x: Tensor,
    format: str = "int8",
    group_size: int = 128,
    symmetric: bool = True,
    stochastic: bool = False,
    *,
    search: bool = False,
    scale_dtype: torch.dtype = torch.float32,
) -> QuantizedTensor:
    """Quantizes each `group_size` elements along the last dimension to "int8", "int4" or "fp8".

    A row's last group may be short. Stochastic rounding is unbiased and follows torch.manual_seed.
    `search` tries several ranges for each group of integers, which is slower and suits weights.
    It can also store the scales in 16 bits.
    """
    if search and stochastic:
        raise ValueError("search is True, which rounds to nearest; leave out stochastic")
    if not search and scale_dtype != torch.float32:
        raise ValueError(f"scale_dtype is {scale_dtype}, which needs search=True")
    checks.tensor("x", x, DTYPES)
    checks.no_gradient({"x": x})
    checks.choice("format", format, _FORMAT_NAMES)
    group_size = checks.integer("group_size", group_size)
    if search:
        return search_quantize(x, None, format, group_size, bool(symmetric), scale_dtype)
    seed = new_seed(x) if stochastic else None
    data, scale, offset = quantize_op(x, format, group_size, bool(symmetric), seed)
    if symmetric:
        offset = None
    return QuantizedTensor(data, scale, offset, format, group_size, x.shape, x.dtype)


def quantize_with_fixed_noise(x: Tensor, format: str, group_size: int) -> QuantizedTensor:
    """Rounds stochastically, with noise that is always the same."""
    seed = torch.zeros(1, dtype=torch.int64, device=x.device)
    data, scale, _ = quantize_op(x, format, group_size, True, seed)
    return QuantizedTensor(data, scale, None, format, group_size, x.shape, x.dtype)


def swiglu_quantize(
    gate: Tensor, up: Tensor, format: str = "int8", group_size: int = 128
) -> QuantizedTensor:
    """quantize(swiglu(gate, up), format, group_size), without writing the wide tensor."""
    checks.no_gradient({"gate": gate, "up": up})
    checks.choice("format", format, _FORMAT_NAMES)
    group_size = checks.integer("group_size", group_size)
    data, scale = _swiglu_quantize_op(gate, up, format, group_size)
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
    checks.no_gradient({"x": x, "residual": residual, "weight": weight})
    eps = checks.number("eps", eps, 0, math.inf)
    checks.choice("format", format, _FORMAT_NAMES)
    group_size = checks.integer("group_size", group_size)
    data, scale, total = _add_rms_norm_quantize_op(x, residual, weight, eps, format, group_size)
    return QuantizedTensor(data, scale, None, format, group_size, x.shape, x.dtype), total


def dequantize(q: QuantizedTensor) -> Tensor:
    """A tensor of the shape and dtype that was quantized."""
    return dequantize_op(*quantized_arguments(q), q.shape, q.dtype)
