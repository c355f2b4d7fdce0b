"""The kernels of a gated MLP, for each activation. Only patched models call them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dsops._core.declare import Call, Input, Op, Option, Output, float_input
from dsops._core.registry import define
from dsops._ops.pointwise import ERF, geglu, swiglu

# The values of gated_linear's `activation`.
_SILU, _GELU_TANH, _GELU_EXACT = 0, 1, 2


class Gate(NamedTuple):
    # (gate, up) -> y
    forward: Callable[[Tensor, Tensor], Tensor]
    # (gate, up, dy) -> (dgate, dup, y). It computes y again, so the caller need not keep it.
    backward_and_forward: Callable[[Tensor, Tensor, Tensor], Any]
    # (x, gate_weight, up_weight) -> y, in one launch and with no gradient
    with_projections: Callable[[Tensor, Tensor, Tensor], Tensor]
    activation: int  # as the kernels know it


def _define_backward_and_forward(name: str, *options: Option) -> Callable[..., Any]:
    return define(
        Op(
            f"{name}_again_backward",
            arguments=(float_input("gate"), Input("up"), Input("dy"), *options),
            outputs=(Output("dgate"), Output("dup"), Output("y")),
            kernel_name=f"{name}_backward",
        )
    )


def _weight_shape(call: Call) -> Sequence[int]:
    return (*call.gate.shape[:1], call.x.shape[-1])


_swiglu_again_op = _define_backward_and_forward("swiglu")
_geglu_again_op = _define_backward_and_forward("geglu", ERF)
_gated_linear_op: Callable[..., Tensor] = define(
    Op(
        "gated_linear",
        arguments=(
            float_input("x"),
            Input("gate", _weight_shape, layout="dense"),
            Input("up", _weight_shape, layout="dense"),
            Option("activation", "int"),
        ),
        outputs=[Output("y", lambda call: (*call.x.shape[:-1], call.gate.shape[0]))],
    )
)

GATES = {
    "swiglu": Gate(
        forward=swiglu,
        backward_and_forward=_swiglu_again_op,
        with_projections=lambda x, gate, up: _gated_linear_op(x, gate, up, _SILU),
        activation=_SILU,
    ),
    "geglu, tanh": Gate(
        forward=geglu,
        backward_and_forward=lambda gate, up, dy: _geglu_again_op(gate, up, dy, False),
        with_projections=lambda x, gate, up: _gated_linear_op(x, gate, up, _GELU_TANH),
        activation=_GELU_TANH,
    ),
    "geglu, exact": Gate(
        forward=functools.partial(geglu, approximate="none"),
        backward_and_forward=lambda gate, up, dy: _geglu_again_op(gate, up, dy, True),
        with_projections=lambda x, gate, up: _gated_linear_op(x, gate, up, _GELU_EXACT),
        activation=_GELU_EXACT,
    ),
}
