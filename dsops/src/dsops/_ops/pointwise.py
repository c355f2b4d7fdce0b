"""Activations and dropout."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from dsops._core import checks
from dsops._core.declare import (
    SEED,
    Gradient,
    Gradients,
    Input,
    Op,
    Option,
    Output,
    Saved,
    column_input,
    float_input,
    save_arguments,
)
from dsops._core.launch import DTYPES, new_seed
from dsops._core.registry import define
from dsops._ops.matmul import column_sums

# The number of inputs of each op that `elementwise` has declared. The selftest checks them all.
ELEMENTWISE_OPS: dict[str, int] = {}

ERF = Option("erf", "bool")  # chooses the exact GELU over its tanh approximation
_PROBABILITY = Option("p", "float")


def _define_pointwise(op: Op) -> Callable[..., Any]:
    """These ops reduce nothing, so a DTensor may be sharded along any dimension."""
    return define(op._replace(unsharded_dims=lambda call: 0))


def elementwise(
    name: str, *input_names: str, options: Sequence[Option] = ()
) -> Callable[..., Tensor]:
    """Declares NAME(inputs) -> y, and NAME_backward(inputs, dy) -> dINPUT for each input."""
    first_name, *other_names = input_names
    inputs = [float_input(first_name), *map(Input, other_names)]
    backward_op = _define_pointwise(
        Op(
            f"{name}_backward",
            arguments=(*inputs, Input("dy"), *options),
            outputs=[Output(f"d{input_name}") for input_name in input_names],
        )
    )

    def gradients(
        tensors: Sequence[Any], constants: Sequence[Any], needs_grad: Sequence[bool], dy: Tensor
    ) -> Gradients:
        result = backward_op(*tensors, dy, *constants)
        return tuple(result) if other_names else (result,)

    ELEMENTWISE_OPS[name] = len(inputs)
    gradient = Gradient(save_arguments(len(inputs)), gradients)
    return _define_pointwise(Op(name, arguments=(*inputs, *options), gradient=gradient))


def _uses_erf(approximate: str) -> bool:
    checks.choice("approximate", approximate, ("tanh", "none"))
    return approximate == "none"


_swiglu_op = elementwise("swiglu", "gate", "up")
_geglu_op = elementwise("geglu", "gate", "up", options=[ERF])


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up."""
    return _swiglu_op(gate, up)


def geglu(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Tensor:
    """gelu(gate) * up. `approximate` is "tanh" or "none", as in torch."""
    return _geglu_op(gate, up, _uses_erf(approximate))


_bias_gelu_backward_op = _define_pointwise(
    Op(
        "bias_gelu_backward",
        arguments=(float_input("x"), column_input("bias"), ERF, Input("dy")),
        outputs=[Output("dx")],
    )
)


def _bias_gelu_gradients(
    tensors: Sequence[Any], constants: Sequence[Any], needs_grad: Sequence[bool], dy: Tensor
) -> Gradients:
    x, bias = tensors
    (erf,) = constants
    dx = _bias_gelu_backward_op(x, bias, erf, dy)
    dbias = column_sums(dx, bias.dtype) if needs_grad[1] else None
    return dx, dbias


_bias_gelu_op: Callable[..., Tensor] = _define_pointwise(
    Op(
        "bias_gelu",
        arguments=(float_input("x"), column_input("bias"), ERF),
        gradient=Gradient(save_arguments(tensor_count=2), _bias_gelu_gradients),
    )
)


def bias_gelu(x: Tensor, bias: Tensor | None, approximate: str = "tanh") -> Tensor:
    """gelu(x + bias). `approximate` is "tanh" or "none", as in torch."""
    return _bias_gelu_op(x, bias, _uses_erf(approximate))


_dropout_backward_op = _define_pointwise(
    Op(
        "dropout_backward",
        arguments=(float_input("dy"), _PROBABILITY, SEED),
        outputs=[Output("dx")],
    )
)


def _save_dropout(
    y: Tensor, x: Tensor, bias: Tensor | None, residual: Tensor, p: float, seed: Tensor | None
) -> Saved:
    bias_dtype = None if bias is None else bias.dtype
    return (seed,), (p, bias_dtype)


def _dropout_gradients(
    tensors: Sequence[Any], constants: Sequence[Any], needs_grad: Sequence[bool], dy: Tensor
) -> Gradients:
    (seed,) = tensors
    p, bias_dtype = constants
    dx = dy if seed is None else _dropout_backward_op(dy, p, seed)
    dbias = column_sums(dx, bias_dtype) if needs_grad[1] else None
    return dx, dbias, dy


_bias_dropout_add_op: Callable[..., Tensor] = _define_pointwise(
    Op(
        "bias_dropout_add",
        arguments=(float_input("x"), column_input("bias"), Input("residual"), _PROBABILITY, SEED),
        gradient=Gradient(_save_dropout, _dropout_gradients),
    )
)


def bias_dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor, p: float, training: bool = True
) -> Tensor:
    """dropout(x + bias, p) + residual. The backward pass redraws the mask, so none is stored."""
    p = checks.number("p", p, 0, 1)
    if not training or p == 0:
        return _bias_dropout_add_op(x, bias, residual, 0.0, None)
    checks.tensor("x", x, DTYPES)  # before new_seed reads its device
    return _bias_dropout_add_op(x, bias, residual, p, new_seed(x))
