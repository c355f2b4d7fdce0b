"""Patches one module, and patches it again when it is unpickled."""

import copyreg
import functools
import re
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from dsops._patch import activation, attention, block, experts, fp8_linear, head, mlp, norm, swap
from dsops._patch.probe import Unsuitable

# A matcher returns the replacements for a module, or nothing if that is another kind of module. It
# raises Unsuitable for one of its kind that has to be left.
_MATCHERS = (
    norm.match,
    activation.match,
    mlp.match,
    attention.match,
    block.match,
    head.match,
    experts.match,
)
# A user expects modules with such class names to be patched, so the report says if they are not.
_EXPECTED_TO_MATCH = re.compile("norm|mlp|feedforward|experts|attention", re.IGNORECASE)

_Patcher = Callable[[Module], str | None]


def _find_replacements(module: Module) -> dict[Module, swap.Replacement]:
    for match in _MATCHERS:
        if replacements := match(module):
            return replacements
    if _EXPECTED_TO_MATCH.search(type(module).__name__):
        raise Unsuitable("dsops has no op of this shape")
    return {}


def _patch(
    module: Module, find: Callable[[Module], dict[Module, swap.Replacement]], patch_again: _Patcher
) -> str | None:
    try:
        replacements = find(module)
    except Unsuitable as reason:
        return str(reason)
    if any("forward" in vars(target) for target in replacements):
        return "its forward has been replaced, as by a device_map or another library"
    for target, replacement in replacements.items():
        if not swap.is_patched(target):
            swap.replace(target, replacement, _reduce_patched_module, patch_again)
    return None


def patch_module(module: Module) -> str | None:
    """Patches the module and not its children. Returns the reason if it is left."""
    return _patch(module, _find_replacements, patch_module)


def patch_for_fp8(module: Module) -> str | None:
    """The same for a layer that is to train in fp8. Pickles name this function."""
    return _patch(module, fp8_linear.match, patch_for_fp8)


class _VerifiedClass:
    """Carries a patched class into a copy, but not into a pickle, which may meet other code."""

    def __init__(self, patched_class: type) -> None:
        self.patched_class = patched_class

    def __deepcopy__(self, memo: Any) -> "_VerifiedClass":
        return self

    def __reduce__(self) -> Any:
        if not swap.is_our_subclass(self.patched_class):
            raise TypeError(
                f"cannot pickle a {self.patched_class.__name__} whose class was replaced after "
                "dsops.patch. Save its state_dict instead."
            )
        return tuple, ()  # it is unpickled as an empty tuple


def _reduce_patched_module(module: Any, protocol: int) -> Any:
    """The __reduce_ex__ of a patched module, which both copy and pickle call."""
    original = type(module)._dsops_original
    create, arguments, *contents = original.__reduce_ex__(module, max(protocol, 2))
    if create is not vars(copyreg)["__newobj__"]:  # the class has a __reduce__, which decides
        return create, arguments, *contents
    verified, patch_again = _VerifiedClass(type(module)), type(module)._dsops_patch_again
    return new_patched_module, (original, verified, patch_again), *contents


@functools.cache
def _class_that_patches_on_loading(original: type, patch_again: _Patcher) -> Any:
    def set_state(module: Module, state: Any) -> None:
        module.__class__ = original
        module.__setstate__(state)
        patch_again(module)

    return swap.lookalike_subclass(original, {"__setstate__": set_state})


def new_patched_module(
    original: type, verified: object, patch_again: _Patcher = patch_module
) -> Any:
    """An empty module for copy or pickle to fill. Pickles name this function."""
    if isinstance(verified, _VerifiedClass):
        return object.__new__(verified.patched_class)
    return object.__new__(_class_that_patches_on_loading(original, patch_again))
