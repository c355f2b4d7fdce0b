"""The kernels that write fp8 matrices. None has a gradient."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsops._core import modes
from dsops._core.declare import Call, Input, Op, Option, Output, only_fp32
from dsops._core.launch import ceil_div
from dsops._core.registry import define
from dsops._ops.gates import GATES
from dsops._ops.matmul import as_rows
from dsops._quant.quantize import add_rms_norm_quantize, quantize_op, swiglu_quantize

MULTIPLE = 16  # every width is a multiple of this, as torch's fp8 product requires
_TRANSPOSE_SCRATCH_SIZE = 32


class Fp8Rows(NamedTuple):
    """The matrix codes * scale."""

    codes: Tensor  # [rows, width], e4m3 as uint8
    scale: Tensor  # [rows, 1], fp32


def _bf16(call: Call) -> Collection[torch.dtype]:
    return (torch.bfloat16,)


def _one_per_row(call: Call) -> Sequence[int]:
    return (call.first.shape[0], 1)


def _padded(rows: int) -> int:
    return ceil_div(rows, MULTIPLE) * MULTIPLE


def _weight_rows(call: Call) -> int:
    rows = call.first.shape[0]
    return rows if call.second is None else 2 * rows


_CODES = Output("codes", dtype=lambda call: torch.uint8)
_SCALE = Output("scale", _one_per_row, lambda call: torch.float32)

_gate_backward_op = define(
    Op(
        "fp8_gate_backward",
        arguments=(
            Input("gate", dtypes=_bf16, layout="dense"),
            Input("up", layout="dense"),
            Input("dy", layout="dense"),
            Option("activation", "int"),
        ),
        outputs=(
            _CODES._replace(
                name="gradient_codes",
                shape=lambda call: (call.gate.shape[0], 2 * call.gate.shape[1]),
            ),
            _SCALE._replace(name="gradient_scale"),
            _CODES,
            _SCALE,
        ),
    )
)
_transpose_op = define(
    Op(
        "fp8_transpose",
        arguments=(
            Input("scale", dtypes=only_fp32, layout="dense"),
            Input(
                "codes",
                shape=lambda call: (call.scale.shape[0], call.codes.shape[-1]),
                dtypes=lambda call: (torch.uint8,),
                layout="dense",
            ),
            Input("other_scale", layout="dense"),
            Option("is_second", "bool"),
        ),
        outputs=(
            _CODES._replace(
                name="new_codes",
                shape=lambda call: (call.codes.shape[1], _padded(call.codes.shape[0])),
            ),
            _SCALE._replace(name="new_scale", shape=lambda call: (call.codes.shape[1], 1)),
        ),
        scratch_size=lambda call: _TRANSPOSE_SCRATCH_SIZE,
    )
)
_transpose_weights_op = define(
    Op(
        "fp8_transpose_weights",
        arguments=(
            Input("first", dtypes=lambda call: (torch.float32, torch.bfloat16), layout="dense"),
            Input("second", optional=True, layout="dense"),
            Input("scale", lambda call: (_weight_rows(call), 1), only_fp32, layout="dense"),
        ),
        outputs=(
            _CODES._replace(
                name="new_codes",
                shape=lambda call: (call.first.shape[1], _padded(_weight_rows(call))),
            ),
            _SCALE._replace(name="new_scale", shape=lambda call: (call.first.shape[1], 1)),
        ),
        scratch_size=lambda call: _TRANSPOSE_SCRATCH_SIZE,
    )
)


def cast(x: Tensor) -> Fp8Rows:
    codes, scale, _ = quantize_op(as_rows(x.detach()), "fp8", x.shape[-1], True, None)
    return Fp8Rows(codes, scale)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Fp8Rows, Tensor]:
    """dsops.add_rms_norm, with its first result cast."""
    width = x.shape[-1]
    q, total = add_rms_norm_quantize(
        x.detach(), residual.detach(), weight.detach(), eps, "fp8", group_size=width
    )
    return Fp8Rows(q.data.view(-1, width), q.scale.view(-1, 1)), total


def gate(gate: Tensor, up: Tensor, gate_name: str) -> Fp8Rows:
    """cast(activation(gate) * up), for matrices in bf16."""
    if gate_name != "swiglu":
        return cast(GATES[gate_name].forward(gate, up))
    q = swiglu_quantize(gate, up, "fp8", group_size=gate.shape[-1])
    return Fp8Rows(q.data, q.scale)


def gate_backward(gate: Tensor, up: Tensor, dy: Tensor, gate_name: str) -> tuple[Fp8Rows, Fp8Rows]:
    """The casts of dgate and dup side by side, and of the gate's result."""
    results = _gate_backward_op(gate, up, dy, GATES[gate_name].activation)
    return Fp8Rows(*results[:2]), Fp8Rows(*results[2:])


def transpose_pair(a: Fp8Rows, b: Fp8Rows) -> tuple[Fp8Rows, Fp8Rows]:
    """Matrices c and d for which c @ d.T is a.T @ b.

    c is a.T with each column times some factor, and d is b.T with that column divided by it.
    """
    return (
        Fp8Rows(*_transpose_op(a.scale, a.codes, b.scale, False)),
        Fp8Rows(*_transpose_op(b.scale, b.codes, a.scale, True)),
    )


def _readable(weight: Tensor) -> Tensor:
    """Few models train fp16 weights, so those have no kernel. A view may start anywhere."""
    weight = weight.detach()
    if weight.dtype is torch.float16:
        return weight.bfloat16()
    if modes.is_compiling() or modes.needs_dispatcher((weight,)) or weight.data_ptr() % 16 == 0:
        return weight
    return weight.clone()


def transpose_weights(first: Tensor, second: Tensor | None, scale: Tensor) -> Fp8Rows:
    """The cast of cat([first, second]).T. `scale` is what `cast` gave for their rows."""
    second = None if second is None else _readable(second)
    return Fp8Rows(*_transpose_weights_op(_readable(first), second, scale))
