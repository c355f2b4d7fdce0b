"""Checks of the losses, of `linear`, and of the kernels that only patched models call."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import dsops
from dsops._ops import reference
from dsops._ops.gates import GATES
from dsops._ops.rotary import rotate_each
from dsops._quant import reference as quant_reference
from dsops._quant.expert_linear import expert_linear
from dsops._quant.gated_linear import gated_linear
from dsops._quant.tensor import FORMATS
from dsops._selftest import fp8
from dsops._selftest.compare import (
    TOLERANCE,
    Check,
    assert_within,
    outputs_and_gradients,
    smallest_accurate,
    to_float64,
)

_FP32_TOLERANCE = TOLERANCE[torch.float32]


def _terms_of_logits_gradient(logits: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
    """The sizes of the probability, the smoothing and the one-hot target, which may cancel."""
    logits = logits.double()
    classes = logits.shape[-1]
    softcap = options.get("softcap")
    if softcap is not None:
        logits = softcap * (logits / softcap).tanh()
    terms = logits.softmax(-1)
    terms += options.get("label_smoothing", 0) / classes
    terms += torch.arange(classes, device=logits.device) == target[..., None]
    return terms


def check_cross_entropy(logits: Tensor, target: Tensor, **options: Any) -> None:
    """Each gradient is judged by the terms that cancel in it, however small its probability."""
    exact_options = {name: to_float64(value) for name, value in options.items()}
    function = partial(dsops.cross_entropy, **options)
    exact_function = partial(reference.cross_entropy, **exact_options)
    loss, gradient = outputs_and_gradients(function, (logits, target))
    exact_loss, exact_gradient = outputs_and_gradients(exact_function, (logits.double(), target))
    assert_within(0, loss, exact_loss, _FP32_TOLERANCE * (exact_loss.abs() + 1))
    size = exact_gradient.abs().clamp(min=smallest_accurate(logits.dtype))
    terms = _terms_of_logits_gradient(logits, target, options)
    limit = TOLERANCE[logits.dtype] * size + 4 * _FP32_TOLERANCE * terms
    assert_within(1, gradient, exact_gradient, limit)


def _check_by_rows(
    function: Callable[..., Any],
    exact_function: Callable[..., Any],
    args: tuple[Any, ...],
    tolerance_factor: float = 1.0,
) -> None:
    """Each value is a long sum, so it is judged by the largest of its row."""
    results = outputs_and_gradients(function, args)
    exact_results = outputs_and_gradients(exact_function, tuple(map(to_float64, args)))
    tolerance = tolerance_factor * TOLERANCE[args[0].dtype]
    for index, (actual, exact) in enumerate(zip(results, exact_results, strict=True)):
        size = exact.abs().amax(-1, keepdim=True) + exact.abs().mean()
        assert_within(index, actual, exact, tolerance * size)


def check_linear_cross_entropy(*args: Any, **options: Any) -> None:
    function = partial(dsops.linear_cross_entropy, **options)
    _check_by_rows(function, partial(reference.linear_cross_entropy, **options), args)


def check_linear(x: Tensor, q: dsops.QuantizedTensor, bias: Tensor | None = None) -> None:
    _check_by_rows(dsops.linear, quant_reference.linear, (x, q, bias), tolerance_factor=0.5)


def check_expert_linear(x: Tensor, q: dsops.QuantizedTensor, experts: Tensor) -> None:
    args = (x, q, experts)
    _check_by_rows(expert_linear, quant_reference.expert_linear, args, tolerance_factor=0.5)


def _check_backward_and_forward(gate: Tensor, up: Tensor, dy: Tensor) -> None:
    for kernels in GATES.values():
        leaves = (gate.detach().requires_grad_(), up.detach().requires_grad_())
        y = kernels.forward(*leaves)
        expected = (*torch.autograd.grad(y, leaves, dy), y)
        torch.testing.assert_close(kernels.backward_and_forward(gate, up, dy), expected)


def check_projections(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> None:
    gate = (x.double() @ gate_weight.double().T).float()
    up = (x.double() @ up_weight.double().T).float()
    for kernels in GATES.values():
        exact = kernels.forward(gate, up).double()
        limit = TOLERANCE[x.dtype] * exact.abs() + _FP32_TOLERANCE * exact.abs().max()
        assert_within(0, kernels.with_projections(x, gate_weight, up_weight), exact, limit)


def check_quantized_projections(
    x: Tensor, gate: dsops.QuantizedTensor, up: dsops.QuantizedTensor
) -> None:
    exact_gate, exact_up = (quant_reference.linear(x.double(), q).float() for q in (gate, up))
    for kernels in GATES.values():
        exact = kernels.forward(exact_gate, exact_up).double()
        limit = TOLERANCE[x.dtype] * exact.abs().amax(-1, keepdim=True)
        assert_within(0, gated_linear(x, gate, up, kernels.activation), exact, limit)


def _check_rotary_per_column(q: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    """The tables are not among the arguments, because they have no gradient in this form."""

    def function(*tensors: Tensor) -> Any:
        return rotate_each(tensors, cos, sin, interleaved, heads_first=False, per_column=True)

    exact_function = partial(
        reference.rotary_per_column,
        cos=cos.double(),
        sin=sin.double(),
        heads_first=False,
        interleaved=interleaved,
    )
    k = q[:, :, 1:]
    _check_by_rows(function, exact_function, (q, k), tolerance_factor=0.5)


def checks(width: int, dtype: torch.dtype, device: str) -> Iterator[Check]:
    def rand(*size: int, deviation: float = 1.0) -> Tensor:
        return (torch.randn(size, device=device) * deviation).to(dtype)

    features = 40
    x = rand(2, 5, width)
    weight, bias = rand(features, width, deviation=width**-0.5), rand(features)
    target = torch.randint(features, (2, 5), device=device)
    target[0, 1] = -100
    class_weights = rand(width).abs()
    options: dict[str, Any] = {"reduction": "none", "label_smoothing": 0.1, "softcap": 2.0}

    check_loss = partial(check_cross_entropy, x, target)
    yield "cross_entropy", check_loss
    yield "cross_entropy, all options", partial(check_loss, weight=class_weights, **options)
    check_linear_loss = partial(check_linear_cross_entropy, x, weight, target)
    yield "linear_cross_entropy", partial(check_linear_loss, None, reduction="sum")
    yield "linear_cross_entropy, all options", partial(check_linear_loss, bias, **options)
    for format in FORMATS:
        q = dsops.quantize(weight, format, 32, symmetric=format != "int4")
        yield f"linear, {format}", partial(check_linear, x[0, :3], q, bias)
    yield "linear, many rows", partial(check_linear, rand(300, width), q, bias)
    yield "gates, with their results", partial(_check_backward_and_forward, *rand(3, 4, width))
    yield "gates, with their projections", partial(check_projections, x, weight, weight.flip(0))
    cos, sin = rand(2, 2, 3, width // 4 * 2)
    check_by_column = partial(_check_rotary_per_column, rand(2, 3, 4, width), cos, sin)
    yield "rotary_qk, by column", partial(check_by_column, interleaved=False)
    yield "rotary_qk, by column and interleaved", partial(check_by_column, interleaved=True)
    experts = torch.tensor([2, 2, 0, 3, 1, 1, 1, -1, 0, 0], device=device)
    stack = rand(3, features, width, deviation=width**-0.5)
    q = dsops.quantize(stack, "int4", 32, search=True, scale_dtype=torch.bfloat16)
    yield "gates, with quantized projections", partial(check_quantized_projections, x, q[0], q[1])
    yield "expert_linear", partial(check_expert_linear, x.flatten(0, 1), q, experts)
    yield from fp8.checks(width, dtype, device)
