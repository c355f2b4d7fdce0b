"""Finds the compilers that a build runs around the wrappers, by looking at Linux's processes."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..cmdline.flags import is_native_flag
from .environment import NESTED_VARIABLE

_COMPILER = re.compile(r"nvcc|(.+-)?(gcc|[cg]\+\+|clang(\+\+)?)(-[\d.]+)?")
# These search a command line as /proc gives it, with a NUL after each word.
_MAKES_CODE = re.compile(r"\.(cu|c|cc|cpp|cxx|hip)\0|\0-dlink\0")
_IS_QUERY = re.compile(r"\0--?dryrun\0|CompilerId")
_IS_FLAG_CHECK = re.compile(r"CMakeTmp|CMakeScratch|meson-private|conftest")


class UnwrappedCompiler(NamedTuple):
    program: str
    is_native: bool  # its code may run only on this machine's processor


def children(process: Path) -> Iterator[Path]:
    """Processes are named by their folders in /proc."""
    for listing in process.glob("task/*/children"):
        yield from map(process.with_name, listing.read_text().split())


def _is_native(command_line: str) -> bool:
    flags = re.split(r"[\0,]|=(?=-)", command_line)  # also within -Xcompiler=A,B
    # Code that is only tuned for this processor still runs on the others.
    has_flag = any(is_native_flag(flag) and "-mtune" not in flag for flag in flags)
    return has_flag and not _IS_FLAG_CHECK.search(command_line)


def _inspect_compiler(process: Path, program: str) -> Iterator[UnwrappedCompiler]:
    command_line = os.fsdecode((process / "cmdline").read_bytes())
    variables = os.fsdecode((process / "environ").read_bytes())  # empty once it has ended
    is_unwrapped = bool(variables) and NESTED_VARIABLE not in variables
    if is_unwrapped and _MAKES_CODE.search(command_line) and not _IS_QUERY.search(command_line):
        yield UnwrappedCompiler(program, _is_native(command_line))


def _search(process: Path) -> Iterator[UnwrappedCompiler]:
    with contextlib.suppress(OSError):  # it may end at any moment
        program = os.readlink(process / "exe")
        if _COMPILER.fullmatch(os.path.basename(program)):
            yield from _inspect_compiler(process, program)
        else:
            for child in children(process):
                yield from _search(child)


def unwrapped_compilers(pid: int) -> set[UnwrappedCompiler]:
    """Those that are running now, under a process."""
    return set(_search(Path("/proc", str(pid))))
