"""Cross entropy of a linear layer, whose logits are computed in chunks of rows and never kept.

A `layer` is the tuple (x, weight, bias), and `needs_grad` has a flag for each of the three. There
are two ways to their gradients:

- `linear_cross_entropy` gives each row's loss, and its backward pass computes the logits again.
- `linear_cross_entropy_sum` gives the sum, and the "unit gradients" of that sum in the same pass.
  Its backward pass only multiplies those by the incoming gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core import autocast, checks, modes, plans
from dsops._core.declare import (
    Call,
    Gradient,
    Gradients,
    Input,
    Op,
    Option,
    Output,
    Saved,
    column_input,
    float_input,
    no_shared_dims,
    only_fp32,
    save_arguments,
)
from dsops._core.launch import DTYPES, ceil_div
from dsops._core.registry import define
from dsops._ops import loss, matmul


def rows_per_chunk(x: Tensor, classes: int) -> int:
    """Each chunk passes over all of dweight, so there are few. Each fills a GPU's 128-row tiles."""
    max_logits = 2**28 if x.is_cuda else 2**24
    rows_always_allowed = 2048 if x.is_cuda else 256
    max_rows = max(max_logits // classes, rows_always_allowed)
    chunks = max(ceil_div(len(x), max_rows), 4)
    tiles = max(ceil_div(len(x), 128 * chunks), 1)
    return 128 * tiles


def _loss_and_gradients(
    call: Call, dloss: Tensor | None, needs_grad: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's loss, dx, dweight and dbias. A gradient that is not needed has no elements."""
    needs_dx, needs_dweight, needs_dbias = needs_grad
    dtype = matmul.compute_dtype(call.x)
    target = call.target.reshape(-1).contiguous()
    x = call.x.reshape(len(target), call.x.shape[-1]).to(dtype)
    weight = call.weight.to(dtype)
    bias = None if call.bias is None else call.bias.to(dtype)
    options = (call.ignore_index, call.label_smoothing, call.softcap)
    classes = len(weight)

    losses = x.new_empty(len(x), dtype=torch.float32)
    dloss = torch.ones_like(losses) if dloss is None else dloss.reshape(-1).contiguous()
    dx = x.new_empty(x.shape if needs_dx else 0)
    dweight = losses.new_empty(weight.shape if needs_dweight else 0)
    dbias = losses.new_zeros(classes if needs_dbias else 0)
    if len(x) == 0:
        dweight.zero_()  # otherwise the first chunk overwrites it

    chunk_size = rows_per_chunk(x, classes)
    buffer = x.new_empty(min(chunk_size, len(x)), classes)
    for start in range(0, len(x), chunk_size):
        rows = slice(start, start + chunk_size)
        logits = buffer[: len(x) - start]
        matmul.linear(x[rows], weight, bias, logits)
        args = (logits, target[rows], None, *options)
        if not any(needs_grad):
            plans.run_into(loss.FORWARD, args, [losses[rows]])
            continue
        dlogits = logits  # the kernel overwrites the logits with their gradient
        plans.run_into(loss.BACKWARD, (*args, dloss[rows]), [dlogits, losses[rows]])
        if needs_dx:
            torch.mm(dlogits, weight, out=dx[rows])
        if needs_dweight:
            matmul.accumulate(dlogits.T, x[rows], dweight, is_first=start == 0)
        if needs_dbias:
            dbias += dlogits.sum(0, dtype=torch.float32)

    dx = dx.view(call.x.shape).to(call.x.dtype) if needs_dx else call.x.new_empty(0)
    return losses.view(call.target.shape), dx, dweight, dbias


def _compute_losses(call: Call) -> Tensor:
    losses, *_ = _loss_and_gradients(call, None, (False, False, False))
    return losses


def _compute_gradients(call: Call) -> tuple[Tensor, ...]:
    needs_grad = (call.wants_dx, call.wants_dweight, call.wants_dbias)
    _, *gradients = _loss_and_gradients(call, call.dloss, needs_grad)
    return tuple(gradients)


def _compute_sum_and_unit_gradients(call: Call) -> tuple[Tensor, ...]:
    needs_grad = (call.wants_dx, call.wants_dweight, call.wants_dbias)
    losses, *gradients = _loss_and_gradients(call, None, needs_grad)
    return losses.sum(), *gradients


def _gradients_by_recomputing(
    tensors: Sequence[Any], options: Sequence[Any], needs_grad: Sequence[bool], dloss: Tensor
) -> Gradients:
    """`tensors` are the layer and the target."""
    gradients = _backward_op(*tensors, *options, dloss, *needs_grad[:3])
    return [
        gradient.to(tensor.dtype) if is_needed else None
        for gradient, tensor, is_needed in zip(gradients, tensors, needs_grad, strict=False)
    ]


def _dtypes(layer: Sequence[Tensor | None]) -> list[torch.dtype | None]:
    return [None if tensor is None else tensor.dtype for tensor in layer]


def _save_unit_gradients(outputs: Sequence[Tensor], *args: Any) -> Saved:
    return outputs[1:], _dtypes(args[:3])


# torch.mul has no vectorized kernel that reads fp32 and writes another dtype.
_scale_gradient_op: Callable[..., Tensor] = define(
    Op(
        "scale_gradient",
        arguments=(
            Input("x", dtypes=only_fp32, layout="dense"),
            Input("factor", lambda call: (1,), only_fp32, layout="dense"),
            Option("dtype", "ScalarType", to_number=None),
        ),
        outputs=[Output("y", dtype=lambda call: call.dtype)],
    )
)


def _scale(unit_gradient: Tensor, dsum: Tensor, dtype: torch.dtype) -> Tensor:
    if torch.is_grad_enabled() or modes.needs_dispatcher((unit_gradient, dsum)):
        return (unit_gradient.float() * dsum).to(dtype)
    if unit_gradient.dtype is torch.float32:
        return _scale_gradient_op(unit_gradient, dsum[None], dtype)
    # Torch would round a dsum with no dimensions to the gradient's dtype.
    return torch.mul(unit_gradient, dsum[None], out=torch.empty_like(unit_gradient, dtype=dtype))


def _gradients_by_scaling(
    unit_gradients: Sequence[Any],
    dtypes: Sequence[Any],
    needs_grad: Sequence[bool],
    dsum: Tensor | None,
    *second_derivatives: Tensor | None,
) -> Gradients:
    if dsum is None or any(gradient is not None for gradient in second_derivatives):
        raise NotImplementedError("dsops has no second derivatives (of linear_cross_entropy)")
    return [
        _scale(gradient, dsum, dtype) if is_needed else None
        for gradient, dtype, is_needed in zip(unit_gradients, dtypes, needs_grad, strict=False)
    ]


def _check_weight(call: Call) -> None:
    width = call.x.shape[-1]
    shape = call.weight.shape
    if len(shape) != 2 or shape[1] != width or 0 in shape:
        raise ValueError(f"weight has shape {list(shape)}; expected [classes, {width}]")


def _one_per_class(call: Call) -> Sequence[int]:
    return (call.weight.shape[0],)


_ARGUMENTS = (
    float_input("x"),
    Input("weight", shape=None, shared_dims=no_shared_dims),
    column_input("bias")._replace(shape=_one_per_class, shared_dims=no_shared_dims),
    loss.TARGET,
    *loss.OPTIONS,
)
_GRADIENT_FLAGS = (
    Option("wants_dx", "bool"),
    Option("wants_dweight", "bool"),
    Option("wants_dbias", "bool"),
)
_GRADIENTS = (
    Output("dx", is_present=lambda call: call.wants_dx),
    Output(
        "dweight",
        shape=lambda call: call.weight.shape,
        dtype=lambda call: torch.float32,
        is_present=lambda call: call.wants_dweight,
    ),
    Output(
        "dbias",
        shape=_one_per_class,
        dtype=lambda call: torch.float32,
        is_present=lambda call: call.wants_dbias,
    ),
)

_per_row_op: Callable[..., Tensor] = define(
    Op(
        "linear_cross_entropy",
        arguments=_ARGUMENTS,
        outputs=[loss.LOSS],
        gradient=Gradient(save_arguments(tensor_count=4), _gradients_by_recomputing),
        check=_check_weight,
        composite=_compute_losses,
        has_kernel=False,
    )
)
_backward_op = define(
    Op(
        "linear_cross_entropy_backward",
        arguments=(*_ARGUMENTS, loss.DLOSS, *_GRADIENT_FLAGS),
        outputs=_GRADIENTS,
        check=_check_weight,
        composite=_compute_gradients,
        has_kernel=False,
    )
)
_sum_op = define(
    Op(
        "linear_cross_entropy_sum",
        arguments=(*_ARGUMENTS, *_GRADIENT_FLAGS),
        outputs=(loss.LOSS._replace(shape=lambda call: ()), *_GRADIENTS),
        gradient=Gradient(_save_unit_gradients, _gradients_by_scaling, accepts_none=True),
        check=_check_weight,
        composite=_compute_sum_and_unit_gradients,
        has_kernel=False,
    )
)


def _wants_unit_gradients(x: Tensor, needs_grad: Sequence[bool]) -> bool:
    """In fp16 they would underflow, because a GradScaler's factor only comes with `backward`."""
    return any(needs_grad) and x.dtype != torch.float16


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """cross_entropy(x @ weight.T + bias, target), which holds only some rows' logits at a time."""
    options = loss.checked_options(ignore_index, reduction, label_smoothing, softcap)
    checks.tensor("weight", weight, DTYPES)
    x, target_batch = loss.as_batch(x, target)
    x, weight = autocast.cast_for_matmul(x, weight)
    layer = (x, weight, bias)
    needs_grad = [
        isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled()
        for tensor in layer
    ]
    if (
        reduction != "none"
        and not modes.in_transform()
        and modes.are_plain_tensors((*layer, target_batch))
        and isinstance(x, Tensor)
        and _wants_unit_gradients(x, needs_grad)
    ):
        losses = _sum_op(*layer, target_batch, *options, *needs_grad)[0]
    else:
        losses = _per_row_op(*layer, target_batch, *options)
    return loss.reduce(losses, reduction, target, ignore_index)


def summed_loss_forward(
    layer: Sequence[Any],
    target: Tensor,
    ignore_index: int,
    softcap: float | None,
    needs_grad: Sequence[bool],
) -> tuple[Tensor, Sequence[Any]]:
    """The summed loss and any unit gradients, for a caller that builds autograd's graph itself."""
    options = loss.checked_options(ignore_index, "sum", 0.0, softcap)
    if not _wants_unit_gradients(layer[0], needs_grad):
        return _per_row_op(*layer, target, *options).sum(), ()
    total, *unit_gradients = _sum_op(*layer, target, *options, *needs_grad)
    return total, unit_gradients


def summed_loss_backward(
    layer: Sequence[Any],
    target: Tensor,
    ignore_index: int,
    softcap: float | None,
    needs_grad: Sequence[bool],
    unit_gradients: Sequence[Any],
    dsum: Tensor,
) -> Gradients:
    """The layer's gradients, after `summed_loss_forward`."""
    if unit_gradients:
        return _gradients_by_scaling(unit_gradients, _dtypes(layer), needs_grad, dsum)
    options = loss.checked_options(ignore_index, "sum", 0.0, softcap)
    dloss = dsum.expand(target.shape)
    return _gradients_by_recomputing((*layer, target), options, needs_grad, dloss)
