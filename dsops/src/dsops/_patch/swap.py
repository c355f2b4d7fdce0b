"""Gives one module other methods, by a subclass that passes for its class.

Unlike methods that are bound to the module, those follow it into copies and replicas.
"""

import copyreg
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn import Module

from dsops._core.modules import own_class
from dsops._patch.guard import guard_of
from dsops._patch.state import State


class Replacement(NamedTuple):
    ops: str
    methods: Callable[..., dict[str, Any]]  # of the original class, the guard and the settings
    settings: tuple[Any, ...] = ()
    state: State = State()


# Alike layers share a class, so that torch.compile compiles them once.
_subclasses: dict[type, list[Any]] = {}


def _lookalike(original: type, body: dict[str, Any]) -> Any:
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(original)(original.__name__, (original,), body | names)


def _subclass(original: Any, replacement: Replacement) -> Any:
    known = _subclasses.setdefault(original, [])
    for kind in known:
        if kind._dsops_replacement == replacement and kind.forward is kind._dsops_forward:
            return kind

    def reduce(self: Module, protocol: int) -> Any:
        create, arguments, *contents = original.__reduce_ex__(self, max(protocol, 2))
        if create is not vars(copyreg)["__newobj__"]:
            return create, arguments, *contents
        return _revived, (original, _VerifiedClass(type(self))), *contents

    holds = guard_of(replacement.state)
    body = replacement.methods(original, holds, *replacement.settings)
    body["__reduce_ex__"] = reduce
    body["_dsops_replacement"] = replacement
    body["_dsops_holds"] = holds
    body["_dsops_original"] = original
    body["_dsops_forward"] = body["forward"]
    known.append(_lookalike(original, body))
    return known[-1]


class _VerifiedClass:
    """A copy keeps the class. A pickle does not, as it may be loaded under other code."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind

    def __deepcopy__(self, memo: Any) -> "_VerifiedClass":
        return self

    def __reduce__(self) -> Any:
        if "_dsops_replacement" not in vars(self.kind):
            raise TypeError(
                f"cannot pickle a {self.kind.__name__} whose class was replaced after dsops.patch. "
                "Save its state_dict instead."
            )
        return tuple, ()


@functools.cache
def _patched_on_loading(original: Any) -> Any:
    def set_state(self: Module, contents: Any) -> None:
        from dsops._patch import patch_module  # which imports this file

        self.__class__ = original
        self.__setstate__(contents)
        patch_module(self)

    return _lookalike(original, {"__setstate__": set_state})


def _revived(original: Any, verified: Any) -> Any:
    if isinstance(verified, _VerifiedClass):
        return object.__new__(verified.kind)
    return object.__new__(_patched_on_loading(original))


def replace(module: Module, replacement: Replacement) -> None:
    module.__class__ = _subclass(type(module), replacement)


def replacement_of(module: Module) -> Replacement | None:
    return getattr(type(module), "_dsops_replacement", None)


def is_unchanged(module: Any) -> bool:
    """Whether a patched module is as it was verified, and so takes its fast path."""
    return bool(module._dsops_holds())


def is_outermost(module: Module) -> bool:
    """Whether nothing has replaced the class or the forward that `patch` gave the module."""
    kind: Any = type(module)
    if "_dsops_replacement" not in vars(kind) or kind.forward is not kind._dsops_forward:
        return False
    if "forward" not in vars(module):
        return True
    return getattr(vars(module)["forward"], "__func__", None) is kind.forward


def restore(module: Module) -> None:
    vars(module).pop("forward", None)  # accelerate leaves ours there when it unwraps a module
    module.__class__ = own_class(module)
