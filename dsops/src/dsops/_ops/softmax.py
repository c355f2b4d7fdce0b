"""Scaled, masked and causal softmax."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core import checks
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
)
from dsops._core.registry import define

_SCALE = Option("scale", "Scalar")  # unlike a float, a Scalar may be symbolic

_softmax_backward_op = define(
    Op(
        "softmax_backward",
        arguments=(float_input("y"), Input("dy"), _SCALE),
        outputs=[Output("dx")],
    )
)


def _save(y: Tensor, x: Tensor, scale: float, mask: Tensor | None, *causal_options: bool) -> Saved:
    return (y, mask), (scale,)


def _gradients(
    tensors: Sequence[Any], constants: Sequence[Any], needs_grad: Sequence[bool], dy: Tensor
) -> Gradients:
    y, mask = tensors
    (scale,) = constants
    mask_needs_grad = needs_grad[2]
    if not mask_needs_grad:
        return (_softmax_backward_op(y, dy, scale),)
    dlogits = _softmax_backward_op(y, dy, 1.0)  # where the logits are x * scale + mask
    return dlogits * scale, None, dlogits.to(mask.dtype).sum_to_size(mask.shape)


def _broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    if len(shape) > len(target):
        return False
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return all(size == 1 or size == target_size for size, target_size in pairs)


def _check_shapes(call: Call) -> None:
    shape = list(call.x.shape)
    if call.causal and len(shape) < 2:
        raise ValueError(f"x has shape {shape}; causal needs [..., queries, keys]")
    if call.mask is not None and not _broadcasts_to(call.mask.shape, shape):
        raise ValueError(
            f"mask has shape {list(call.mask.shape)}; expected one that broadcasts to {shape}"
        )


_softmax_op: Callable[..., Tensor] = define(
    Op(
        "softmax",
        arguments=(
            float_input("x"),
            _SCALE,
            Input(
                "mask",
                shape=None,
                dtypes=lambda call: (torch.bool, call.x.dtype, torch.float32),
                optional=True,
                layout="broadcast",
            ),
            Option("causal", "bool"),
            Option("align_last", "bool", default="False"),
        ),
        gradient=Gradient(_save, _gradients),
        check=_check_shapes,
        unsharded_dims=lambda call: 2 if call.causal else 1,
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
    checks.choice("align", align, ("first", "last"))
    if align == "last" and not causal:
        raise ValueError("align is 'last', which places a causal mask; expected causal=True too")
    scale = checks.number("scale", scale, -3e38, 3e38)
    return _softmax_op(x, scale, mask, bool(causal), align == "last")
