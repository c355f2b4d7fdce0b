"""The kernels of a gated MLP, for each activation. Only patched models call them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from dsops._core.declare import Input, Op, Option, Output, leading
from dsops._core.registry import define
from dsops._ops.pointwise import geglu, swiglu


class Gate(NamedTuple):
    forward: Callable[[Tensor, Tensor], Tensor]
    backward_and_forward: Callable[..., Any]  # of gate, up and dy: dgate, dup and y
    with_projections: Callable[..., Tensor]  # of x and the two weights, with no gradient


def _again(name: str, *options: Option) -> Callable[..., Any]:
    arguments: tuple[Input | Option, ...] = (leading("gate"), Input("up"), Input("dy"), *options)
    outputs = (Output("dgate"), Output("dup"), Output("y"))
    return define(Op(f"{name}_again_backward", arguments, outputs, kernel=f"{name}_backward"))


_swiglu_again, _geglu_again = _again("swiglu"), _again("geglu", Option("erf", "bool"))
_WEIGHT = Input("gate", lambda a: (*a.gate.shape[:1], a.x.shape[-1]), layout="dense")
_gated_linear = define(
    Op(
        "gated_linear",
        (leading("x"), _WEIGHT, _WEIGHT._replace(name="up"), Option("activation", "int")),
        [Output("y", lambda a: (*a.x.shape[:-1], a.gate.shape[0]))],
    )
)

GATES = {
    "swiglu": Gate(swiglu, _swiglu_again, lambda *args: _gated_linear(*args, 0)),
    "geglu, tanh": Gate(
        geglu, lambda *args: _geglu_again(*args, False), lambda *args: _gated_linear(*args, 1)
    ),
    "geglu, exact": Gate(
        functools.partial(geglu, approximate="none"),
        lambda *args: _geglu_again(*args, True),
        lambda *args: _gated_linear(*args, 2),
    ),
}
