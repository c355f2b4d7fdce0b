"""Cross entropy of logits."""

from collections.abc import Callable, Mapping, Sequence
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
    column_input,
    float_input,
    save_arguments,
)
from dsops._core.registry import define


def _one_per_row(call: Call) -> Sequence[int]:
    return call.first.shape[:-1]


def _row_dims(call: Call) -> Mapping[int, int]:
    return {dim: dim for dim in range(call.first.dim() - 1)}


def _row_input(name: str, dtype: torch.dtype) -> Input:
    return Input(name, _one_per_row, lambda call: (dtype,), layout="dense", shared_dims=_row_dims)


TARGET = _row_input("target", torch.int64)
DLOSS = _row_input("dloss", torch.float32)
LOSS = Output("loss", _one_per_row, lambda call: torch.float32)
OPTIONS = (
    Option("ignore_index", "int"),
    Option("label_smoothing", "float"),
    Option("softcap", "float"),  # 0 for none
)


def _check_classes(call: Call) -> None:
    if call.logits.shape[-1] == 0:
        raise ValueError(f"logits has shape {list(call.logits.shape)}; expected at least one class")


def _gradients(
    tensors: Sequence[Any], options: Sequence[Any], needs_grad: Sequence[bool], dloss: Tensor
) -> Gradients:
    dlogits, _ = _backward_op(*tensors, *options, dloss)
    return (dlogits,)


FORWARD = Op(
    "cross_entropy",
    arguments=(float_input("logits"), TARGET, column_input("weight"), *OPTIONS),
    outputs=[LOSS],
    gradient=Gradient(save_arguments(tensor_count=3), _gradients),
    check=_check_classes,
)
BACKWARD = Op(
    "cross_entropy_backward",
    arguments=(*FORWARD.arguments, DLOSS),
    outputs=(Output("dlogits"), LOSS),
    check=_check_classes,
)
_forward_op: Callable[..., Tensor] = define(FORWARD)
_backward_op: Callable[..., tuple[Tensor, Tensor]] = define(BACKWARD)


def checked_options(
    ignore_index: int, reduction: str, label_smoothing: float, softcap: float | None
) -> tuple[int, float, float]:
    """The values for OPTIONS."""
    checks.choice("reduction", reduction, ("mean", "sum", "none"))
    ignore_index = checks.integer("ignore_index", ignore_index)
    if abs(ignore_index) > 2**53:  # the kernel gets it as a double
        raise ValueError(f"ignore_index is {ignore_index}; expected a size of at most 2**53")
    softcap = 0.0 if softcap is None else checks.number("softcap", softcap, 1e-30, 1e30)
    return ignore_index, checks.number("label_smoothing", label_smoothing, 0, 1), softcap


def as_batch(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Makes a single row into a batch of one."""
    checks.tensor("target", target, (torch.int64,))
    if isinstance(x, Tensor) and x.dim() == 1 and target.dim() == 0:
        return x[None], target[None]
    return x, target


def reduce(
    loss: Tensor, reduction: str, target: Tensor, ignore_index: int, weight: Tensor | None = None
) -> Tensor:
    """Applies the reduction to the rows' losses. For a mean or a sum, their sum serves as well."""
    if reduction == "none":
        return loss.view(target.shape)
    if reduction == "sum":
        return loss.sum()
    row_weights = target != ignore_index
    if weight is not None:
        row_weights = row_weights * weight[target.clamp(0, len(weight) - 1)].float()
    total_weight = row_weights.sum()
    # With nothing to count, torch's mean is NaN and its gradients are 0.
    nan_if_empty = total_weight / total_weight - 1
    return loss.sum() / total_weight.masked_fill(total_weight == 0, 1) + nan_if_empty


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """torch's cross_entropy of logits [..., classes] and class indices [...], in fp32.

    With `softcap`, each logit counts as softcap * tanh(logit / softcap).
    """
    options = checked_options(ignore_index, reduction, label_smoothing, softcap)
    checks.no_gradient({"weight": weight}, "the classes' weights have none")
    loss = _forward_op(*as_batch(logits, target), weight, *options)
    return reduce(loss, reduction, target, ignore_index, weight)


def logits_gradient(logits: Tensor, target: Tensor, ignore_index: int, dsum: Tensor) -> Tensor:
    """The gradient of the summed loss, for a caller that builds autograd's graph itself."""
    options = checked_options(ignore_index, "sum", 0.0, None)
    dlogits, _ = _backward_op(logits, target, None, *options, dsum.expand(target.shape))
    return dlogits
