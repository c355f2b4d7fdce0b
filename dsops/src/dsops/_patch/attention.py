"""Attention that calls a rotary function, such as apply_rotary_pos_emb.

The module keeps its code. A copy of its forward finds dsops's rotary under that global name.
In training, its projections share their input (shared_input.py).
"""

import builtins
import functools
import inspect
import re
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from dsops._patch import copying, hub_kernels, probe, rotation, shared_input
from dsops._patch.bytecode import names_in
from dsops._patch.dependencies import globals_owner
from dsops._patch.guard import Guard
from dsops._patch.rotation import Arguments
from dsops._patch.rotation_probe import Forms, find_forms
from dsops._patch.snapshot import Code, Missing, SharedData, Snapshot
from dsops._patch.swap import Methods, Replacement
from dsops._patch.verify import verify_function

# A name only says which functions are worth a probe.
_MAY_BE_ROTARY = re.compile("apply.*(rotary|rope)")


class _Rotary(NamedTuple):
    name: str
    function: Callable[..., Any]
    forms: Forms


def _copy_with_globals(forward: Any, overrides: dict[str, Any]) -> Any:
    def copy(function: Any) -> Any:
        scope = {**function.__globals__, **overrides}
        scope.pop("__name__", None)  # or torch.compile would look in the module of that name
        return copying.copy_function(function, globals=scope)

    return copying.with_innermost_replaced(forward, copy)


def _copied_globals(function: Any) -> list[Code]:
    """The copy would not notice if one of these were replaced, so the guard has to."""
    names = names_in(function.__code__)
    if names.assigns_globals or "globals" in names.globals:
        raise probe.Unsuitable("its forward changes global variables")
    owner = globals_owner(function)
    return [
        Code(owner, name, function.__globals__.get(name, Missing))
        for name in sorted(names.globals)
        if name in function.__globals__ or not hasattr(builtins, name)
    ]


def _with_kernel(model_rotary: Callable[..., Any], forms: Forms) -> Callable[..., Any]:
    def apply_rotary(*args: Any, **kwargs: Any) -> Any:
        form = None
        if not kwargs:
            form = forms[None]
        elif len(kwargs) == 1 and type(kwargs.get("unsqueeze_dim")) is int:
            form = forms.get(kwargs["unsqueeze_dim"])
        if form is not None:
            operands = rotation.parse_call(form.arguments, args)
            if operands is not None and rotation.kernel_can_rotate(form, operands):
                return rotation.compute(form, operands)
        return model_rotary(*args, **kwargs)

    return apply_rotary


def _make_methods(original: Any, guard: Guard, *rotaries: _Rotary) -> Methods:
    overrides = {name: _with_kernel(function, forms) for name, function, forms in rotaries}
    forward_with_kernel = _copy_with_globals(original.forward, overrides)
    wrappers: list[Any] = [
        function for _, function, _ in rotaries if hub_kernels.wrapped_function(function)
    ]

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if guard(self) and (not wrappers or hub_kernels.only_call_their_functions(wrappers, self)):
            x: Any = kwargs.get("hidden_states")
            if torch.is_grad_enabled() and shared_input.can_share(self, x):
                kwargs["hidden_states"] = shared_input.share(x)
            return forward_with_kernel(self, *args, **kwargs)
        return original.forward(self, *args, **kwargs)

    return {"forward": forward}


def _rotary_functions(forward: Any) -> dict[str, Callable[..., Any]]:
    if not isinstance(forward, types.FunctionType):
        return {}
    return {
        name: forward.__globals__[name]
        for name in sorted(names_in(forward.__code__).globals)
        if _MAY_BE_ROTARY.search(name) and callable(forward.__globals__.get(name))
    }


def _describe(rotaries: list[_Rotary], names_left: list[str]) -> str:
    takes_both = (Arguments.Q_K_COS_SIN, Arguments.Q_K_COMPLEX)
    op = "rotary_qk" if rotaries[0].forms[None].arguments in takes_both else "rotary"
    return f"{op}, except in {' and '.join(names_left)}" if names_left else op


def _verify(function: Any, attention: Module) -> tuple[Snapshot, Forms]:
    wrapped = hub_kernels.wrapped_function(function)
    if wrapped is None:
        return verify_function(find_forms, function)
    if not hub_kernels.only_call_their_functions([function], attention):
        raise probe.Unsuitable("its rotary function has been kernelized, or has a hook")
    snapshot, forms = verify_function(find_forms, wrapped)
    wrapper_code = copying.copied_code(type(function))
    return snapshot._replace(code=(*wrapper_code, *snapshot.code)), forms


def match(module: Module) -> dict[Module, Replacement]:
    module_class = type(module)
    forward = inspect.unwrap(module_class.forward)
    functions = _rotary_functions(forward)
    if not functions:
        return {}
    _copy_with_globals(module_class.forward, {})  # raises if it cannot be copied
    code = [*copying.copied_code(module_class), *_copied_globals(forward)]
    shared_data: list[SharedData] = []
    rotaries, reasons = [], {}
    for name, function in functions.items():
        try:
            snapshot, forms = _verify(function, module)
        except probe.Unsuitable as reason:
            reasons[name] = reason
            continue
        rotaries.append(_Rotary(name, function, forms))
        code += snapshot.code
        shared_data += snapshot.shared_data
    if not rotaries:
        raise next(iter(reasons.values()))
    snapshot = Snapshot(tuple(code), tuple(shared_data))
    description = _describe(rotaries, list(reasons))
    return {module: Replacement(description, _make_methods, tuple(rotaries), snapshot)}
