"""Gives one module other methods, by a subclass that passes for its class.

Unlike methods that are bound to the module, those follow it into copies and replicas.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as every_module

from dsops._launch import DTYPES


class Replacement(NamedTuple):
    ops: str
    methods: Callable[..., dict[str, Any]]  # of the original class and the settings
    settings: tuple[Any, ...] = ()


@functools.cache
def _subclass(original: type, replacement: Replacement, forward: Any) -> type:
    def reduce(self: Module, _: int) -> Any:
        return _revived, (original, replacement), self.__dict__

    body = replacement.methods(original, *replacement.settings)
    body |= {"_dsops_replacement": replacement, "__reduce_ex__": reduce}
    body |= {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(original)(original.__name__, (original,), body)


def _revived(original: Any, replacement: Replacement) -> Any:
    return object.__new__(_subclass(original, replacement, original.forward))


def replace(module: Module, replacement: Replacement) -> None:
    kind: Any = type(module)
    module.__class__ = _subclass(kind, replacement, kind.forward)


def replacement_of(module: Module) -> Replacement | None:
    return getattr(type(module), "_dsops_replacement", None)


def is_outermost(module: Module) -> bool:
    bound = getattr(vars(module).get("forward"), "__func__", None)
    is_wrapped = "forward" in vars(module) and bound is not type(module).forward
    return "_dsops_replacement" in vars(type(module)) and not is_wrapped


def restore(module: Module) -> None:
    vars(module).pop("forward", None)  # accelerate leaves ours there when it unwraps a module
    module.__class__ = type(module).__bases__[0]


def own_class(module: Module) -> type:
    kind = type(module)
    return kind.__bases__[0] if "_dsops_replacement" in vars(kind) else kind


def is_unobserved(module: Module) -> bool:
    """Whether nobody would notice if the module were not called."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module.__dict__.get("_backward_pre_hooks")  # from torch 2.0 on
        or every_module._global_backward_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or "forward" in module.__dict__
    )


def called(module: Module) -> Callable[..., Any]:
    """The module, or its forward if a call would only add its microseconds to that."""
    is_plain = type(module).__call__ is Module.__call__ and module._compiled_call_impl is None
    return module.forward if is_plain and is_unobserved(module) else module


def is_servable(x: Any) -> bool:
    """Other input, such as float64, goes to the module's own code."""
    is_ours = isinstance(x, Tensor) and x.dtype in DTYPES and (x.is_cuda or x.is_cpu)
    return is_ours and x.layout is torch.strided and not x.is_nested and x.dim() > 0
