"""Under autocast, an op accepts the mix of dtypes that a model then gives it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsops._core.declare import DtypeRule, Input, Op, same_dtype, same_dtype_or_fp32
from dsops._core.launch import DTYPES

_TAKES_DEVICE_TYPE = torch.__version__ >= "2.4"  # earlier, each device had separate functions


def _is_float(arg: Any) -> bool:
    return isinstance(arg, Tensor) and arg.dtype in DTYPES


def is_enabled_for(x: Tensor) -> bool:
    if not _TAKES_DEVICE_TYPE:
        return torch.is_autocast_enabled() if x.is_cuda else torch.is_autocast_cpu_enabled()
    if x.is_cuda:
        return torch.is_autocast_enabled("cuda")
    return x.is_cpu and torch.is_autocast_enabled("cpu")


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype of torch's linear of x."""
    if not is_enabled_for(x):
        return x.dtype
    if _TAKES_DEVICE_TYPE:
        return torch.get_autocast_dtype(x.device.type)
    return torch.get_autocast_gpu_dtype() if x.is_cuda else torch.get_autocast_cpu_dtype()


def cast_for_matmul(x: Any, *others: Any) -> tuple[Any, ...]:
    """The arguments, as autocast would hand them to torch's linear."""
    if not (isinstance(x, Tensor) and is_enabled_for(x)):
        return x, *others
    dtype = matmul_dtype(x)
    return tuple(arg.to(dtype) if _is_float(arg) else arg for arg in (x, *others))


def _positions_with_rule(op: Op, rule: DtypeRule) -> tuple[int, ...]:
    return tuple(
        index
        for index, argument in enumerate(op.arguments)
        if isinstance(argument, Input) and argument.dtypes is rule
    )


def promoter(op: Op) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """A function that, under autocast, widens to fp32 what the kernel cannot take together."""
    activations = (0, *_positions_with_rule(op, same_dtype))
    weights = _positions_with_rule(op, same_dtype_or_fp32)

    def promote(args: tuple[Any, ...]) -> tuple[Any, ...]:
        first = args[0]
        if not (_is_float(first) and is_enabled_for(first)):
            return args
        is_mixed = any(_is_float(args[i]) and args[i].dtype != first.dtype for i in activations)
        dtype = torch.float32 if is_mixed else first.dtype
        promoted = list(args)
        for index in (*activations, *weights):
            if _is_float(args[index]) and args[index].dtype != dtype:
                promoted[index] = args[index].float()
        return tuple(promoted)

    return promote
