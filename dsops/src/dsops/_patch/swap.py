"""Gives one module other methods, by a subclass that passes for its class.

Unlike methods that are bound to the module, those follow it into copies and replicas. Such a
subclass has these attributes:

    _dsops_original     the module's class before `patch`
    _dsops_replacement  the Replacement that it was made from
    _dsops_guard        whether the module is still as it was verified
    _dsops_forward      the forward that dsops gave it, to tell if another has taken its place
    _dsops_patch_again  patches a module that is unpickled, or whose class quantize_model changed
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn import Module

from dsops._core.modules import unpatched_class
from dsops._patch.guard import compile_guard
from dsops._patch.snapshot import Snapshot

Methods = dict[str, Any]  # a class body


class Replacement(NamedTuple):
    description: str  # for the report: the ops that serve the module
    make_methods: Callable[..., Methods]  # called with the original class, the guard and `settings`
    settings: tuple[Any, ...] = ()
    snapshot: Snapshot = Snapshot()


# By original class. Alike layers share a subclass, so that torch.compile compiles them once.
_subclasses: dict[type, list[Any]] = {}


def lookalike_subclass(original: type, body: Methods) -> Any:
    identity = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    metaclass = type(original)
    return metaclass(original.__name__, (original,), body | identity)


def _has_our_forward(patched_class: Any) -> bool:
    return patched_class.forward is patched_class._dsops_forward


def replace(
    module: Module,
    replacement: Replacement,
    reduce_ex: Callable[..., Any],
    patch_again: Callable[[Module], Any],
) -> None:
    """`reduce_ex` becomes the subclass's __reduce_ex__, as pickle cannot name the subclass."""
    original = type(module)
    subclasses = _subclasses.setdefault(original, [])
    for subclass in subclasses:
        if subclass._dsops_replacement == replacement and _has_our_forward(subclass):
            module.__class__ = subclass
            return
    guard = compile_guard(replacement.snapshot)
    body = replacement.make_methods(original, guard, *replacement.settings)
    body["__reduce_ex__"] = reduce_ex
    body["_dsops_patch_again"] = patch_again
    body["_dsops_original"] = original
    body["_dsops_replacement"] = replacement
    body["_dsops_guard"] = guard
    subclass = lookalike_subclass(original, body)
    subclass._dsops_forward = subclass.forward  # an __init_subclass__ may have wrapped the body's
    subclasses.append(subclass)
    module.__class__ = subclass


def restore(module: Module) -> None:
    vars(module).pop("forward", None)  # accelerate leaves ours there when it unwraps a module
    module.__class__ = unpatched_class(module)


def replacement_of(module: Module) -> Replacement | None:
    return getattr(type(module), "_dsops_replacement", None)


def is_patched(module: Module) -> bool:
    return replacement_of(module) is not None


def is_unchanged(module: Any) -> bool:
    """Whether a patched module is as it was verified, and so takes its fast path."""
    return bool(module._dsops_guard())


def is_our_subclass(module_class: type) -> bool:
    """False for a class that another library has derived from ours, as FSDP does."""
    return "_dsops_replacement" in vars(module_class)


def can_restore(module: Module) -> bool:
    """Whether nothing has replaced the class or the forward that `patch` gave the module."""
    module_class = type(module)
    if not (is_our_subclass(module_class) and _has_our_forward(module_class)):
        return False
    if "forward" not in vars(module):
        return True
    return getattr(vars(module)["forward"], "__func__", None) is module_class.forward
