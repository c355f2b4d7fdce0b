"""Layer norm and RMS norm."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core import checks as _check
from dsops._core.declare import (
    Args,
    Gradient,
    Input,
    Op,
    Option,
    Output,
    columns,
    leading,
    per_column,
)
from dsops._core.launch import rows
from dsops._core.registry import define

_PARAMETERS = (per_column("weight"), per_column("bias"))
_OPTIONS = (
    Option("eps", "float"),
    Option("center", "bool"),
    Option("weight_offset", "float", default="0.0"),
)


def _scratch(a: Args) -> int:
    """Six terms for each row, and partial sums of dweight and dbias: on a GPU, for each block."""
    if a.x.is_cuda:
        parts = min(rows(a.x), torch.cuda.get_device_properties(a.x.device).multi_processor_count)
    else:
        parts = min(-(-rows(a.x) // 16), 64)  # not the thread count, which must not change results
    return int(6 * rows(a.x) + 2 * parts * a.x.shape[-1])


_norm_backward = define(
    Op(
        "norm_backward",
        (
            *(leading("x"), per_column("weight"), Input("dy"), Input("dtotal", optional=True)),
            *(Option("bias_dtype", "ScalarType?", number=None), *_OPTIONS),
        ),
        (
            Output("dx"),
            Output("dweight", columns, lambda a: a.weight.dtype, lambda a: a.weight is not None),
            Output("dbias", columns, lambda a: a.bias_dtype, lambda a: a.bias_dtype is not None),
        ),
        scratch=_scratch,
    )
)


def _saved(x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Any:
    return (x, weight), (None if bias is None else bias.dtype, *options)


def _backward(
    saved: Sequence[Any],
    options: Sequence[Any],
    needed: Sequence[bool],
    dy: Tensor,
    *dtotal: Tensor,
) -> tuple[Tensor | None, ...]:
    dx, dweight, dbias = _norm_backward(*saved, dy, dtotal[0] if dtotal else None, *options)
    inputs = 1 + len(dtotal)  # x, and the residual if there is one
    return (
        *[dx] * inputs,
        dweight if needed[inputs] else None,
        dbias if needed[inputs + 1] else None,
    )


norm: Callable[..., Tensor] = define(
    Op(
        "norm",
        (leading("x"), *_PARAMETERS, *_OPTIONS),
        gradient=Gradient(lambda y, *args: _saved(*args), _backward),
    )
)
add_norm: Callable[..., tuple[Tensor, Tensor]] = define(
    Op(
        "add_norm",
        (leading("x"), Input("residual"), *_PARAMETERS, *_OPTIONS),
        (Output("y"), Output("total")),
        Gradient(lambda out, x, residual, *rest: _saved(out[1], *rest), _backward),
    )
)


def _options(eps: float, center: bool, offset: float) -> tuple[float, bool, float]:
    if not (type(eps) is float and eps >= 0):
        eps = _check.number("eps", eps, 0, math.inf)
    if not (type(offset) is float and offset == 0):
        offset = _check.number("weight_offset", offset, -3e38, 3e38)
    return eps, center, offset


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * (weight + weight_offset) + bias, for each row."""
    return norm(x, weight, bias, *_options(eps, True, weight_offset))


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, weight_offset: float = 0.0
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * (weight + weight_offset), for each row."""
    return norm(x, weight, None, *_options(eps, False, weight_offset))


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns (layer_norm(total), total), where total = x + residual."""
    return add_norm(x, residual, weight, bias, *_options(eps, True, weight_offset))


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns (rms_norm(total), total), where total = x + residual."""
    return add_norm(x, residual, weight, None, *_options(eps, False, weight_offset))
