"""Argument checks. Every message starts with the argument's name."""

import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core.launch import DTYPES


def list_dtypes(dtypes: Collection[torch.dtype]) -> str:
    return " or ".join(str(dtype) for dtype in dict.fromkeys(dtypes))


def tensor(name: str, value: Any, dtypes: Collection[torch.dtype]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; expected {list_dtypes(dtypes)}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested; expected a dense tensor")


def first_input(name: str, value: Tensor, dtypes: Collection[torch.dtype] = DTYPES) -> None:
    """Checks the input that decides an op's dtype and device."""
    tensor(name, value, dtypes)
    if not (value.is_cuda or value.is_cpu or value.is_meta):
        raise ValueError(f"{name} is on {value.device}; expected a cpu or cuda device")
    if value.dim() == 0:
        raise ValueError(f"{name} has no dimensions; expected at least one")


def other_input(name: str, value: Tensor, dtypes: Collection[torch.dtype], first: Tensor) -> None:
    """Checks an input that has to be on the first one's device."""
    tensor(name, value, dtypes)
    if value.device != first.device:
        raise ValueError(f"{name} is on {value.device}; expected {first.device}, like the input")


def shape(name: str, value: Tensor, expected: Sequence[int]) -> None:
    if value.shape != tuple(expected):
        raise ValueError(f"{name} has shape {list(value.shape)}; expected {list(expected)}")


def number(name: str, value: Any, low: float, high: float) -> float:
    if not isinstance(value, (float, int, numbers.Real)):  # the built-in types are quicker to test
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    result = float(value)
    if not low <= result <= high:
        raise ValueError(f"{name} is {value}; expected a number from {low:g} to {high:g}")
    return result


def integer(name: str, value: Any) -> int:
    """Checked here, because torch's dispatcher would not name the argument as we do."""
    if type(value) is int:  # torch.compile's symbolic ints pass this, and must stay symbolic
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return operator.index(value)


def no_gradient(inputs: dict[str, Any], reason: str = "quantization has none") -> None:
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, and {reason}. "
                f"Pass {name}.detach(), or call this under torch.no_grad()."
            )


def choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected {' or '.join(map(repr, choices))}")
