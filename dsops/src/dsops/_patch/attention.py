"""Attention that calls apply_rotary_pos_emb.

The module keeps its code. A copy of its forward finds dsops's rotary under that global name.
"""

import builtins
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module

from dsops._core import autocast
from dsops._core.launch import DTYPES
from dsops._ops import reference
from dsops._ops.rotary import rotary_per_column
from dsops._patch import probe
from dsops._patch.bytecode import names_in
from dsops._patch.calls import kernels_accept
from dsops._patch.dependencies import globals_owner
from dsops._patch.guard import Guard
from dsops._patch.snapshot import Code, Missing
from dsops._patch.swap import Methods, Replacement
from dsops._patch.verify import verify_function

_ROTARY_NAME = "apply_rotary_pos_emb"
_PROBE_WIDTH = 16


def _copy_with_globals(function: Any, overrides: dict[str, Any]) -> Any:
    """A copy of a function that sees other globals. Its decorators' wrappers are copied too."""
    scope, cells = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is wrapped for cell in cells or ()):
            raise probe.Unsuitable("its forward has a decorator that dsops cannot see through")
        new_cell = types.CellType(_copy_with_globals(wrapped, overrides))
        cells = tuple(new_cell if cell.cell_contents is wrapped else cell for cell in cells)
    else:
        scope = {**scope, **overrides}
        scope.pop("__name__", None)  # or torch.compile would look in the module of that name
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__annotations__ = function.__annotations__
    return copy


def _code_fixed_by_copying(module_class: Any) -> list[Code]:
    """The copy of forward would not notice if any of this were replaced, so the guard has to."""
    function = module_class.forward
    code = [Code(module_class, "forward", function), Code(function, "__code__", function.__code__)]
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
        code.append(Code(function, "__code__", function.__code__))
    names = names_in(function.__code__)
    if names.assigns_globals or "globals" in names.globals:
        raise probe.Unsuitable("its forward changes global variables")
    owner = globals_owner(function)
    for name in sorted(names.globals):
        if name in function.__globals__ or not hasattr(builtins, name):
            code.append(Code(owner, name, function.__globals__.get(name, Missing)))
    return code


def _kernel_can_rotate(q: Any, k: Any, cos: Any, sin: Any, allows_partial: bool) -> bool:
    """q and k must be [batch, heads, seq, width], and the tables [batch or 1, seq, columns]."""
    if not kernels_accept(q) or q.dim() != 4:
        return False
    if not (isinstance(k, Tensor) and isinstance(cos, Tensor) and isinstance(sin, Tensor)):
        return False
    batch, _, seq, width = q.shape
    k_shape, table_shape = k.shape, cos.shape
    if k_shape[:1] + k_shape[2:] != (batch, seq, width) or k.dtype is not q.dtype:
        return False
    if len(table_shape) != 3 or sin.shape != table_shape or sin.dtype is not cos.dtype:
        return False
    table_batch, table_seq, columns = table_shape
    return (
        (table_batch == 1 or table_batch == batch)
        and table_seq == seq
        and (columns == width or (allows_partial and columns < width))
        and (cos.dtype is q.dtype or (cos.dtype in DTYPES and autocast.is_enabled_for(q)))
        and not (cos.requires_grad or sin.requires_grad)
    )


def _make_methods(
    original: Any, guard: Guard, model_rotary: Callable[..., Any], allows_partial: bool
) -> Methods:
    def apply_rotary(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 4 or kwargs:
            return model_rotary(*args, **kwargs)
        q, k, cos, sin = args
        if not _kernel_can_rotate(q, k, cos, sin, allows_partial):
            return model_rotary(*args)
        if cos.shape[1] == 1:  # for one token, the transposes below would change nothing
            return rotary_per_column(q, k, cos, sin, True)
        # Attention's result is laid out like q, and the next projection wants the heads last.
        q, k = rotary_per_column(q.transpose(1, 2), k.transpose(1, 2), cos, sin, False)
        return q.transpose(1, 2), k.transpose(1, 2)

    forward_with_kernel = _copy_with_globals(original.forward, {_ROTARY_NAME: apply_rotary})

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if guard(self):
            return forward_with_kernel(self, *args, **kwargs)
        return original.forward(self, *args, **kwargs)

    return {"forward": forward}


def _check_rotates(model_rotary: Callable[..., Any], columns: int) -> None:
    expected = functools.partial(reference.rotary_per_column, heads_first=True)
    for table_batch, seq in ((2, 5), (1, 1)):
        q = probe.sample(2, 4, seq, _PROBE_WIDTH)
        k = probe.sample(2, 2, seq, _PROBE_WIDTH)
        cos, sin = probe.sample(2, table_batch, seq, columns).detach()
        probe.check_matches(model_rotary, expected, (q, k, cos, sin))
    for dtype in probe.HALF_DTYPES:
        inputs = [tensor.to(dtype) for tensor in (q, k, cos, sin)]
        probe.check_half_precision(model_rotary, expected, inputs)


def _probe(model_rotary: Callable[..., Any]) -> bool:
    """Returns whether it can also rotate only the first columns."""
    _check_rotates(model_rotary, columns=_PROBE_WIDTH)
    try:
        _check_rotates(model_rotary, columns=_PROBE_WIDTH // 2)
    except probe.Unsuitable:
        return False
    return True


def match(module: Module) -> dict[Module, Replacement]:
    module_class = type(module)
    forward = inspect.unwrap(module_class.forward)
    if not isinstance(forward, types.FunctionType) or _ROTARY_NAME not in forward.__code__.co_names:
        return {}
    model_rotary = forward.__globals__.get(_ROTARY_NAME)
    if not model_rotary:
        return {}
    _copy_with_globals(module_class.forward, {})  # raises if it cannot be copied
    snapshot, allows_partial = verify_function(_probe, model_rotary)
    snapshot = snapshot._replace(code=(*_code_fixed_by_copying(module_class), *snapshot.code))
    settings = (model_rotary, allows_partial)
    return {module: Replacement("rotary_qk", _make_methods, settings, snapshot)}
