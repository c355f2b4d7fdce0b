"""Runs a probe, and gives its result with the snapshot that the result depends on."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from torch.nn import Module

from dsops._patch import dependencies, probe
from dsops._patch.snapshot import Snapshot

Result = TypeVar("Result")


class _ProbeRun(NamedTuple):
    snapshot: Snapshot
    args: tuple[Any, ...]
    result: Any


# By the probe and the class or function that it examined, so that alike layers are probed once.
_earlier_runs: dict[tuple[Any, Any], list[_ProbeRun]] = {}


def _run_once(
    run_probe: Callable[..., Result],
    subject: Any,
    args: tuple[Any, ...],
    subject_key: object,
    take_snapshot: Callable[[], Snapshot],
) -> tuple[Snapshot, Result]:
    snapshot = take_snapshot()
    key = (run_probe, subject_key)
    for run in _earlier_runs.get(key, []):
        if run.snapshot == snapshot and run.args == args:
            return run.snapshot, run.result
    with probe.isolated():
        result = run_probe(subject, *args)
    if take_snapshot() != snapshot:
        raise probe.Unsuitable("running it changes its attributes, which dsops's op would not")
    _earlier_runs.setdefault(key, []).append(_ProbeRun(snapshot, args, result))
    return snapshot, result


def verify_module(
    run_probe: Callable[..., Result], module: Module, *args: Any, inputs: Collection[str] = ()
) -> tuple[Snapshot, Result]:
    """Calls run_probe(module, *args).

    `inputs` are the parameters and children that the fast path itself reads on each call.
    """
    return _run_once(
        run_probe, module, args, type(module), lambda: dependencies.module_snapshot(module, inputs)
    )


def verify_members(
    run_probe: Callable[..., Result], module: Module, names: tuple[str, ...]
) -> tuple[Snapshot, Result]:
    """Calls run_probe(module, names), which examines those methods or children and no forward."""
    return _run_once(
        run_probe,
        module,
        (names,),
        type(module),
        lambda: dependencies.members_snapshot(module, names),
    )


def verify_function(run_probe: Callable[..., Result], function: Any) -> tuple[Snapshot, Result]:
    """Calls run_probe(function)."""
    # Its id is not reused, because the snapshot keeps the function alive.
    return _run_once(
        run_probe, function, (), id(function), lambda: dependencies.function_snapshot(function)
    )
