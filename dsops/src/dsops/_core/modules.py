"""Questions about a torch module that both `patch` and `quantize_model` ask."""

from typing import Any

from torch.nn import Module
from torch.nn.modules import module as module_source

_HAS_BACKWARD_PRE_HOOKS = hasattr(module_source, "_global_backward_pre_hooks")  # torch 2.0 on


def is_unobserved(module: Module) -> bool:
    """Whether no hook applies to the module, and its forward is that of its class."""
    return not has_hooks(module.__dict__)


def has_hooks(attributes: dict[str, Any]) -> Any:
    """Takes the module's __dict__, as that is quicker to read than the module."""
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


def check_model(model: Module) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def own_class(module: Module) -> type:
    kind = type(module)
    return kind.__bases__[0] if "_dsops_replacement" in vars(kind) else kind
