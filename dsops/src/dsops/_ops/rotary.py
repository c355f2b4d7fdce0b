"""Rotary position embedding.

`cos` and `sin` are called the tables. The kernels take a `sign` for the angles, because the
gradient of a rotation is the opposite rotation.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core.declare import (
    Call,
    Gradient,
    Gradients,
    Input,
    Op,
    Option,
    Output,
    Saved,
    float_input,
    same_dtype_or_fp32,
)
from dsops._core.modes import in_transform
from dsops._core.registry import define


def _seq_dim(call: Call) -> int:
    return 2 if call.heads_first else 1


def _batch_seq_width(x: Tensor, call: Call) -> tuple[int, int, int]:
    return x.shape[0], x.shape[_seq_dim(call)], x.shape[3]


def _check_four_dims(name: str, x: Tensor, call: Call) -> None:
    if x.dim() != 4:
        order = "heads, seq" if call.heads_first else "seq, heads"
        raise ValueError(f"{name} has shape {list(x.shape)}; expected [batch, {order}, dim]")


def _is_per_token(shape: Sequence[int], batch: int, seq: int) -> bool:
    """Whether the shape is [seq], [1, seq] or [batch, seq]."""
    if len(shape) == 1:
        return shape[0] == seq
    return len(shape) == 2 and (shape[0] == batch or shape[0] == 1) and shape[1] == seq


def _check_tables(call: Call) -> None:
    columns_per_angle = 1 if call.per_column else 2
    batch, seq, width = _batch_seq_width(call.first, call)
    if call.positions is None:
        has_right_rows = _is_per_token(call.cos.shape[:-1], batch, seq)
        expected = f"[{seq}, N] or [{batch}, {seq}, N]"
    elif _is_per_token(call.positions.shape, batch, seq):
        has_right_rows = call.cos.dim() == 2
        expected = "[positions, N]"
    else:
        shape = list(call.positions.shape)
        raise ValueError(f"positions has shape {shape}; expected [{seq}] or [{batch}, {seq}]")
    if not has_right_rows or call.cos.shape[-1] * columns_per_angle > width:
        raise ValueError(
            f"cos has shape {list(call.cos.shape)}; expected {expected}, "
            f"where N is half the rotated columns: at most {width // 2}"
        )


def _check_rotary(call: Call) -> None:
    _check_four_dims("x", call.x, call)
    _check_tables(call)


def _check_rotary_qk(call: Call) -> None:
    _check_four_dims("q", call.q, call)
    _check_four_dims("k", call.k, call)
    if _batch_seq_width(call.k, call) != _batch_seq_width(call.q, call):
        raise ValueError(f"k has shape {list(call.k.shape)}; expected q's, but for the heads")
    _check_tables(call)


def _dims_shared_by_tokens(token_shape: Sequence[int], call: Call) -> Mapping[int, int]:
    """For an input that starts with [seq] or [batch, seq]."""
    shared = {_seq_dim(call): len(token_shape) - 1}
    if len(token_shape) == 2 and token_shape[0] == call.first.shape[0]:
        shared[0] = 0
    return shared


def _dims_shared_by_tables(call: Call) -> Mapping[int, int]:
    if call.positions is not None:
        return {}
    return _dims_shared_by_tokens(call.cos.shape[:-1], call)


# The arguments that follow the tensors to rotate.
_ANGLES = (
    Input("cos", None, same_dtype_or_fp32, shared_dims=_dims_shared_by_tables),
    Input(
        "sin", lambda call: call.cos.shape, same_dtype_or_fp32, shared_dims=_dims_shared_by_tables
    ),
    Option("interleaved", "bool"),
    Option("sign", "float"),
    Input(
        "positions",
        shape=None,
        dtypes=lambda call: (torch.int64,),
        optional=True,
        shared_dims=lambda call: _dims_shared_by_tokens(call.positions.shape, call),
        default="None",
    ),
    Option("heads_first", "bool", default="False"),
    Option("per_column", "bool", default="False"),
)


def _split_pairs(x: Tensor, pair_count: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The first and the second member of every rotated pair, in fp32."""
    rotated = x.narrow(-1, 0, 2 * pair_count).float()
    if interleaved:
        return rotated[..., ::2], rotated[..., 1::2]
    return rotated[..., :pair_count], rotated[..., pair_count:]


def _sum_into_table(per_token: Tensor, table: Tensor, positions: Tensor | None) -> Tensor:
    """Adds up the gradients of the tokens that use the same row of a table."""
    if positions is None:
        return per_token.sum_to_size(table.shape)
    rows = positions.expand(per_token.shape[:2]).reshape(-1)
    by_token = per_token.reshape(len(rows), table.shape[-1])
    return per_token.new_zeros(table.shape).index_add(0, rows, by_token)


