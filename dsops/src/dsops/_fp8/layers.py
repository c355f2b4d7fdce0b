"""A linear layer and a gated MLP in fp8, with their gradients.

Autograd knows nothing of an Fp8Rows. So each function also takes the wide tensor that its rows
stand for, and returns that tensor's gradient, but never reads it. Autograd casts each gradient
from bf16 to the dtype that it needs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dsops._fp8 import casts, products
from dsops._fp8.casts import Fp8Rows
from dsops._ops.matmul import column_sums
from dsops._ops.norm import norm_backward_op

_NO_ROWS = (None, None)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        x_codes: Tensor,
        x_scale: Tensor,
        passes_input: bool,
    ) -> Any:
        x_rows, weight_rows = Fp8Rows(x_codes, x_scale), casts.cast(weight)
        saved_rows = x_rows if weight.requires_grad else _NO_ROWS
        ctx.save_for_backward(weight, weight_rows.scale, *saved_rows)
        y = _shaped_like(products.linear(x_rows, weight_rows, bias), x)
        if not passes_input:
            return y
        ctx.set_materialize_grads(False)
        return y, x.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor | None, dx_so_far: Tensor | None = None) -> Any:
        if dy is None:
            return dx_so_far, None, None, None, None, None
        weight, weight_scale, *x_rows = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias = ctx.needs_input_grad[:3]
        dy_rows = casts.cast(dy)
        dx = dweight = dbias = None
        if needs_dx:
            dx = products.linear(dy_rows, casts.transpose_weights(weight, None, weight_scale))
            dx = dx.view(*dy.shape[:-1], -1)
            if dx_so_far is not None:
                dx = dx_so_far.add_(dx)
        if needs_dweight:
            dweight = products.weight_gradient(dy_rows, Fp8Rows(*x_rows))
        if needs_dbias:
            dbias = column_sums(dy, torch.float32)
        return dx, dweight, dbias, None, None, None


class _GatedMLP(torch.autograd.Function):
    """Keeps gate and up. The gate's backward kernel writes their product again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_weight: Tensor,
        up_weight: Tensor,
        down_weight: Tensor,
        x_codes: Tensor,
        x_scale: Tensor,
        gate_name: str,
    ) -> Tensor:
        x_rows = Fp8Rows(x_codes, x_scale)
        weights = (gate_weight, up_weight, down_weight)
        gate_rows, up_rows, down_rows = (casts.cast(weight) for weight in weights)
        gate = products.linear(x_rows, gate_rows)
        up = products.linear(x_rows, up_rows)
        y = products.linear(casts.gate(gate, up, gate_name), down_rows)

        gate_up_scale = torch.cat([gate_rows.scale, up_rows.scale])
        saved_rows = x_rows if gate_weight.requires_grad or up_weight.requires_grad else _NO_ROWS
        ctx.save_for_backward(gate, up, gate_up_scale, down_rows.scale, *weights, *saved_rows)
        ctx.gate_name = gate_name
        return _shaped_like(y, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        gate, up, gate_up_scale, down_scale, gate_weight, up_weight, down_weight, *x_rows = (
            ctx.saved_tensors
        )
        needs_dx, needs_dgate, needs_dup, needs_ddown = ctx.needs_input_grad[:4]
        dy_rows = casts.cast(dy)
        dhidden = products.linear(dy_rows, casts.transpose_weights(down_weight, None, down_scale))
        dgate_up, hidden = casts.gate_backward(gate, up, dhidden, ctx.gate_name)
        del dhidden  # before the other gradients are allocated
        dx = dgate_weight = dup_weight = ddown_weight = None
        if needs_ddown:
            ddown_weight = products.weight_gradient(dy_rows, hidden)
        del hidden
        if needs_dx:
            transposed = casts.transpose_weights(gate_weight, up_weight, gate_up_scale)
            dx = products.linear(dgate_up, transposed).view(*dy.shape[:-1], -1)
        if needs_dgate or needs_dup:
            dgate_weight, dup_weight = products.weight_gradient(dgate_up, Fp8Rows(*x_rows)).chunk(2)
        return dx, dgate_weight, dup_weight, ddown_weight, None, None, None


class _AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Any:
        rows, total = casts.add_rms_norm(x, residual, weight, eps)
        ctx.save_for_backward(total, weight)
        ctx.eps = eps
        ctx.mark_non_differentiable(*rows)
        ctx.set_materialize_grads(False)
        return x.new_empty(1).expand(x.shape), total, *rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dtotal: Tensor, *_: None) -> Any:
        total, weight = ctx.saved_tensors
        dx, dweight, _dbias = norm_backward_op(total, weight, dy, dtotal, None, ctx.eps, False, 0.0)
        return dx, dx, dweight, None


def _shaped_like(y: Tensor, x: Tensor) -> Tensor:
    """Autograd lets nobody write to a function's result if that is a view, so this is none."""
    return y.to(x.dtype).view(*x.shape[:-1], y.shape[1]).detach()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Linear.apply(x, weight, bias, *casts.cast(x), False)  # type: ignore[no-any-return]


def linear_and_input(
    x: Tensor, x_rows: Fp8Rows, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Also returns x, for the next layer that takes it. This layer adds to that one's dx."""
    return _Linear.apply(x, weight, bias, *x_rows, True)  # type: ignore[no-any-return]


def gated_mlp(x: Tensor, weights: Sequence[Tensor], gate_name: str) -> Tensor:
    """`weights` are those of gate, up and down."""
    return _GatedMLP.apply(x, *weights, *casts.cast(x), gate_name)  # type: ignore[no-any-return]


def add_norm_and_mlp(
    x: Tensor,
    residual: Tensor,
    norm_weight: Tensor,
    eps: float,
    weights: Sequence[Tensor],
    gate_name: str,
) -> Tensor:
    """total + gated_mlp(rms_norm(total)), where total = x + residual."""
    unwritten_norm, total, *rows = _AddRmsNorm.apply(x, residual, norm_weight, eps)
    return total + _GatedMLP.apply(unwritten_norm, *weights, *rows, gate_name)  # type: ignore[no-any-return]
