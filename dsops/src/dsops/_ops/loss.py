"""Cross entropy, of logits or of a linear layer whose logits are never held all at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core import autocast as _autocast
from dsops._core import checks as _check
from dsops._core import modes as _watchers
from dsops._core import plans as _plans
from dsops._core.declare import Args, Gradient, Input, Op, Option, Output, leading, per_column
from dsops._core.launch import DTYPES
from dsops._core.registry import define
from dsops._ops import matmul as _matmul


def _per_row(a: Args) -> Sequence[int]:
    return a.first.shape[:-1]  # type: ignore[no-any-return]


def _for_each_row(name: str, dtype: torch.dtype) -> Input:
    def axes(a: Args) -> dict[int, int]:
        return {dim: dim for dim in range(a.first.dim() - 1)}

    return Input(name, _per_row, lambda a: (dtype,), layout="dense", axes=axes)


_TARGET, _DLOSS = _for_each_row("target", torch.int64), _for_each_row("dloss", torch.float32)
_OPTIONS = (
    Option("ignore_index", "int"),
    Option("label_smoothing", "float"),
    Option("softcap", "float"),
)
_LOSS = Output("loss", _per_row, lambda a: torch.float32)


def _check_classes(a: Args) -> None:
    if a.logits.shape[-1] == 0:
        raise ValueError(f"logits has shape {list(a.logits.shape)}; expected at least one class")


_OF_LOGITS = (leading("logits"), _TARGET, per_column("weight"), *_OPTIONS)
_BACKWARD = Op(
    "cross_entropy_backward",
    (*_OF_LOGITS, _DLOSS),
    (Output("dlogits"), _LOSS),
    check=_check_classes,
)
_backward = define(_BACKWARD)
_FORWARD = Op(
    "cross_entropy",
    _OF_LOGITS,
    [_LOSS],
    Gradient(
        lambda loss, *args: (args[:3], args[3:]),
        lambda saved, options, needed, dloss: _backward(*saved, *options, dloss)[:1],
    ),
    _check_classes,
)
_cross_entropy: Callable[..., Tensor] = define(_FORWARD)


def _rows_at_once(x: Tensor, classes: int) -> int:
    """Each chunk passes over all of dweight, so they are few, and fill a GPU's tiles."""
    most = (2**29 if x.is_cuda else 2**24) // classes
    chunks = max(-(-len(x) // max(most, 256)), 4)
    return max(-(-len(x) // (128 * chunks)), 1) * 128


def _in_chunks(a: Args, dloss: Tensor | None, wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    """Each row's loss, and those gradients of x, weight and bias that are wanted."""
    x, target = a.x.reshape(a.target.numel(), a.x.shape[-1]), a.target.reshape(-1).contiguous()
    dtype = _matmul.dtype_for(x)
    x, weight = x.to(dtype), a.weight.to(dtype)
    bias = None if a.bias is None else a.bias.to(dtype)
    loss = x.new_empty(len(x), dtype=torch.float32)
    dloss = torch.ones_like(loss) if dloss is None else dloss.reshape(-1).contiguous()
    dx = x.new_empty(x.shape if wanted[0] else 0)
    dweight = loss.new_empty(weight.shape if wanted[1] else 0)
    dbias = loss.new_zeros(len(weight) if wanted[2] else 0)
    step = _rows_at_once(x, len(weight))
    buffer = x.new_empty(min(step, len(x)), len(weight))
    if not len(x):
        dweight.zero_()
    for start in range(0, len(x), step):
        rows, logits = slice(start, start + step), buffer[: len(x) - start]
        _matmul.linear(x[rows], weight, bias, logits)
        args = (logits, target[rows], None, a.ignore_index, a.label_smoothing, a.softcap)
        if not any(wanted):
            _plans.run_into(_FORWARD, args, [loss[rows]])
            continue
        _plans.run_into(_BACKWARD, (*args, dloss[rows]), [logits, loss[rows]])
        if wanted[0]:
            torch.mm(logits, weight, out=dx[rows])
        if wanted[1]:
            _matmul.accumulate(logits.T, x[rows], dweight, is_first=start == 0)
        if wanted[2]:
            dbias += logits.sum(0, dtype=torch.float32)
    dx = dx.view(a.x.shape).to(a.x.dtype) if wanted[0] else a.x.new_empty(0)
    return loss.view(a.target.shape), dx, dweight, dbias


def _check_layer(a: Args) -> None:
    width = a.x.shape[-1]
    if a.weight.dim() != 2 or a.weight.shape[1] != width or 0 in a.weight.shape:
        raise ValueError(f"weight has shape {list(a.weight.shape)}; expected [classes, {width}]")


def _classes(a: Args) -> Sequence[int]:
    return (a.weight.shape[0],)


_OF_LAYER = (
    leading("x"),
    Input("weight", None, axes=lambda a: {}),
    per_column("bias")._replace(shape=_classes, axes=lambda a: {}),
    _TARGET,
    *_OPTIONS,
)
_WANTED = [Option(f"wants_{name}", "bool") for name in ("dx", "dweight", "dbias")]
_GRADIENTS = (
    Output("dx", when=lambda a: a.wants_dx),
    Output("dweight", lambda a: a.weight.shape, _LOSS.dtype, lambda a: a.wants_dweight),
    Output("dbias", _classes, _LOSS.dtype, lambda a: a.wants_dbias),
)


def _layer_op(name: str, more: Sequence[Any], **fields: Any) -> Callable[..., Any]:
    return define(Op(name, (*_OF_LAYER, *more), check=_check_layer, kernel=None, **fields))


def _wanted(a: Args) -> tuple[bool, ...]:
    return a.wants_dx, a.wants_dweight, a.wants_dbias


_layer_backward = _layer_op(
    "linear_cross_entropy_backward",
    (_DLOSS, *_WANTED),
    outputs=_GRADIENTS,
    in_torch=lambda a: _in_chunks(a, a.dloss, _wanted(a))[1:],
)


def _recomputed(
    saved: Sequence[Any], options: Sequence[Any], needed: Sequence[bool], dloss: Tensor
) -> Any:
    gradients = _layer_backward(*saved, *options, dloss, *needed[:3])
    return [d.to(t.dtype) if n else None for d, t, n in zip(gradients, saved, needed, strict=False)]


_of_each_row = _layer_op(
    "linear_cross_entropy",
    (),
    outputs=[_LOSS],
    gradient=Gradient(lambda loss, *args: (args[:4], args[4:]), _recomputed),
    in_torch=lambda a: _in_chunks(a, None, [False] * 3)[0],
)


def _summed(a: Args) -> tuple[Tensor, ...]:
    loss, *gradients = _in_chunks(a, None, _wanted(a))
    return loss.sum(), *gradients


def _scaled(
    saved: Sequence[Any], dtypes: Sequence[Any], needed: Sequence[bool], dsum: Tensor, *others: Any
) -> Any:
    if dsum is None or any(other is not None for other in others):
        raise NotImplementedError("dsops has no second derivatives (of linear_cross_entropy)")

    def scaled(gradient: Tensor, dtype: torch.dtype) -> Tensor:
        if torch.is_grad_enabled() or _watchers.of((gradient, dsum)):
            return (gradient.float() * dsum).to(dtype)
        # With dimensions, dsum is not rounded to the gradient's dtype.
        return torch.mul(gradient, dsum[None], out=torch.empty_like(gradient, dtype=dtype))

    return [scaled(d, t) if n else None for d, t, n in zip(saved, dtypes, needed, strict=False)]


# A sum's gradients are known up to a factor, so this finds them while it has each chunk's logits.
_of_all_rows = _layer_op(
    "linear_cross_entropy_sum",
    _WANTED,
    outputs=(_LOSS._replace(shape=lambda a: ()), *_GRADIENTS),
    gradient=Gradient(
        lambda out, *args: (out[1:], [t if t is None else t.dtype for t in args[:3]]),
        _scaled,
        takes_none=True,
    ),
    in_torch=_summed,
)


def _options(
    ignore_index: int, reduction: str, label_smoothing: float, softcap: float | None
) -> tuple[int, float, float]:
    _check.choice("reduction", reduction, ("mean", "sum", "none"))
    ignore_index = _check.integer("ignore_index", ignore_index)
    if abs(ignore_index) > 2**53:
        raise ValueError(f"ignore_index is {ignore_index}; expected a size of at most 2**53")
    cap = 0.0 if softcap is None else _check.number("softcap", softcap, 1e-30, 1e30)
    return ignore_index, _check.number("label_smoothing", label_smoothing, 0, 1), cap


def _as_batch(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    _check.tensor("target", target, (torch.int64,))
    is_one_row = isinstance(x, Tensor) and x.dim() == 1 and target.dim() == 0
    return (x[None], target[None]) if is_one_row else (x, target)


def reduced(
    loss: Tensor, reduction: str, target: Tensor, ignored: int, weight: Tensor | None = None
) -> Tensor:
    if reduction == "none":
        return loss.view(target.shape)
    if reduction == "sum":
        return loss.sum()
    counts = target != ignored
    if weight is not None:
        counts = counts * weight[target.clamp(0, len(weight) - 1)].float()
    total = counts.sum()
    # With nothing to count, torch's mean is NaN and its gradients are 0.
    return loss.sum() / total.masked_fill(total == 0, 1) + (total / total - 1)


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
    options = _options(ignore_index, reduction, label_smoothing, softcap)
    _check.no_gradient({"weight": weight}, "the classes' weights have none")
    loss = _cross_entropy(*_as_batch(logits, target), weight, *options)
    return reduced(loss, reduction, target, ignore_index, weight)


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
    options = _options(ignore_index, reduction, label_smoothing, softcap)
    _check.tensor("weight", weight, DTYPES)
    x, batch = _as_batch(x, target)
    layer = (*_autocast.as_for_matmul(x, weight), bias)
    wanted = [isinstance(t, Tensor) and t.requires_grad and torch.is_grad_enabled() for t in layer]
    # fp16 gradients would underflow without the factor that a GradScaler gives later.
    is_early = any(wanted) and reduction != "none" and not _watchers.in_transform()
    if is_early and _watchers.are_plain((*layer, batch)) and layer[0].dtype != torch.float16:
        loss = _of_all_rows(*layer, batch, *options, *wanted)[0]
    else:
        loss = _of_each_row(*layer, batch, *options)
    return reduced(loss, reduction, target, ignore_index)


# The parts of the summed loss, for a caller that builds autograd's graph itself. A layer is x, the
# weight, and the bias or None.


def sum_and_unit_gradients(
    layer: Sequence[Any],
    target: Tensor,
    ignore_index: int,
    softcap: float | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, Sequence[Any]]:
    """In fp16 there are no gradients yet, as they would underflow without a GradScaler's factor."""
    options = _options(ignore_index, "sum", 0.0, softcap)
    if layer[0].dtype == torch.float16 or not any(wanted):
        return _of_each_row(*layer, target, *options).sum(), ()
    loss, *gradients = _of_all_rows(*layer, target, *options, *wanted)
    return loss, gradients


def layer_gradients(
    layer: Sequence[Any],
    target: Tensor,
    ignore_index: int,
    softcap: float | None,
    wanted: Sequence[bool],
    unit_gradients: Sequence[Any],
    dsum: Tensor,
) -> Any:
    if unit_gradients:
        dtypes = [None if tensor is None else tensor.dtype for tensor in layer]
        return _scaled(unit_gradients, dtypes, wanted, dsum)
    options = _options(ignore_index, "sum", 0.0, softcap)
    return _recomputed((*layer, target), options, wanted, dsum.expand(target.shape))


def logits_gradient(logits: Tensor, target: Tensor, ignore_index: int, dsum: Tensor) -> Tensor:
    options = _options(ignore_index, "sum", 0.0, None)
    return _backward(logits, target, None, *options, dsum.expand(target.shape))[0]  # type: ignore[no-any-return]
