"""Whether torch has to see a call: a tracer, a transform, a mode or a tensor subclass."""

from typing import Any

import torch
from torch.autograd import forward_ad

PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))


def _never(*_: Any) -> bool:
    return False


# Older torch lacks some of these questions, along with the features that they ask about.
is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", _never)
in_transform = getattr(torch._C, "_are_functorch_transforms_active", _never)
# After a graph break, torch.compile would otherwise compile each frame down to the kernel's.
uncompiled = getattr(torch, "_disable_dynamo", lambda function: function)
_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", _never)
_function_modes = getattr(torch._C, "_is_torch_function_mode_enabled", _never)
_is_tracing = torch._C._get_tracing_state


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def anywhere() -> bool:
    """Whatever the arguments are."""
    return bool(_dispatch_modes() or _function_modes() or in_transform() or _is_tracing())


def _is_special(arg: Any) -> bool:
    if type(arg) in PLAIN:  # a batch of autograd.grad's has that type too
        return arg.layout is torch.strided and not torch._C._has_storage(arg)
    return hasattr(type(arg), "__torch_function__")


def of(args: tuple[Any, ...]) -> bool:
    return anywhere() or any(map(_is_special, args))


def are_plain(args: tuple[Any, ...]) -> bool:
    """torch.compile can trace this."""
    return all(
        arg is None or type(arg) is torch.Tensor or type(arg) is torch.nn.Parameter for arg in args
    )


def is_batched(arg: Any) -> bool:
    return isinstance(arg, torch.Tensor) and torch._C._functorch.is_batchedtensor(arg)


def is_functionalizing() -> bool:
    """That transform takes no autograd.Function."""
    stack = torch._C._functorch.get_interpreter_stack()
    return any(level.key().name == "Functionalize" for level in stack)
