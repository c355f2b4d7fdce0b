"""A changed copy of a class's forward, for modules that keep their code but for one step."""

import types
from collections.abc import Callable
from typing import Any

from dsops._patch.probe import Unsuitable
from dsops._patch.snapshot import Code


def copy_function(function: Any, **changed: Any) -> Any:
    """`changed` are arguments of types.FunctionType: `code`, `globals` or `closure`."""
    arguments = {
        "code": function.__code__,
        "globals": function.__globals__,
        "argdefs": function.__defaults__,
        "closure": function.__closure__,
    }
    copy = types.FunctionType(**arguments | changed)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__annotations__ = function.__annotations__
    return copy


def with_innermost_replaced(function: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of a function's decorators, around what `replace` makes of the function in them."""
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        return replace(function)
    cells = function.__closure__ or ()
    if not any(cell.cell_contents is wrapped for cell in cells):
        raise Unsuitable("its forward has a decorator that dsops cannot see through")
    new_cell = types.CellType(with_innermost_replaced(wrapped, replace))
    closure = tuple(new_cell if cell.cell_contents is wrapped else cell for cell in cells)
    return copy_function(function, closure=closure)


def copied_code(module_class: Any) -> list[Code]:
    """A copy of forward would not notice if any of this were replaced, so the guard has to."""
    function = module_class.forward
    code = [Code(module_class, "forward", function), Code(function, "__code__", function.__code__)]
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
        code.append(Code(function, "__code__", function.__code__))
    return code
