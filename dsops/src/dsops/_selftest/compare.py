"""What the checks share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A label, and a function that raises AssertionError if a kernel is wrong.
Check = tuple[str, Callable[[], None]]

# Errors as a fraction of the value: a few roundings of each dtype.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def to_float64(value: Any) -> Any:
    return value.double() if is_float(value) else value


def smallest_accurate(dtype: torch.dtype) -> float:
    """Below this, a value loses bits or is flushed to 0."""
    return max(torch.finfo(dtype).tiny, 1e-30)


def max_magnitude(tensor: Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0


def outputs_and_gradients(function: Callable[..., Any], args: tuple[Any, ...]) -> list[Tensor]:
    """The function's outputs, and then the gradient of each floating-point argument."""
    args = tuple(arg.detach().requires_grad_() if is_float(arg) else arg for arg in args)
    torch.manual_seed(0)
    result = function(*args)
    outputs = list(result) if isinstance(result, tuple) else [result]
    # Rounded to bf16, so that they are the same numbers in every dtype.
    output_gradients = [
        torch.randn(y.shape, device=y.device).bfloat16().to(y.dtype) for y in outputs
    ]
    leaves = [arg for arg in args if is_float(arg)]
    return [*outputs, *torch.autograd.grad(outputs, leaves, output_gradients)]


def assert_within(index: int, actual: Tensor, exact: Tensor, limit: Tensor) -> None:
    """`index` says which of an op's results this is. A NaN counts as wrong."""
    if actual.shape != exact.shape:
        raise AssertionError(f"result {index} has shape {list(actual.shape)}")
    is_right = (actual.double() - exact).abs() <= limit
    wrong = int((~is_right).sum())
    if wrong:
        raise AssertionError(f"{wrong} of the {actual.numel()} values of result {index} are wrong")
