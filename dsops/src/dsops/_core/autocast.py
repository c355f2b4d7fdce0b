"""Under autocast, an op takes the mix of dtypes that a model then gives it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsops._core.declare import Input, Op, own_dtype, own_or_fp32
from dsops._core.launch import DTYPES

_NAMES_DEVICE = torch.__version__ >= "2.4"


def _is_float(arg: Any) -> bool:
    return isinstance(arg, Tensor) and arg.dtype in DTYPES


def is_on(x: Tensor) -> bool:
    if _NAMES_DEVICE:
        return (
            torch.is_autocast_enabled("cuda")
            if x.is_cuda
            else x.is_cpu and torch.is_autocast_enabled("cpu")
        )
    return torch.is_autocast_enabled() if x.is_cuda else torch.is_autocast_cpu_enabled()


def as_for_matmul(x: Any, *others: Any) -> tuple[Any, ...]:
    """The arguments, as autocast would hand them to torch's linear."""
    if not (isinstance(x, Tensor) and is_on(x)):
        return x, *others
    if _NAMES_DEVICE:
        dtype = torch.get_autocast_dtype(x.device.type)
    else:
        dtype = torch.get_autocast_gpu_dtype() if x.is_cuda else torch.get_autocast_cpu_dtype()
    return tuple(t.to(dtype) if _is_float(t) else t for t in (x, *others))


def promoter(op: Op) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Gives a function that widens to fp32 what the kernel could not take together."""
    kinds = [a.dtypes if isinstance(a, Input) else None for a in op.arguments]
    alike = (0, *(index for index, kind in enumerate(kinds) if kind is own_dtype))
    tables = tuple(index for index, kind in enumerate(kinds) if kind is own_or_fp32)

    def promoted(args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not (_is_float(args[0]) and is_on(args[0])):
            return args
        differ = any(_is_float(args[i]) and args[i].dtype != args[0].dtype for i in alike)
        dtype, widened = torch.float32 if differ else args[0].dtype, list(args)
        for index in (*alike, *tables):
            if _is_float(args[index]) and args[index].dtype != dtype:
                widened[index] = args[index].float()
        return tuple(widened)

    return promoted
