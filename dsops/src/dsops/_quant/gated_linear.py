"""A gated MLP's two products with quantized weights and its gate, in one launch, for decoding."""

from collections.abc import Callable, Sequence

from torch import Tensor

from dsops._core.declare import Call, Op, Option, Output, float_input
from dsops._core.launch import row_count
from dsops._core.registry import define
from dsops._quant.linear import can_use_hopper_kernel
from dsops._quant.quantize import LAYOUT_OPTIONS, quantized_inputs
from dsops._quant.tensor import QuantizedTensor

_MAX_ROWS = 64  # with more, the launches no longer matter


def _weight_shape(call: Call) -> Sequence[int]:
    return (*call.data.shape[:1], call.x.shape[-1])


_GATE = quantized_inputs(_weight_shape)
_UP = [part._replace(name=f"up_{part.name}", label="") for part in _GATE]

_gated_linear_op: Callable[..., Tensor] = define(
    Op(
        "quantized_gated_linear",
        arguments=(
            float_input("x")._replace(layout="dense"),
            *_GATE,
            *_UP,
            *LAYOUT_OPTIONS,
            Option("activation", "int"),
        ),
        outputs=[Output("y", lambda call: (*call.x.shape[:-1], call.data.shape[0]))],
    )
)


def _scheme(q: QuantizedTensor) -> tuple[object, ...]:
    return q.shape, q.format, q.group_size, q.scale.dtype, q.offset is None, q.device


def is_fast(x: Tensor, gate: QuantizedTensor, up: QuantizedTensor) -> bool:
    """Elsewhere than on Hopper, two calls of `linear` are faster."""
    features, width = gate.shape
    return (
        0 < row_count(x) <= _MAX_ROWS
        and x.shape[-1] == width
        and _scheme(gate) == _scheme(up)
        and can_use_hopper_kernel(x, features, gate.group_size)
    )


def gated_linear(x: Tensor, gate: QuantizedTensor, up: QuantizedTensor, activation: int) -> Tensor:
    """activation(x @ gate.T) * (x @ up.T), with no gradient."""
    parts = (gate.data, gate.scale, gate.offset, up.data, up.scale, up.offset)
    return _gated_linear_op(x, *parts, gate.format, gate.group_size, activation)
