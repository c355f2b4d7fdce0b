"""Sees through the wrappers of Hugging Face's `kernels` package.

If that is installed, a function such as apply_rotary_pos_emb is a torch module that calls the real
function. An attention module may hold a private copy of the wrapper, which takes the calls.
`kernelize` gives the wrapper or its copy another forward.
"""

import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch.nn import Module

from dsops._patch.calls import only_runs_forward


def wrapped_function(wrapper: Any) -> Callable[..., Any] | None:
    """None if it is no such wrapper."""
    forward = type(wrapper).forward if isinstance(wrapper, Module) else None
    if not isinstance(forward, types.FunctionType):
        return None
    if not forward.__globals__.get("__name__", "").startswith("kernels."):
        return None
    return inspect.getclosurevars(forward).nonlocals.get("func")


def only_call_their_functions(wrappers: Iterable[Module], attention: Module) -> bool:
    private_copies = attention.__dict__.get("_kernel_funcs", {})
    return all(only_runs_forward(wrapper) for wrapper in (*wrappers, *private_copies.values()))
