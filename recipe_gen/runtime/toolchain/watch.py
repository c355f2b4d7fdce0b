"""Finds the compilers that a build runs around the wrappers, by looking at Linux's processes."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .context import NESTED_VARIABLE

_COMPILER = re.compile(r"nvcc|(.+-)?(gcc|[cg]\+\+|clang(\+\+)?)(-[\d.]+)?")
_HAS_WORK = re.compile(rb"\.(cu|c|cc|cpp|cxx|hip)\0|\0-dlink\0")
_NATIVE = re.compile(rb"[\0=,]-m(?:arch|cpu)=native[\0,]")
_FLAG_CHECK = re.compile(rb"CMakeTmp|CMakeScratch|meson-private|conftest")


class Unwrapped(NamedTuple):
    program: str
    is_native: bool  # it compiled for this machine's processor


def children(process: Path) -> Iterator[Path]:
    for listed in process.glob("task/*/children"):
        yield from map(process.with_name, listed.read_text().split())


def _below(process: Path) -> Iterator[Unwrapped]:
    with contextlib.suppress(OSError):  # it may end at any moment
        program = os.readlink(process / "exe")
        if _COMPILER.fullmatch(os.path.basename(program)):
            words, variables = ((process / name).read_bytes() for name in ("cmdline", "environ"))
            is_query = re.search(rb"\0--?dryrun\0|CompilerId", words)
            is_direct = variables and NESTED_VARIABLE.encode() not in variables
            if is_direct and _HAS_WORK.search(words) and not is_query:
                is_native = _NATIVE.search(words) and not _FLAG_CHECK.search(words)
                yield Unwrapped(program, bool(is_native))
            return
        for child in children(process):
            yield from _below(child)


def unwrapped(pid: int) -> set[Unwrapped]:
    """Those that are at work now, under a process."""
    return set(_below(Path("/proc", str(pid))))
