"""Scaled, masked and causal softmax."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core import checks as _check
from dsops._core.declare import Args, Gradient, Input, Op, Option, Output, leading, own_or_fp32
from dsops._core.registry import define

_SCALE = Option("scale", "Scalar")  # which unlike a float may be symbolic

_softmax_backward = define(
    Op("softmax_backward", (leading("y"), Input("dy"), _SCALE), [Output("dx")])
)


def _backward(
    saved: Sequence[Any], others: Sequence[Any], needed: Sequence[bool], dy: Tensor
) -> Any:
    (y, mask), (scale,) = saved, others
    if not needed[2]:
        return (_softmax_backward(y, dy, scale),)
    dz = _softmax_backward(y, dy, 1.0)
    return dz * scale, None, dz.to(mask.dtype).sum_to_size(mask.shape)


def _check_shapes(a: Args) -> None:
    shape = list(a.x.shape)
    if a.causal and len(shape) < 2:
        raise ValueError(f"x has shape {shape}; causal needs [..., queries, keys]")
    if a.mask is not None:
        pairs = zip(reversed(a.mask.shape), reversed(shape), strict=False)
        if a.mask.dim() > len(shape) or any(m != 1 and m != n for m, n in pairs):
            raise ValueError(
                f"mask has shape {list(a.mask.shape)}; expected one that broadcasts to {shape}"
            )


_softmax: Callable[..., Tensor] = define(
    Op(
        "softmax",
        (
            *(leading("x"), _SCALE),
            Input("mask", None, lambda a: (torch.bool, *own_or_fp32(a)), True, "broadcast"),
            *(Option("causal", "bool"), Option("align_last", "bool", default="False")),
        ),
        gradient=Gradient(lambda y, x, scale, mask, *_: ((y, mask), (scale,)), _backward),
        check=_check_shapes,
        whole_dims=lambda a: 2 if a.causal else 1,
    )
)


def softmax(
    x: Tensor,
    scale: float = 1.0,
    mask: Tensor | None = None,
    causal: bool = False,
    align: str = "first",
) -> Tensor:
    """softmax(x * scale) over the last dimension. A fully masked row gives zeros.

    `mask` broadcasts to x: True keeps an element, and a float is added after scaling. With
    `causal`, query i sees keys 0 to i. Both are as in scaled_dot_product_attention, and combine.
    With align="last" the last query sees the last key instead, as with a KV cache.
    """
    _check.choice("align", align, ("first", "last"))
    if align == "last" and not causal:
        raise ValueError("align is 'last', which places a causal mask; expected causal=True too")
    scale = _check.number("scale", scale, -3e38, 3e38)
    return _softmax(x, scale, mask, bool(causal), align == "last")
