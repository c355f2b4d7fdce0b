"""Activations and dropout."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core import checks as _check
from dsops._core.declare import SEED, Gradient, Input, Op, Option, Output, leading, per_column
from dsops._core.launch import DTYPES, new_seed, rows
from dsops._core.registry import define

# The number of inputs of each op from `elementwise`. The selftest checks them all.
ELEMENTWISE: dict[str, int] = {}
_ERF, _P = Option("erf", "bool"), Option("p", "float")


def _define(op: Op) -> Callable[..., Any]:
    return define(op._replace(whole_dims=lambda a: 0))


def elementwise(name: str, *inputs: str, options: Sequence[Option] = ()) -> Callable[..., Tensor]:
    """Declares NAME(inputs) -> y, and NAME_backward(inputs, dy) -> dINPUT for each input."""
    tensors, count = (leading(inputs[0]), *map(Input, inputs[1:])), len(inputs)
    gradients = [Output(f"d{each}") for each in inputs]
    kernel = _define(Op(f"{name}_backward", (*tensors, Input("dy"), *options), gradients))

    def backward(saved: Sequence[Any], others: Sequence[Any], _: Any, dy: Tensor) -> Any:
        result = kernel(*saved, dy, *others)
        return result if count > 1 else (result,)

    ELEMENTWISE[name] = count
    gradient = Gradient(lambda y, *args: (args[:count], args[count:]), backward)
    return _define(Op(name, (*tensors, *options), gradient=gradient))


def _is_erf(approximate: str) -> bool:
    _check.choice("approximate", approximate, ("tanh", "none"))
    return approximate == "none"


_swiglu = elementwise("swiglu", "gate", "up")
_geglu = elementwise("geglu", "gate", "up", options=[_ERF])


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up."""
    return _swiglu(gate, up)


def geglu(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Tensor:
    """gelu(gate) * up. `approximate` is "tanh" or "none", as in torch."""
    return _geglu(gate, up, _is_erf(approximate))


def _column_sums(dx: Tensor, dtype: torch.dtype) -> Tensor:
    return dx.reshape(rows(dx), dx.shape[-1]).sum(0, dtype=dtype)


_GELU = (leading("x"), per_column("bias"), _ERF)
_gelu_backward = _define(Op("bias_gelu_backward", (*_GELU, Input("dy")), [Output("dx")]))


def _gelu_gradients(
    saved: Sequence[Any], others: Sequence[Any], needed: Sequence[bool], dy: Tensor
) -> Any:
    dx = _gelu_backward(*saved, *others, dy)
    return dx, _column_sums(dx, saved[1].dtype) if needed[1] else None


_gelu: Callable[..., Tensor] = _define(
    Op(
        "bias_gelu",
        _GELU,
        gradient=Gradient(lambda y, *args: (args[:2], args[2:]), _gelu_gradients),
    )
)


def bias_gelu(x: Tensor, bias: Tensor | None, approximate: str = "tanh") -> Tensor:
    """gelu(x + bias). `approximate` is "tanh" or "none", as in torch."""
    return _gelu(x, bias, _is_erf(approximate))


_dropout_backward = _define(Op("dropout_backward", (leading("dy"), _P, SEED), [Output("dx")]))


def _dropout_saved(
    y: Tensor, x: Tensor, bias: Tensor | None, residual: Tensor, p: float, seed: Any
) -> Any:
    return (seed,), (p, None if bias is None else bias.dtype)


def _dropout_gradients(
    saved: Sequence[Any], others: Sequence[Any], needed: Sequence[bool], dy: Tensor
) -> Any:
    (seed,), (p, bias_dtype) = saved, others
    dx = dy if seed is None else _dropout_backward(dy, p, seed)
    return dx, _column_sums(dx, bias_dtype) if needed[1] else None, dy


_dropout: Callable[..., Tensor] = _define(
    Op(
        "bias_dropout_add",
        (leading("x"), per_column("bias"), Input("residual"), _P, SEED),
        gradient=Gradient(_dropout_saved, _dropout_gradients),
    )
)


def bias_dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor, p: float, training: bool = True
) -> Tensor:
    """dropout(x + bias, p) + residual. The backward pass redraws the mask, so none is stored."""
    p = _check.number("p", p, 0, 1)
    if not training or p == 0:
        return _dropout(x, bias, residual, 0.0, None)
    _check.tensor("x", x, DTYPES)
    return _dropout(x, bias, residual, p, new_seed(x))
