"""Logits and their gradient, neither of which is computed unless somebody reads it.

The graph has the shape of the model's own: output layer -> logits -> loss. So hooks, retain_grad
and autograd.grad find the logits where they expect them. The loss sends back a deferred gradient.
If that reaches the output layer unread, the layer takes the gradients that the fused loss found.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dsops._core import autocast, modes
from dsops._ops.linear_loss import summed_loss_backward, summed_loss_forward
from dsops._ops.loss import logits_gradient
from dsops._patch.deferred import Formula, Step, deferred, formula_of


@dataclasses.dataclass
class _Product:
    """One call of the output layer. Copies of this compare equal."""

    call_id: object
    needs_grad: tuple[bool, ...]  # for x, the weight and the bias
    # Private copies of x, the weight, and the bias or None. Fused optimizers and writes to `.data`
    # change a tensor and leave no sign, so nothing short of a copy keeps the logits right.
    tensors: tuple[Any, ...] = dataclasses.field(compare=False)
    was_computed: bool = dataclasses.field(default=False, compare=False)

    @property
    def dtype(self) -> torch.dtype:
        x: Tensor = self.tensors[0]
        return x.dtype

    def compute(self) -> Tensor:
        self.was_computed = True
        return functional.linear(*self.tensors)


class _Transform(NamedTuple):
    """softcap * tanh(scale * product / softcap), or without a cap, scale * product."""

    scale: float
    softcap: float | None


def _as_transform(formula: Formula | None) -> _Transform | None:
    """What the model has done to its logits, if the fused loss can do the same."""
    if formula is None or not isinstance(formula.source, _Product):
        return None
    factors = [1.0]  # the factor before tanh, and then any after it
    for name, operand in formula.steps:
        if name == "tanh":
            factors.append(1.0)
        elif name == "mul" and 1e-6 < operand < 1e6:
            factors[-1] *= operand
        elif name == "div" and 1e-6 < operand < 1e6:
            factors[-1] *= 1 / operand
        elif not (name == "cast" and operand == torch.float32):
            return None
    tanh_count = len(factors) - 1
    scale = math.prod(factors)
    could_overflow = scale > 1.001 and formula.source.dtype is torch.float16
    if tanh_count > 1 or could_overflow:
        return None
    softcap = factors[1] if tanh_count == 1 else None
    return _Transform(1.0 if math.isclose(scale, 1) else scale, softcap)


def _scale_layer(layer: Sequence[Any], scale: float) -> tuple[Any, ...]:
    """Scaling x and the bias scales the logits. Their gradients take the same factor."""
    x, weight, bias = layer
    if scale != 1:
        x = None if x is None else x * scale
        bias = None if bias is None else bias * scale
    return x, weight, bias


@dataclasses.dataclass(eq=False)
class _LossGradient:
    """The gradient of the summed loss with respect to the logits."""

    product: _Product
    steps: tuple[Step, ...]  # from the product to the logits
    transform: _Transform
    target: Tensor
    ignore_index: int
    dsum: Tensor
    unit_gradients: tuple[Any, ...]

    def compute(self) -> Tensor:
        logits = Formula(self.product, self.steps).compute()
        return logits_gradient(logits, self.target, self.ignore_index, self.dsum)

    def backward_steps(self) -> tuple[Step, ...]:
        """What autograd does to this on its way to the output layer, if nobody interferes."""
        steps = []
        dtype = self.product.dtype
        for index, step in enumerate(self.steps):
            if step.name == "tanh":
                tanh_result = Formula(self.product, self.steps[: index + 1])
                steps.append(Step("tanh_backward", tanh_result))
            elif step.name == "cast":
                steps.append(Step("cast", dtype))
                dtype = step.operand
            else:
                steps.append(step)
        return tuple(reversed(steps))

    def layer_gradients(self, needs_grad: tuple[bool, ...]) -> tuple[Any, ...]:
        scale, softcap = self.transform
        layer = _scale_layer(self.product.tensors, scale)
        gradients = summed_loss_backward(
            layer,
            self.target,
            self.ignore_index,
            softcap,
            needs_grad,
            self.unit_gradients,
            self.dsum,
        )
        return _scale_layer(gradients, scale)


def _untouched_loss_gradient(dy: Tensor, call_id: object) -> _LossGradient | None:
    """The source of dy, if it came from the loss of this call and nobody has changed it."""
    formula = formula_of(dy)
    if formula is None or not isinstance(formula.source, _LossGradient):
        return None
    source = formula.source
    if source.product.call_id is call_id and formula.steps == source.backward_steps():
        return source
    return None


class _OutputLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, copies: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.call_id = object()
        product = _Product(ctx.call_id, ctx.needs_input_grad[:3], copies)
        return deferred(Formula(product), (*x.shape[:-1], len(weight)), x.dtype, x.device)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_grad = ctx.needs_input_grad[:3]
        if loss_gradient := _untouched_loss_gradient(dy, ctx.call_id):
            return *loss_gradient.layer_gradients(needs_grad), None
        dy_rows = dy.reshape(-1, len(weight))
        dx = dy @ weight if needs_grad[0] else None
        dweight = dy_rows.T @ x.reshape(len(dy_rows), -1) if needs_grad[1] else None
        dbias = dy_rows.sum(0) if needs_grad[2] else None
        return dx, dweight, dbias, None


class _NoSecondDerivative(torch.autograd.Function):
    """Makes a gradient depend on the loss, so that differentiating it raises an error."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, loss: Tensor) -> Tensor:
        return gradient.view_as(gradient)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        raise NotImplementedError("dsops has no second derivatives (of linear_cross_entropy)")


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, ignore_index: int) -> Tensor:
        formula: Any = formula_of(logits)
        transform: Any = _as_transform(formula)
        product = formula.source
        loss, unit_gradients = summed_loss_forward(
            _scale_layer(product.tensors, transform.scale),
            target,
            ignore_index,
            transform.softcap,
            product.needs_grad,
        )
        # backward frees saved tensors but not attributes, so the product is kept without them.
        ctx.save_for_backward(loss, target.clone(), *product.tensors, *unit_gradients)
        ctx.product = dataclasses.replace(product, tensors=())
        ctx.steps, ctx.transform, ctx.ignore_index = formula.steps, transform, ignore_index
        ctx.layout = (logits.shape, logits.dtype, logits.device)
        return loss

    @staticmethod
    def backward(ctx: Any, dsum: Tensor) -> tuple[Tensor, None, None]:
        loss, target, x, weight, bias, *unit_gradients = ctx.saved_tensors
        gradient = _LossGradient(
            dataclasses.replace(ctx.product, tensors=(x, weight, bias)),
            ctx.steps,
            ctx.transform,
            target,
            ctx.ignore_index,
            dsum.clone(),
            tuple(unit_gradients),
        )
        if torch.is_grad_enabled():  # create_graph=True
            return _NoSecondDerivative.apply(gradient.compute(), loss), None, None
        if modes.needs_dispatcher((dsum,)):
            return gradient.compute(), None, None
        return deferred(Formula(gradient), *ctx.layout), None, None


def deferred_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """linear(x, weight, bias), deferred."""
    x = x.clone()  # autograd keeps this copy too, so the original can be freed
    inputs = autocast.cast_for_matmul(x, weight, bias)
    copies: list[Tensor | None] = [inputs[0].detach()]
    for original, tensor in zip((weight, bias), inputs[1:], strict=True):
        if original is None:
            copies.append(None)
        elif tensor is not original:  # autocast has made a copy
            copies.append(tensor.detach())
        else:
            copies.append(original.detach().clone())
    return _OutputLayer.apply(*inputs, tuple(copies))  # type: ignore[no-any-return]


def can_fuse(logits: Tensor) -> bool:
    """Whether these are unread logits, and the fused loss can do what the model did to them."""
    return _as_transform(formula_of(logits)) is not None


def fused_summed_loss(logits: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """The summed cross entropy of logits that `can_fuse`, which stay uncomputed."""
    return _SummedLoss.apply(logits, target, ignore_index)  # type: ignore[no-any-return]
