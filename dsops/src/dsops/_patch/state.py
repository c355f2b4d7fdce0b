"""The code and attributes under which a fast path was verified.

A State refers to no module of the model, so that alike layers and their copies share one.
"""

from typing import Any, NamedTuple


class Missing:
    """Stands for an attribute that does not exist."""


class Attributes(NamedTuple):
    """What is expected of one object. Each entry starts with an attribute's name."""

    equal: tuple[tuple[str, type, Any], ...] = ()  # numbers, strings and containers
    identical: tuple[tuple[str, Any], ...] = ()  # functions, classes and Missing
    inherited: tuple[tuple[str, Any], ...] = ()  # from its class, and not overridden
    objects: tuple[tuple[str, type, "Attributes"], ...] = ()  # such as a config
    # Only for a torch module: the children that the fast path calls, and those that it skips.
    called: tuple[str, ...] | None = None
    skipped: tuple[tuple[str, type, "Attributes"], ...] = ()


class State(NamedTuple):
    code: tuple[tuple[Any, str, Any], ...] = ()  # an owner, a name, and the code under that name
    shared: tuple[tuple[Any, Attributes], ...] = ()  # data in globals, closures and classes
    module: Attributes = Attributes()


def computes_as(module: Any) -> type:
    """The module's class, or the one that it had before `patch` if its forward is still dsops's."""
    kind = type(module)
    forward = getattr(kind, "_dsops_forward", None)
    if forward is not None and forward is kind.forward:
        return kind._dsops_original  # type: ignore[no-any-return]
    return kind
