"""Logits and their gradient, neither of which is computed unless somebody reads it.

The graph has the shape of the model's own: output layer -> logits -> loss. So hooks, retain_grad
and autograd.grad find the logits where they expect them. The loss sends back a deferred gradient.
If that reaches the output layer unread, the layer takes the gradients that the fused loss found.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dsops._core import autocast as _autocast
from dsops._core import modes as _watchers
from dsops._ops import loss as _loss
from dsops._patch.deferred import Formula, Step, deferred, formula_of


@dataclasses.dataclass
class _Product:
    """One call of the output layer."""

    call: object
    needs_gradient: tuple[bool, ...]
    # Private copies of x, the weight, and the bias or None. Fused optimizers and writes to `.data`
    # change a tensor and leave no sign, so nothing short of a copy keeps the logits right.
    tensors: tuple[Any, ...] = dataclasses.field(compare=False)
    was_computed: bool = dataclasses.field(default=False, compare=False)

    def compute(self) -> Tensor:
        self.was_computed = True
        return functional.linear(*self.tensors)


class _Transform(NamedTuple):
    """softcap * tanh(scale * product / softcap), or without a cap, scale * product."""

    scale: float
    softcap: float | None


def _transform_of(formula: Formula | None) -> _Transform | None:
    if formula is None or not isinstance(formula.source, _Product):
        return None
    factors = [1.0]  # before and after tanh
    for name, operand in formula.steps:
        if name == "tanh":
            factors.append(1.0)
        elif name in ("mul", "div") and 1e-6 < operand < 1e6:
            factors[-1] *= operand if name == "mul" else 1 / operand
        elif (name, operand) != ("cast", torch.float32):
            return None
    scale = math.prod(factors)
    could_overflow = scale > 1.001 and formula.source.tensors[0].dtype is torch.float16
    if len(factors) > 2 or could_overflow:
        return None
    softcap = factors[1] if len(factors) == 2 else None
    return _Transform(1.0 if math.isclose(scale, 1) else scale, softcap)


def _scaled(tensors: Any, scale: float) -> tuple[Any, ...]:
    """Scaling x and the bias scales the logits. Their gradients take the same factor."""
    x, weight, bias = tensors
    if scale == 1:
        return x, weight, bias
    return None if x is None else x * scale, weight, None if bias is None else bias * scale


@dataclasses.dataclass(eq=False)
class _LossGradient:
    """The gradient of the summed loss by the logits."""

    product: _Product
    steps: tuple[Step, ...]
    transform: _Transform
    target: Tensor
    ignore_index: int
    dsum: Tensor
    unit_gradients: tuple[Any, ...]

    def compute(self) -> Tensor:
        logits = Formula(self.product, self.steps).compute()
        return _loss.logits_gradient(logits, self.target, self.ignore_index, self.dsum)

    def steps_back(self) -> tuple[Step, ...]:
        """What autograd does to this on its way to the output layer, if nobody interferes."""
        steps, dtype = [], self.product.tensors[0].dtype
        for index, step in enumerate(self.steps):
            if step.name == "tanh":
                steps.append(Step("tanh_backward", Formula(self.product, self.steps[: index + 1])))
            elif step.name == "cast":
                steps.append(Step("cast", dtype))
                dtype = step.operand
            else:
                steps.append(step)
        return tuple(reversed(steps))

    def layer_gradients(self, needed: tuple[bool, ...]) -> tuple[Any, ...]:
        scale, softcap = self.transform
        layer = _scaled(self.product.tensors, scale)
        gradients = _loss.layer_gradients(
            layer, self.target, self.ignore_index, softcap, needed, self.unit_gradients, self.dsum
        )
        return _scaled(gradients, scale)


class _OutputLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, copies: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.call = object()
        product = _Product(ctx.call, ctx.needs_input_grad[:3], copies)
        return deferred(Formula(product), (*x.shape[:-1], len(weight)), x.dtype, x.device)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad[:3]
        source, steps = formula_of(dy) or (None, ())
        if (
            isinstance(source, _LossGradient)
            and source.product.call is ctx.call
            and steps == source.steps_back()
        ):
            return *source.layer_gradients(needed), None
        rows = dy.reshape(-1, len(weight))
        return (
            dy @ weight if needed[0] else None,
            rows.T @ x.reshape(len(rows), -1) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
            None,
        )


class _NoSecondDerivative(torch.autograd.Function):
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
        transform: Any = _transform_of(formula)
        product = formula.source
        loss, unit_gradients = _loss.sum_and_unit_gradients(
            _scaled(product.tensors, transform.scale),
            target,
            ignore_index,
            transform.softcap,
            product.needs_gradient,
        )
        # Saved tensors are freed by backward, and attributes only with the loss.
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
        if _watchers.of((dsum,)):
            return gradient.compute(), None, None
        return deferred(Formula(gradient), *ctx.layout), None, None


def of_layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """linear(x, weight, bias), deferred."""
    given: tuple[Any, ...] = (x, weight, bias)
    inputs = _autocast.as_for_matmul(*given)
    copies: list[Tensor | None] = []
    for original, tensor in zip(given, inputs, strict=True):
        if tensor is None:
            copies.append(None)
        elif tensor is not original:  # autocast has made a copy
            copies.append(tensor.detach())
        else:
            copies.append(tensor.detach().clone())
    return _OutputLayer.apply(*inputs, tuple(copies))  # type: ignore[no-any-return]


def can_fuse(logits: Tensor) -> bool:
    """Whether these are unread logits, and the fused loss can do what the model did to them."""
    return _transform_of(formula_of(logits)) is not None


def summed_loss(logits: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """Of logits that `can_fuse`."""
    return _SummedLoss.apply(logits, target, ignore_index)  # type: ignore[no-any-return]
