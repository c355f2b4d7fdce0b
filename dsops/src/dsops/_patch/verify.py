"""Runs a probe, and gives its result with the state that the result depends on."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from torch.nn import Module

from dsops._patch import dependencies, probe
from dsops._patch.state import State

Result = TypeVar("Result")

# By probe and by what it examines. Alike layers are probed once.
_results: dict[tuple[Any, Any], list[tuple[State, tuple[Any, ...], Any]]] = {}


def _verified(
    key: tuple[Any, Any], read_state: Callable[[], State], subject: Any, args: tuple[Any, ...]
) -> tuple[State, Any]:
    state, run_probe = read_state(), key[0]
    for known_state, known_args, result in _results.get(key, []):
        if known_state == state and known_args == args:
            return known_state, result
    with probe.isolated():
        result = run_probe(subject, *args)
    if read_state() != state:
        raise probe.Unsuitable("running it changes its attributes, which dsops's op would not")
    _results.setdefault(key, []).append((state, args, result))
    return state, result


def module(
    run_probe: Callable[..., Result], subject: Module, inputs: Collection[str], *args: Any
) -> tuple[State, Result]:
    """`inputs` are the parameters and children that the fast path itself reads on each call."""
    key = (run_probe, type(subject))
    return _verified(key, lambda: dependencies.of_module(subject, inputs), subject, args)


def function(run_probe: Callable[..., Result], subject: Any) -> tuple[State, Result]:
    key = (run_probe, id(subject))  # the state keeps the function alive
    return _verified(key, lambda: dependencies.of_function(subject), subject, ())
