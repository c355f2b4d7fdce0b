"""Runs a serial setuptools build in parallel, where the order cannot matter.

Each extension and each source gets a process, since torch changes the compiler object as it goes.
The links keep their order, because one extension may link against another.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from ..toolchain import parallel, process_pool
from . import costs, scheduler

_KNOWN_PACKAGES = ("setuptools", "distutils", "torch", "Cython")  # that define build_extension
_PLAIN_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".hip")  # which generate nothing for others


def _run_forked(tasks: Sequence[process_pool.Task]) -> list[Any]:
    return process_pool.run_forked(tasks, limit=scheduler.read_limits().jobs + 1)


def _are_plain(sources: Sequence[str]) -> bool:
    return all(str(source).endswith(_PLAIN_SOURCES) for source in sources)


def _compile_in_parallel(
    serial_compile: Any, sources: Sequence[str], *arguments: Any, **options: Any
) -> Any:
    """In the place of CCompiler.compile, which returns the paths of the objects."""
    stems = {os.path.splitext(source)[0] for source in sources}
    share_an_object = len(stems) < len(sources)
    if len(sources) < 2 or share_an_object or not _are_plain(sources):
        return serial_compile(sources, *arguments, **options)

    def compile_one(source: str, _wait_for_earlier: Callable[[], None]) -> Any:
        return serial_compile([source], *arguments, **options)

    results = _run_forked([functools.partial(compile_one, source) for source in sources])
    return [path for objects in results for path in objects]


def _build_extension(command: Any, extension: Any, wait_for_earlier: Callable[[], None]) -> None:
    link = command.compiler.link

    def link_in_turn(*arguments: Any, **options: Any) -> Any:
        wait_for_earlier()
        return link(*arguments, **options)

    command.compiler.link = link_in_turn
    parallel.build_in_own_folder(command, extension)


def _overrides_build_extension(command: Any) -> bool:
    if "build_extension" in vars(command):
        return True
    for base in type(command).__mro__:
        method = vars(base).get("build_extension")
        if method and method.__module__.partition(".")[0] not in _KNOWN_PACKAGES:
            return True
    return False


def _can_build_side_by_side(command: Any) -> bool:
    names = [extension.name for extension in command.extensions]
    return (
        len(names) > 1
        and len(set(names)) == len(names)
        and all(_are_plain(extension.sources) for extension in command.extensions)
        and not _overrides_build_extension(command)
    )


def build_extensions(command: Any, serial_build: Callable[[Any], None]) -> None:
    """In the place of build_ext.build_extensions, which is `serial_build`."""
    extensions, compiler = command.extensions, command.compiler
    command.check_extensions_list(extensions)
    costs.log_setuptools_sources(source for extension in extensions for source in extension.sources)
    if "distutils" in getattr(compiler.compile, "__module__", ""):  # and not torch's, with ninja
        compiler.compile = functools.partial(_compile_in_parallel, compiler.compile)
    if command.parallel or not _can_build_side_by_side(command):
        serial_build(command)
    else:
        _run_forked([functools.partial(_build_extension, command, ext) for ext in extensions])
