"""Checks of the losses, of `linear`, and of the kernels that only patched models call."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import dsops
from dsops._ops import reference as _reference
from dsops._ops.gates import GATES
from dsops._ops.rotary import rotary_per_column
from dsops._quant import reference as quant_reference
from dsops._quant.tensor import FORMATS
from dsops._selftest.compare import TOLERANCE, in_float64, outputs_and_gradients, within

_FP32 = TOLERANCE[torch.float32]


def _smallest(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).tiny, 1e-30)  # below it, bits are lost or flushed


def check_cross_entropy(logits: Tensor, target: Tensor, **options: Any) -> None:
    """Each gradient is judged by the terms that cancel in it, however small its probability."""
    exact_options = dict(zip(options, in_float64(tuple(options.values())), strict=True))
    ours = functools.partial(dsops.cross_entropy, **options)
    theirs = functools.partial(_reference.cross_entropy, **exact_options)
    loss, gradient = outputs_and_gradients(ours, (logits, target))
    exact_loss, exact = outputs_and_gradients(theirs, (logits.double(), target))
    within(0, loss, exact_loss, _FP32 * (exact_loss.abs() + 1))
    z, cap, classes = logits.double(), options.get("softcap"), logits.shape[-1]
    terms = (z if cap is None else cap * (z / cap).tanh()).softmax(-1)
    terms += options.get("label_smoothing", 0) / classes
    terms += torch.arange(classes, device=z.device) == target[..., None]
    size = exact.abs().clamp(min=_smallest(logits.dtype))
    within(1, gradient, exact, TOLERANCE[logits.dtype] * size + 4 * _FP32 * terms)


def _check_by_rows(ours: Any, theirs: Any, args: tuple[Any, ...], share: float = 1.0) -> None:
    """Each value is a long sum, so it is judged by the largest of its row."""
    actual = outputs_and_gradients(ours, args)
    expected = outputs_and_gradients(theirs, in_float64(args))
    for index, (got, exact) in enumerate(zip(actual, expected, strict=True)):
        size = exact.abs().amax(-1, keepdim=True) + exact.abs().mean()
        within(index, got, exact, share * TOLERANCE[args[0].dtype] * size)


def check_linear_cross_entropy(*args: Any, **options: Any) -> None:
    ours, theirs = dsops.linear_cross_entropy, _reference.linear_cross_entropy
    _check_by_rows(functools.partial(ours, **options), functools.partial(theirs, **options), args)


def check_linear(x: Tensor, q: dsops.QuantizedTensor, bias: Tensor | None = None) -> None:
    _check_by_rows(dsops.linear, quant_reference.linear, (x, q, bias), share=0.5)


def _check_gates(gate: Tensor, up: Tensor, dy: Tensor) -> None:
    for kernels in GATES.values():
        leaves = (gate.detach().requires_grad_(), up.detach().requires_grad_())
        y = kernels.forward(*leaves)
        expected = (*torch.autograd.grad(y, leaves, dy), y)
        torch.testing.assert_close(kernels.backward_and_forward(gate, up, dy), expected)


def check_projections(x: Tensor, gate: Tensor, up: Tensor) -> None:
    for kernels in GATES.values():
        exact = kernels.forward(*((x.double() @ w.double().T).float() for w in (gate, up))).double()
        limit = TOLERANCE[x.dtype] * exact.abs() + _FP32 * exact.abs().max()
        within(0, kernels.with_projections(x, gate, up), exact, limit)


def _check_rotary(q: Tensor, cos: Tensor, sin: Tensor) -> None:
    def with_angles(function: Any) -> Any:
        return lambda q, k: function(q, k, cos.to(q.dtype), sin.to(q.dtype), False)

    functions = (rotary_per_column, _reference.rotary_per_column)
    ours, theirs = map(with_angles, functions)
    _check_by_rows(ours, theirs, (q, q[:, :, 1:]), share=0.5)


def checks(width: int, dtype: torch.dtype, device: str) -> Iterator[tuple[str, Callable[[], None]]]:
    def rand(*size: int, deviation: float = 1.0) -> Tensor:
        return (torch.randn(size, device=device) * deviation).to(dtype)

    partial = functools.partial
    x, weight, bias = rand(2, 5, width), rand(40, width, deviation=width**-0.5), rand(40)
    target = torch.randint(40, (2, 5), device=device)
    target[0, 1] = -100
    softened: dict[str, Any] = {"reduction": "none", "label_smoothing": 0.1, "softcap": 2.0}
    weighted = {"weight": rand(width).abs(), **softened}
    yield "cross_entropy", partial(check_cross_entropy, x, target)
    yield "cross_entropy, all options", partial(check_cross_entropy, x, target, **weighted)
    check = partial(check_linear_cross_entropy, x, weight, target)
    yield "linear_cross_entropy", partial(check, None, reduction="sum")
    yield "linear_cross_entropy, all options", partial(check, bias, **softened)
    for format in FORMATS:
        q = dsops.quantize(weight, format, 32, symmetric=format != "int4")
        yield f"linear, {format}", partial(check_linear, x[0, :3], q, bias)
    yield "linear, many rows", partial(check_linear, rand(300, width), q, bias)
    yield "gates, with their results", partial(_check_gates, *rand(3, 4, width))
    yield "gates, with their projections", partial(check_projections, x, weight, weight.flip(0))
    angles = rand(2, 2, 3, width // 4 * 2)
    yield "rotary_qk, by column", partial(_check_rotary, rand(2, 3, 4, width), *angles)
