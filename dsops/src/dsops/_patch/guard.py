"""Turns a Snapshot into a guard: a function that says whether it still holds for a module.

The guard runs on every call of the module, and decoding waits for the host. So it is generated as
one expression, which takes a fraction of the time of a loop over the Snapshot, and which
torch.compile can trace. For an RMS norm it has conditions like these, with each c a constant:

    c0.forward is c1 and c2.rsqrt is c3 and type(module.eps) is c4 and module.eps == c5
"""

import keyword
import types
from collections.abc import Callable
from typing import Any

from dsops._patch.calls import only_runs_forward
from dsops._patch.snapshot import Attributes, Member, Missing, Snapshot, effective_class

Guard = Callable[[Any], bool]

_FUNCTION_TEMPLATE = """
def {name}({parameters}):
    try:
        return {expression}
    except (AttributeError, KeyError):
        return False
"""
_FUNCTION_INTERNALS = ("__code__", "__defaults__", "cell_contents")


def _attribute(owner: str, name: str) -> str:
    if name.isidentifier() and not keyword.iskeyword(name):
        return f"{owner}.{name}"
    return f"getattr({owner}, {name!r})"


class _FunctionWriter:
    """Collects the conditions of one function. An `owner` is the source text of an expression."""

    def __init__(self) -> None:
        self.conditions: list[str] = []
        self.scope: dict[str, Any] = {
            "Missing": Missing,
            "effective_class": effective_class,
            "only_runs_forward": only_runs_forward,
        }
        self._constant_names: dict[int, str] = {}
        self._variable_count = 0

    def compile(self, name: str, parameters: str) -> Any:
        expression = " and ".join(self.conditions) or "True"
        source = _FUNCTION_TEMPLATE.format(name=name, parameters=parameters, expression=expression)
        exec(compile(source, "<dsops guard>", "exec"), self.scope)
        return self.scope[name]

    def constant(self, value: Any) -> str:
        """A name under which the function sees this object."""
        name = self._constant_names.setdefault(id(value), f"c{len(self._constant_names)}")
        self.scope[name] = value
        return name

    def _variable(self, expression: str) -> str:
        """Assigns the expression to a new variable, as a module's attributes are slow to read."""
        self._variable_count += 1
        name = f"v{self._variable_count}"
        self.require(f"({name} := {expression}) is not None")
        return name

    def require(self, condition: str) -> None:
        self.conditions.append(condition)

    def require_identity(self, owner: str, name: str, target: Any) -> None:
        if target is Missing:
            self.require(f"getattr({owner}, {name!r}, Missing) is Missing")
        else:
            self.require(f"{_attribute(owner, name)} is {self.constant(target)}")

    def require_attributes(self, owner: str, attributes: Attributes) -> None:
        for name, value_type, value in attributes.values:
            self.require(f"type(value := {_attribute(owner, name)}) is {self.constant(value_type)}")
            self.require(f"value == {self.constant(value)}")
        for name, target in attributes.references:
            self.require_identity(owner, name, target)
        for member in attributes.members:
            self._require_member(_attribute(owner, member.name), member)
        if not attributes.inherited and attributes.called_children is None:
            return
        instance_dict = self._variable(f"{owner}.__dict__")
        for name, target in attributes.inherited:
            self.require(f"{name!r} not in {instance_dict}")
            self.require_identity(f"type({owner})", name, target)
        if attributes.called_children is not None:
            self._require_children(
                instance_dict, attributes.called_children, attributes.skipped_children
            )

    def _require_children(
        self, instance_dict: str, called: tuple[str, ...], skipped: tuple[Member, ...]
    ) -> None:
        """An entry in the module's __dict__ would hide the child of that name."""
        children = self._variable(f"{instance_dict}['_modules']")
        self.require(f"len({children}) == {len(called) + len(skipped)}")
        for name in called:
            self.require(f"{name!r} in {children} and {name!r} not in {instance_dict}")
        for child in skipped:
            self.require(f"{child.name!r} not in {instance_dict}")
            self._require_member(f"{children}[{child.name!r}]", child)

    def _require_member(self, expression: str, member: Member) -> None:
        if member.member_class is type(None):
            self.require(f"{expression} is None")
            return
        variable = self._variable(expression)
        expected = self.constant(member.member_class)
        is_torch_module = member.attributes.called_children is not None
        if is_torch_module:
            # It may have been patched itself. The first test is the quicker one.
            self.require(
                f"(type({variable}) is {expected} or effective_class({variable}) is {expected})"
            )
            self.require(f"only_runs_forward({variable})")
        else:
            self.require(f"type({variable}) is {expected}")
        self.require_attributes(variable, member.attributes)


def compile_guard(snapshot: Snapshot) -> Guard:
    # Older torch.compile cannot compare the insides of functions and cells. So those conditions
    # get a separate function, which it is told to call once while it traces.
    main, internals = _FunctionWriter(), _FunctionWriter()
    main.require("internals_hold()")
    for owner, name, target in snapshot.code:
        writer = internals if name in _FUNCTION_INTERNALS else main
        writer.require_identity(writer.constant(owner), name, target)
    for owner, attributes in snapshot.shared_data:
        writer = internals if isinstance(owner, types.CellType | types.FunctionType) else main
        writer.require_attributes(writer.constant(owner), attributes)
    main.require_attributes("module", snapshot.module)

    internals_hold = internals.compile("internals_hold", parameters="")
    # This is torch.compiler.assume_constant_result, without the seconds that its import takes.
    internals_hold._dynamo_marked_constant = True
    main.scope["internals_hold"] = internals_hold
    guard: Guard = main.compile("holds", parameters="module")
    return guard
