"""What the checks share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Errors as a fraction of the value: a few roundings of each dtype.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def in_float64(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(a.double() if is_float(a) else a for a in args)


def outputs_and_gradients(function: Callable[..., Any], args: tuple[Any, ...]) -> list[Tensor]:
    args = tuple(a.detach().requires_grad_() if is_float(a) else a for a in args)
    torch.manual_seed(0)
    result = function(*args)
    outputs = list(result) if isinstance(result, tuple) else [result]
    # Drawn in bf16, so that they are the same numbers in every dtype.
    weights = [torch.randn(y.shape, device=y.device).bfloat16().to(y.dtype) for y in outputs]
    return outputs + list(torch.autograd.grad(outputs, list(filter(is_float, args)), weights))


def within(index: int, got: Tensor, exact: Tensor, limit: Tensor) -> None:
    if got.shape != exact.shape:
        raise AssertionError(f"result {index} has shape {list(got.shape)}")
    if wrong := int((~((got.double() - exact).abs() <= limit)).sum()):
        raise AssertionError(f"{wrong} of the {got.numel()} values of result {index} are wrong")
