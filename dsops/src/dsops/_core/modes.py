"""Whether torch has to see a call, because of a tracer, a transform, a mode or a tensor subclass.

If it does, an op goes through torch's dispatcher. Otherwise it launches its kernel directly.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))


def _never(*_: Any) -> bool:
    return False


# Older torch lacks some of these functions, along with the features that they ask about.
is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", _never)
in_transform = getattr(torch._C, "_are_functorch_transforms_active", _never)
_in_dispatch_mode = getattr(torch._C, "_len_torch_dispatch_stack", _never)
_in_function_mode = getattr(torch._C, "_is_torch_function_mode_enabled", _never)
_is_jit_tracing = torch._C._get_tracing_state

# After a graph break, torch.compile would otherwise compile each frame down to the kernel's.
never_compiled = getattr(torch, "_disable_dynamo", lambda function: function)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def any_mode_is_active() -> bool:
    """Whether a mode, a torch.func transform or torch.jit.trace has to see every call."""
    return bool(_in_dispatch_mode() or _in_function_mode() or in_transform() or _is_jit_tracing())


def _intercepts_calls(arg: Any) -> bool:
    if type(arg) in PLAIN_TYPES:
        # autograd.grad's batched gradients have the plain type, but no storage.
        return arg.layout is torch.strided and not torch._C._has_storage(arg)
    return hasattr(type(arg), "__torch_function__")


def needs_dispatcher(args: Iterable[Any]) -> bool:
    return any_mode_is_active() or any(map(_intercepts_calls, args))


def are_plain_tensors(args: Iterable[Any]) -> bool:
    """None counts as plain. Unlike `needs_dispatcher`, torch.compile can trace this."""
    return all(
        arg is None or type(arg) is torch.Tensor or type(arg) is torch.nn.Parameter for arg in args
    )


def is_batched(arg: Any) -> bool:
    return isinstance(arg, torch.Tensor) and torch._C._functorch.is_batchedtensor(arg)


def is_functionalizing() -> bool:
    """Whether torch.func.functionalize is active. It accepts no autograd.Function."""
    stack = torch._C._functorch.get_interpreter_stack()
    return any(level.key().name == "Functionalize" for level in stack)