def _table_gradients(
    x: Tensor, dy: Tensor, cos: Tensor, positions: Tensor | None, constants: Sequence[Any]
) -> tuple[Tensor, Tensor]:
    """dcos and dsin, in fp32. Learned angles are rare, so these have no kernel."""
    interleaved, sign, heads_first, per_column = constants
    if per_column:
        raise NotImplementedError("dsops has no gradient for a transformers model's cos and sin")
    heads_dim = 1 if heads_first else 2
    u, v = _split_pairs(x, cos.shape[-1], interleaved)
    du, dv = _split_pairs(dy, cos.shape[-1], interleaved)
    dcos = (u * du + v * dv).sum(heads_dim)
    dsin = sign * (u * dv - v * du).sum(heads_dim)
    return _sum_into_table(dcos, cos, positions), _sum_into_table(dsin, cos, positions)


def _saver(input_count: int) -> Callable[..., Saved]:
    """The rotated inputs are saved last, and only for the gradients of the tables."""

    def save(output: Any, *args: Any) -> Saved:
        cos, sin, interleaved, sign, positions, *layout = args[input_count:]
        constants = (interleaved, sign, *layout)
        # Under nested transforms, an outer one may want a gradient that the tables do not show.
        if cos.requires_grad or sin.requires_grad or in_transform():
            return (cos, sin, positions, *args[:input_count]), constants
        return (cos, sin, positions), constants

    return save


def _rotary_gradients(
    tensors: Sequence[Any], constants: Sequence[Any], needs_grad: Sequence[bool], dy: Tensor
) -> Gradients:
    cos, sin, positions = tensors[:3]
    interleaved, sign, heads_first, per_column = constants
    dx = _rotary_op(dy, cos, sin, interleaved, -sign, positions, heads_first, per_column)
    if not (needs_grad[1] or needs_grad[2]):
        return (dx,)
    (x,) = tensors[3:]
    dcos, dsin = _table_gradients(x, dy, cos, positions, constants)
    return dx, dcos.to(cos.dtype), dsin.to(sin.dtype)


def _rotary_qk_gradients(
    tensors: Sequence[Any],
    constants: Sequence[Any],
    needs_grad: Sequence[bool],
    dq_out: Tensor,
    dk_out: Tensor,
) -> Gradients:
    cos, sin, positions = tensors[:3]
    interleaved, sign, heads_first, per_column = constants
    dq, dk = _rotary_qk_op(
        dq_out, dk_out, cos, sin, interleaved, -sign, positions, heads_first, per_column
    )
    if not (needs_grad[2] or needs_grad[3]):
        return dq, dk
    q, k = tensors[3:]
    dcos_from_q, dsin_from_q = _table_gradients(q, dq_out, cos, positions, constants)
    dcos_from_k, dsin_from_k = _table_gradients(k, dk_out, cos, positions, constants)
    dcos = dcos_from_q + dcos_from_k
    dsin = dsin_from_q + dsin_from_k
    return dq, dk, dcos.to(cos.dtype), dsin.to(sin.dtype)


_rotary_op: Callable[..., Tensor] = define(
    Op(
        "rotary",
        arguments=(float_input("x"), *_ANGLES),
        gradient=Gradient(_saver(input_count=1), _rotary_gradients),
        check=_check_rotary,
    )
)
_rotary_qk_op: Callable[..., tuple[Tensor, Tensor]] = define(
    Op(
        "rotary_qk",
        arguments=(
            float_input("q"),
            Input("k", shape=None, shared_dims=lambda call: {0: 0, 1: 1, 2: 2}),
            *_ANGLES,
        ),
        outputs=(Output("q_out"), Output("k_out", lambda call: call.k.shape)),
        gradient=Gradient(_saver(input_count=2), _rotary_qk_gradients),
        check=_check_rotary_qk,
    )
)


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    positions: Tensor | None = None,
    heads_first: bool = False,
) -> Tensor:
    """Rotates the first `rotated` columns of x [batch, seq, heads, dim], and copies the rest.

    cos and sin are [seq, rotated / 2] or [batch, seq, rotated / 2], in fp32 or x's dtype. Pair i is
    columns (i, rotated / 2 + i) as in GPT-NeoX, or with `interleaved` (2 i, 2 i + 1) as in GPT-J.
    `positions`, [seq] or [batch, seq], picks each token's row of cos and sin; one beyond them gives
    NaN. With `heads_first`, x is [batch, heads, seq, dim].
    """
    return _rotary_op(x, cos, sin, bool(interleaved), 1.0, positions, bool(heads_first), False)


def rotary_qk(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    positions: Tensor | None = None,
    heads_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rotary` of both, in one launch. They may differ in their number of heads."""
    return _rotary_qk_op(
        q, k, cos, sin, bool(interleaved), 1.0, positions, bool(heads_first), False
    )


def rotate_each(
    tensors: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    heads_first: bool,
    per_column: bool,
) -> Sequence[Tensor]:
    """`rotary` of one tensor, or `rotary_qk` of two.

    With `per_column` the tables have an entry for each rotated column, as most in transformers do.
    """
    angles = (cos, sin, interleaved, 1.0, None, heads_first, per_column)
    if len(tensors) == 1:
        return (_rotary_op(*tensors, *angles),)
    return _rotary_qk_op(*tensors, *angles)
