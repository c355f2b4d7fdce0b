"""Attention modules keep their own code, and only find another function under one global name."""

import builtins
import functools
import inspect
import types
from typing import Any

from torch import Tensor
from torch.nn import Module

from dsops._core import autocast as _autocast
from dsops._core.launch import DTYPES
from dsops._ops import reference as _reference
from dsops._ops.rotary import rotary_per_column
from dsops._patch import dependencies, probe, verify
from dsops._patch.calls import is_servable
from dsops._patch.guard import Guard
from dsops._patch.state import Missing
from dsops._patch.swap import Replacement

_NAME = "apply_rotary_pos_emb"


def _rebound(function: Any, names: dict[str, Any]) -> Any:
    """A copy of a function, and of its decorators' wrappers, that sees these globals."""
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in cells or ()):
            raise probe.Unsuitable("its forward has a decorator that dsops cannot see through")
        own = types.CellType(_rebound(inner, names))
        cells = tuple(own if cell.cell_contents is inner else cell for cell in cells)
    else:
        scope = {**scope, **names}
        scope.pop("__name__", None)  # or torch.compile would look in the module of that name
    twin = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    twin.__kwdefaults__, twin.__annotations__ = function.__kwdefaults__, function.__annotations__
    return twin


def _copied_by_rebound(kind: Any) -> list[tuple[Any, str, Any]]:
    """What the copy of the class's forward keeps as it is today."""
    function = kind.forward
    copied = [(kind, "forward", function), (function, "__code__", function.__code__)]
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
        copied.append((function, "__code__", function.__code__))
    names = dependencies.names_in(function.__code__)
    if names.assigns_globals or "globals" in names.globals:
        raise probe.Unsuitable("its forward changes global variables")
    source = dependencies.globals_of(function)
    for name in sorted(names.globals):
        if name in function.__globals__ or not hasattr(builtins, name):
            copied.append((source, name, function.__globals__.get(name, Missing)))
    return copied


def _methods(original: Any, holds: Guard, theirs: Any, rotates_part: bool) -> dict[str, Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 4 or kwargs or not is_servable(args[0]) or args[0].dim() != 4:
            return theirs(*args, **kwargs)
        q, k, cos, sin = args
        if not (isinstance(k, Tensor) and isinstance(cos, Tensor) and isinstance(sin, Tensor)):
            return theirs(*args)
        (batch, _, seq, dim), angles, keys = q.shape, cos.shape, k.shape
        if not (
            len(angles) == 3
            and (angles[0] == 1 or angles[0] == batch)
            and angles[1] == seq
            and (angles[2] == dim or (rotates_part and angles[2] < dim))
            and sin.shape == angles
            and keys[:1] + keys[2:] == (batch, seq, dim)
            and k.dtype is q.dtype
            and sin.dtype is cos.dtype
            and (cos.dtype is q.dtype or (cos.dtype in DTYPES and _autocast.is_on(q)))
            and not (cos.requires_grad or sin.requires_grad)
        ):
            return theirs(*args)
        if seq == 1:
            return rotary_per_column(q, k, cos, sin, True)
        # Attention's result is laid out like q, and the next projection wants the heads last.
        q, k = rotary_per_column(q.transpose(1, 2), k.transpose(1, 2), cos, sin, False)
        return q.transpose(1, 2), k.transpose(1, 2)

    with_kernel = _rebound(original.forward, {_NAME: apply})

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if holds(self):
            return with_kernel(self, *args, **kwargs)
        return original.forward(self, *args, **kwargs)

    return {"forward": forward}


def _expected(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _reference.rotary_per_column(q, k, cos, sin, True)


def _probe_with(theirs: Any, angles: int) -> None:
    for batch, seq in ((2, 5), (1, 1)):
        q, k = probe.sample(2, 4, seq, 16), probe.sample(2, 2, seq, 16)
        cos, sin = probe.sample(2, batch, seq, angles).detach()
        probe.matching(theirs, {None: _expected}, (q, k, cos, sin))
    for dtype in probe.HALF_DTYPES:
        probe.check_roughly(theirs, _expected, [t.to(dtype) for t in (q, k, cos, sin)])


def _probe(theirs: Any) -> bool:
    """Whether it can also rotate only the first columns."""
    _probe_with(theirs, 16)
    try:
        _probe_with(theirs, 8)
    except probe.Unsuitable:
        return False
    return True


def rotary(module: Module) -> dict[Module, Replacement] | None:
    forward = inspect.unwrap(type(module).forward)
    if not isinstance(forward, types.FunctionType) or _NAME not in forward.__code__.co_names:
        return None
    if not (theirs := forward.__globals__.get(_NAME)):
        return None
    _rebound(type(module).forward, {})
    state, rotates_part = verify.function(_probe, theirs)
    state = state._replace(code=(*_copied_by_rebound(type(module)), *state.code))
    return {module: Replacement("rotary_qk", _methods, (theirs, rotates_part), state)}
