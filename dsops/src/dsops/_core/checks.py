"""Argument checks. Every message starts with the argument's name."""

import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core.launch import DTYPES


def tensor(name: str, value: Any, dtypes: Collection[torch.dtype]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        expected = " or ".join(dict.fromkeys(map(str, dtypes)))
        raise TypeError(f"{name} has dtype {value.dtype}; expected {expected}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested; expected a dense tensor")


def primary(name: str, x: Tensor, dtypes: Collection[torch.dtype] = DTYPES) -> None:
    """The input that decides the op's dtype and device."""
    tensor(name, x, dtypes)
    if not (x.is_cuda or x.is_cpu or x.is_meta):
        raise ValueError(f"{name} is on {x.device}; expected a cpu or cuda device")
    if not x.dim():
        raise ValueError(f"{name} has no dimensions; expected at least one")


def beside(x: Tensor, name: str, value: Tensor, dtypes: Collection[torch.dtype]) -> None:
    """Another input, on x's device."""
    tensor(name, value, dtypes)
    if value.device != x.device:
        raise ValueError(f"{name} is on {value.device}; expected {x.device}, like the input")


def shaped(name: str, value: Tensor, shape: Sequence[int]) -> None:
    if value.shape != tuple(shape):
        raise ValueError(f"{name} has shape {list(value.shape)}; expected {list(shape)}")


def number(name: str, value: Any, low: float, high: float) -> float:
    if not isinstance(value, (float, int, numbers.Real)):  # the built-in types are quicker to test
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    result = float(value)
    if not low <= result <= high:
        raise ValueError(f"{name} is {value}; expected a number from {low:g} to {high:g}")
    return result


def integer(name: str, value: Any) -> int:
    """Checked here, as torch's dispatcher would word a wrong type its own way."""
    if type(value) is int:  # also a symbolic one, which must stay so
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return operator.index(value)


def no_gradient(inputs: dict[str, Any], why: str = "quantization has none") -> None:
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, and {why}. "
                f"Pass {name}.detach(), or call this under torch.no_grad()."
            )


def choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected {' or '.join(map(repr, choices))}")
