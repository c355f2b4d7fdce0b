"""Runs a serial setuptools build in parallel, where the order cannot matter.

Each extension and each source gets a process, since torch changes the compiler object as it goes.
The links keep their order, because one extension may link against another.
"""

from __future__ import annotations

import functools
import multiprocessing
import multiprocessing.connection
import os
from typing import Any, Callable, Sequence  # noqa: UP035

from ..toolchain import parallel
from ..toolchain.context import is_fast
from . import cost, jobs

_KNOWN_BUILDERS = ("setuptools", "distutils", "torch", "Cython")
_PLAIN_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".hip")  # which generate nothing for others
Task = Callable[[Sequence[int]], object]  # it gets something to wait on for each task before it


def _child(task: Task, earlier: Sequence[int], pipe: Any) -> None:
    try:
        pipe.send((task(earlier), None))
    except (Exception, SystemExit) as error:
        pipe.send((None, error))


def _forked(tasks: Sequence[Task]) -> list[Any]:
    """Their results. The first exception is raised here, where setup.py may expect to catch it."""
    fork, limit = multiprocessing.get_context("fork"), jobs.limits()["jobs"] + 1
    processes: list[Any] = []
    pipes: dict[Any, int] = {}
    ends: dict[int, tuple[Any, BaseException | None]] = {}

    def collect() -> None:
        pipe: Any
        for pipe in multiprocessing.connection.wait(list(pipes)):
            try:
                ends[pipes[pipe]] = pipe.recv()
            except EOFError:
                ends[pipes[pipe]] = None, SystemExit("error: a process of the build was killed")
            del pipes[pipe]

    for index, task in enumerate(tasks):
        while len(pipes) >= limit:
            collect()
        if any(error for _, error in ends.values()):
            break
        ours, theirs = fork.Pipe(duplex=False)
        earlier = [process.sentinel for process in processes]
        processes.append(fork.Process(target=_child, args=(task, earlier, theirs)))
        processes[-1].start()
        theirs.close()
        pipes[ours] = index
    while pipes:
        collect()
    for process in processes:
        process.join()
    if errors := [error for _, (_, error) in sorted(ends.items()) if error]:
        raise errors[0]
    return [ends[index][0] for index in range(len(tasks))]


def _compile(serial: Any, sources: Sequence[str], *more: Any, **options: Any) -> Any:
    stems = {os.path.splitext(source)[0] for source in sources}
    if len(stems) < max(len(sources), 2) or not all(
        str(s).endswith(_PLAIN_SOURCES) for s in sources
    ):
        return serial(sources, *more, **options)

    def one(source: str, _: Sequence[int]) -> Any:
        return serial([source], *more, **options)

    return [o for own in _forked([functools.partial(one, s) for s in sources]) for o in own]


def _build(command: Any, extension: Any, earlier: Sequence[int]) -> None:
    link = command.compiler.link

    def link_in_turn(*arguments: Any, **options: Any) -> Any:
        for sentinel in earlier:
            multiprocessing.connection.wait([sentinel])
        return link(*arguments, **options)

    command.compiler.link = link_in_turn
    parallel.build_apart(command, extension)


def _is_usual(command: Any) -> bool:
    builders = [
        vars(c)["build_extension"] for c in type(command).__mro__ if "build_extension" in vars(c)
    ]
    sources = [str(source) for extension in command.extensions for source in extension.sources]
    return (
        "build_extension" not in vars(command)
        and all(builder.__module__.partition(".")[0] in _KNOWN_BUILDERS for builder in builders)
        and all(source.endswith(_PLAIN_SOURCES) for source in sources)
        and len({extension.name for extension in command.extensions}) == len(command.extensions) > 1
    )


def patch(module: Any) -> None:
    serial = module.build_ext.build_extensions

    def build_extensions(command: Any) -> None:
        if not is_fast():
            return serial(command)  # type: ignore[no-any-return]
        command.check_extensions_list(command.extensions)
        cost.expect(source for extension in command.extensions for source in extension.sources)
        compiler = command.compiler
        if "distutils" in getattr(compiler.compile, "__module__", ""):  # and not ninja, or its own
            compiler.compile = functools.partial(_compile, compiler.compile)
        if command.parallel or not _is_usual(command):
            return serial(command)  # type: ignore[no-any-return]
        _forked([functools.partial(_build, command, own) for own in command.extensions])
        return None

    module.build_ext.build_extensions = build_extensions
