"""Turns a State into a function that says whether it still holds for a module.

The function runs on every call of the module, and decoding waits for the host. So it is generated
as one expression, which takes a fraction of the time of a loop over the State, and which
torch.compile can trace. For an RMS norm it has conditions like these, with each c a constant:

    c0.forward is c1 and c2.rsqrt is c3 and type(module.eps) is c4 and module.eps == c5
"""

import keyword
import types
from collections.abc import Callable, Iterator
from typing import Any

from dsops._patch.calls import only_runs_forward
from dsops._patch.state import Attributes, Missing, State, computes_as

Guard = Callable[[Any], bool]

_SOURCE = """
def {name}({parameters}):
    try:
        return {conditions}
    except (AttributeError, KeyError):
        return False
"""


class _Writer:
    def __init__(self) -> None:
        self.scope: dict[str, Any] = {
            "Missing": Missing,
            "computes_as": computes_as,
            "only_runs_forward": only_runs_forward,
        }
        self.names: dict[int, str] = {}
        self.variables = 0

    def constant(self, value: Any) -> str:
        name = self.names.setdefault(id(value), f"c{len(self.names)}")
        self.scope[name] = value
        return name

    def function(self, name: str, parameters: str, conditions: list[str]) -> Any:
        expression = " and ".join(conditions) or "True"
        source = _SOURCE.format(name=name, parameters=parameters, conditions=expression)
        exec(compile(source, "<dsops guard>", "exec"), self.scope)
        return self.scope[name]

    def is_identical(self, owner: str, name: str, expected: Any) -> str:
        if expected is Missing:
            return f"getattr({owner}, {name!r}, Missing) is Missing"
        return f"{_attribute(owner, name)} is {self.constant(expected)}"

    def local(self, expression: str) -> tuple[str, str]:
        """A variable, and a condition that assigns it. A module's attributes are slow to read."""
        self.variables += 1
        name = f"v{self.variables}"
        return name, f"({name} := {expression}) is not None"

    def of_attributes(self, owner: str, attributes: Attributes) -> Iterator[str]:
        for name, kind, expected in attributes.equal:
            yield f"type(value := {_attribute(owner, name)}) is {self.constant(kind)}"
            yield f"value == {self.constant(expected)}"
        for name, expected in attributes.identical:
            yield self.is_identical(owner, name, expected)
        for name, kind, expected in attributes.objects:
            yield from self.of_object(_attribute(owner, name), kind, expected)
        if not attributes.inherited and attributes.called is None:
            return
        stored, assignment = self.local(f"{owner}.__dict__")
        yield assignment
        for name, expected in attributes.inherited:
            yield f"{name!r} not in {stored}"
            yield self.is_identical(f"type({owner})", name, expected)
        if attributes.called is None:
            return
        children, assignment = self.local(f"{stored}['_modules']")
        yield assignment
        yield f"len({children}) == {len(attributes.called) + len(attributes.skipped)}"
        for name in attributes.called:
            yield f"{name!r} in {children} and {name!r} not in {stored}"
        for name, kind, expected in attributes.skipped:
            yield f"{name!r} not in {stored}"
            yield from self.of_object(f"{children}[{name!r}]", kind, expected)

    def of_object(self, expression: str, kind: type, attributes: Attributes) -> Iterator[str]:
        if kind is type(None):
            yield f"{expression} is None"
            return
        value, assignment = self.local(expression)
        yield assignment
        expected = self.constant(kind)
        if attributes.called is None:
            yield f"type({value}) is {expected}"
        else:
            yield f"(type({value}) is {expected} or computes_as({value}) is {expected})"
            yield f"only_runs_forward({value})"
        yield from self.of_attributes(value, attributes)


def _attribute(owner: str, name: str) -> str:
    if name.isidentifier() and not keyword.iskeyword(name):
        return f"{owner}.{name}"
    return f"getattr({owner}, {name!r})"


def guard_of(state: State) -> Guard:
    writer = _Writer()
    conditions, internals = ["internals_hold()"], []
    for owner, name, expected in state.code:
        condition = writer.is_identical(writer.constant(owner), name, expected)
        if name in ("__code__", "__defaults__", "cell_contents"):
            internals.append(condition)
        else:
            conditions.append(condition)
    for owner, attributes in state.shared:
        is_internal = isinstance(owner, types.CellType | types.FunctionType)
        group = internals if is_internal else conditions
        group += writer.of_attributes(writer.constant(owner), attributes)
    conditions += writer.of_attributes("module", state.module)
    # Older torch.compile cannot compare these, so it is told to call the function while it traces.
    # This is torch.compiler.assume_constant_result, without the seconds that its import takes.
    writer.function("internals_hold", "", internals)._dynamo_marked_constant = True
    return writer.function("holds", "module", conditions)  # type: ignore[no-any-return]
