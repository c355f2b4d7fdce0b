"""Rotary position embedding."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core.declare import Args, Gradient, Input, Op, Option, Output, leading, own_or_fp32
from dsops._core.modes import in_transform
from dsops._core.registry import define


def _seq_dim(a: Args) -> int:
    return 2 if a.heads_first else 1


def _check_shapes(names: Sequence[str], a: Args) -> None:
    order = "heads, seq" if a.heads_first else "seq, heads"
    for name in names:
        if (x := getattr(a, name)).dim() != 4:
            raise ValueError(f"{name} has shape {list(x.shape)}; expected [batch, {order}, dim]")
        if any(x.shape[d] != a.first.shape[d] for d in (0, _seq_dim(a), 3)):
            raise ValueError(f"{name} has shape {list(x.shape)}; expected q's, but for the heads")
    batch, seq, dim = (a.first.shape[d] for d in (0, _seq_dim(a), 3))

    def is_per_token(shape: Sequence[int]) -> bool:
        has_batch = len(shape) == 2 and (shape[0] == batch or shape[0] == 1)
        return (len(shape) == 1 or has_batch) and shape[-1] == seq

    if a.positions is None:
        fits, expected = is_per_token(a.cos.shape[:-1]), f"[{seq}, N] or [{batch}, {seq}, N]"
    elif is_per_token(a.positions.shape):
        fits, expected = a.cos.dim() == 2, "[positions, N]"
    else:
        shape = list(a.positions.shape)
        raise ValueError(f"positions has shape {shape}; expected [{seq}] or [{batch}, {seq}]")
    if not fits or a.cos.shape[-1] * (1 if getattr(a, "per_column", False) else 2) > dim:
        raise ValueError(
            f"cos has shape {list(a.cos.shape)}; expected {expected}, "
            f"where N is half the rotated columns: at most {dim // 2}"
        )


def _token_axes(shape: Sequence[int], a: Args) -> Mapping[int, int]:
    has_batch = len(shape) == 2 and shape[0] == a.first.shape[0]
    return {_seq_dim(a): len(shape) - 1} | ({0: 0} if has_batch else {})


def _table_axes(a: Args) -> Mapping[int, int]:
    return _token_axes(a.cos.shape[:-1], a) if a.positions is None else {}


def _table_gradients(x: Tensor, dy: Tensor, a: Args) -> list[Tensor]:
    """Learned angles are rare, so torch's own ops serve."""
    pairs, heads = a.cos.shape[-1], 1 if a.heads_first else 2

    def halves(t: Tensor) -> tuple[Tensor, Tensor]:
        rotated = t.narrow(-1, 0, 2 * pairs).float()
        if a.interleaved:
            return rotated[..., ::2], rotated[..., 1::2]
        return rotated[..., :pairs], rotated[..., pairs:]

    (u, v), (du, dv) = halves(x), halves(dy)
    per_token = [(u * du + v * dv).sum(heads), a.sign * (u * dv - v * du).sum(heads)]
    if a.positions is None:
        return [part.sum_to_size(a.cos.shape) for part in per_token]
    index = a.positions.expand(per_token[0].shape[:2]).reshape(-1)
    return [
        part.new_zeros(a.cos.shape).index_add(0, index, part.reshape(len(index), pairs))
        for part in per_token
    ]


def _define(
    name: str, inputs: Sequence[Input], outputs: Sequence[Output], *more: Option
) -> Callable[..., Any]:
    count = len(inputs)

    def save(_: Any, *args: Any) -> Any:
        cos, sin, interleaved, sign, positions, *layout = args[count:]
        # Under nested transforms, an outer one may want a gradient that the tables do not show.
        is_needed = cos.requires_grad or sin.requires_grad or in_transform()
        return (cos, sin, positions, *args[:count] * is_needed), (interleaved, sign, *layout)

    def backward(
        saved: Sequence[Any], others: Sequence[Any], needed: Sequence[bool], *dys: Tensor
    ) -> Any:
        (cos, sin, positions, *xs), (interleaved, sign, *layout) = saved, others
        dxs = call(*dys, cos, sin, interleaved, -sign, positions, *layout)
        dxs = dxs if count > 1 else (dxs,)
        if not (needed[count] or needed[count + 1]):
            return dxs
        a = op.named((*xs, cos, sin, interleaved, sign, positions, *layout))
        if getattr(a, "per_column", False):
            raise NotImplementedError(
                "dsops has no gradient for a transformers model's cos and sin"
            )
        parts = [_table_gradients(x, dy, a) for x, dy in zip(xs, dys, strict=True)]
        dcos, dsin = (sum(column[1:], column[0]) for column in zip(*parts, strict=True))
        return *dxs, dcos.to(cos.dtype), dsin.to(sin.dtype)

    arguments: Sequence[Input | Option] = (
        *inputs,
        Input("cos", None, own_or_fp32, axes=_table_axes),
        Input("sin", lambda a: a.cos.shape, own_or_fp32, axes=_table_axes),
        Option("interleaved", "bool"),
        Option("sign", "float"),
        Input(
            "positions",
            None,
            lambda a: (torch.int64,),
            True,
            axes=lambda a: _token_axes(a.positions.shape, a),
            default="None",
        ),
        Option("heads_first", "bool", default="False"),
        *more,
    )
    names = [declared.name for declared in inputs]
    op = Op(name, arguments, outputs, Gradient(save, backward), lambda a: _check_shapes(names, a))
    call = define(op)
    return call


_rotary: Callable[..., Tensor] = _define("rotary", [leading("x")], [Output("y")])
_rotary_qk: Callable[..., tuple[Tensor, Tensor]] = _define(
    "rotary_qk",
    [leading("q"), Input("k", None, axes=lambda a: {0: 0, 1: 1, 2: 2})],
    [Output("q_out"), Output("k_out", lambda a: a.k.shape)],
    Option("per_column", "bool", default="False"),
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
    return _rotary(x, cos, sin, bool(interleaved), 1.0, positions, bool(heads_first))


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
    return _rotary_qk(q, k, cos, sin, bool(interleaved), 1.0, positions, bool(heads_first), False)


def rotary_per_column(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_first: bool
) -> tuple[Tensor, Tensor]:
    """As in transformers, cos and sin have an entry for each rotated column."""
    return _rotary_qk(q, k, cos, sin, False, 1.0, None, heads_first, True)
