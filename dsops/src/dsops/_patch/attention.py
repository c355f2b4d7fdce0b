"""Attention modules keep their own code, and only find another function under one global name."""

import inspect
import types
from typing import Any

from torch import Tensor
from torch.nn import Module

from dsops import _autocast, _reference
from dsops._patch import probe
from dsops._patch.swap import Replacement, is_servable
from dsops._rotary import rotary_per_column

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


def _methods(original: Any, theirs: Any, rotates_part: bool, _: Any) -> dict[str, Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 4 or kwargs or not is_servable(args[0]) or args[0].dim() != 4:
            return theirs(*args, **kwargs)
        q, k, cos, sin = args
        (batch, _, seq, dim), angles, keys = q.shape, cos.shape, k.shape
        if not (
            len(angles) == 3
            and (angles[0] == 1 or angles[0] == batch)
            and angles[1] == seq
            and (angles[2] == dim or (rotates_part and angles[2] < dim))
            and sin.shape == angles
            and keys[:1] + keys[2:] == (batch, seq, dim)
            and k.dtype is q.dtype
            and ((cos.dtype is q.dtype and sin.dtype is q.dtype) or _autocast.is_on(q))
            and not (cos.requires_grad or sin.requires_grad)
        ):
            return theirs(*args)
        if seq == 1:
            return rotary_per_column(q, k, cos, sin, True)
        # Attention's result is laid out like q, and the next projection wants the heads last.
        q, k = rotary_per_column(q.transpose(1, 2), k.transpose(1, 2), cos, sin, False)
        return q.transpose(1, 2), k.transpose(1, 2)

    return {"forward": _rebound(original.forward, {_NAME: apply})}


def _expected(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _reference.rotary_per_column(q, k, cos, sin, True)


def _probe(theirs: Any, angles: int) -> None:
    for batch, seq in ((2, 5), (1, 1)):
        q, k = probe.sample(2, 4, seq, 16), probe.sample(2, 2, seq, 16)
        cos, sin = probe.sample(2, batch, seq, angles).detach()
        probe.matching(theirs, {None: _expected}, (q, k, cos, sin))


def rotary(module: Module) -> dict[Module, Replacement] | None:
    forward = inspect.unwrap(type(module).forward)
    if not isinstance(forward, types.FunctionType) or _NAME not in forward.__code__.co_names:
        return None
    if not (theirs := forward.__globals__.get(_NAME)):
        return None
    _rebound(type(module).forward, {})
    with probe.isolated():
        _probe(theirs, 16)
        try:
            _probe(theirs, 8)
            rotates_part = True
        except probe.Unsuitable:
            rotates_part = False
    # The copy keeps today's globals, so a model that is patched after they change gets its own.
    seen = tuple(id(forward.__globals__.get(name)) for name in forward.__code__.co_names)
    return {module: Replacement("rotary_qk", _methods, (theirs, rotates_part, seen))}
