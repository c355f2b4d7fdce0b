"""Questions about a torch module that both `patch` and `quantize_model` ask."""

import re
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as module_source

_HAS_BACKWARD_PRE_HOOKS = hasattr(module_source, "_global_backward_pre_hooks")  # torch 2.0 on


def check_model(model: Module) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def has_hooks(attributes: dict[str, Any]) -> Any:
    """Truthy if a hook applies to a module, or if its instance has been given another forward.

    It takes the module's __dict__, which is quicker to read than the module.
    """
    return (
        attributes["_forward_hooks"]
        or attributes["_forward_pre_hooks"]
        or attributes["_backward_hooks"]
        or module_source._global_backward_hooks
        or module_source._global_forward_hooks
        or module_source._global_forward_pre_hooks
        or "forward" in attributes
        or (
            _HAS_BACKWARD_PRE_HOOKS
            and (attributes["_backward_pre_hooks"] or module_source._global_backward_pre_hooks)
        )
    )


def unpatched_class(module: Module) -> type:
    """The module's class, or if `patch` has replaced that, the class that it had before."""
    module_class = type(module)
    if "_dsops_replacement" in vars(module_class):
        return module_class.__bases__[0]
    return module_class


def replace_class(module: Module, new_class: type) -> None:
    """Gives a module another class in place of its unpatched one. A patched one stays patched."""
    patch_again = vars(type(module)).get("_dsops_patch_again")
    module.__class__ = new_class
    if patch_again:
        patch_again(module)


def name_pattern(name: str) -> str:
    """A module's or a weight's name, with * for its numbers."""
    return re.sub(r"\b\d+\b", "*", name)
