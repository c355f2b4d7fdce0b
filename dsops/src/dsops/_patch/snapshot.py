"""The code and attributes under which a fast path was verified.

A Snapshot refers to no module of the model, so alike layers and their copies can share one.
"""

from typing import Any, NamedTuple


class Missing:
    """Stands for an attribute that does not exist."""


class Value(NamedTuple):
    """An attribute that must keep its type and stay equal: a number, a string or a container."""

    name: str
    value_type: type
    value: Any


class Reference(NamedTuple):
    """An attribute that must stay the same object: a function, a class or Missing."""

    name: str
    target: Any


class Member(NamedTuple):
    """An attribute or child that must keep its class and its attributes, such as a config."""

    name: str
    member_class: type
    attributes: "Attributes"


class Attributes(NamedTuple):
    """What is expected of one object."""

    values: tuple[Value, ...] = ()
    references: tuple[Reference, ...] = ()
    inherited: tuple[Reference, ...] = ()  # from its class, and not overridden
    members: tuple[Member, ...] = ()
    # Only for a torch module: the children that the fast path calls, and those that it skips.
    called_children: tuple[str, ...] | None = None
    skipped_children: tuple[Member, ...] = ()


class Code(NamedTuple):
    """Code that must stay under its name in a class, a Python module, a function or a cell."""

    owner: Any
    name: str
    target: Any


class SharedData(NamedTuple):
    """Data in such an owner."""

    owner: Any
    attributes: Attributes


class Snapshot(NamedTuple):
    code: tuple[Code, ...] = ()
    shared_data: tuple[SharedData, ...] = ()
    module: Attributes = Attributes()


def effective_class(module: Any) -> type:
    """The class whose results the module gives.

    That is the class from before `patch`, unless something has since replaced dsops's forward.
    """
    module_class = type(module)
    forward = getattr(module_class, "_dsops_forward", None)
    if forward is not None and forward is module_class.forward:
        return module_class._dsops_original  # type: ignore[no-any-return]
    return module_class
