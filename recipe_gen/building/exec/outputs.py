"""Finds the native files and wheels that a command wrote, and those that it left in place."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from recipe_gen.audit.libraries import is_known
from recipe_gen.building.exec.command_line import CommandLine

LIBRARY = re.compile(r".*\.so[.\d]*")
_OTHER_BINARY = re.compile(r"[^.]+|.*\.(o|a|out)")  # programs, object files and static libraries
# Where a configure step tries things out, and where other people's binaries are put.
_PROBES = re.compile(r"CMakeFiles|CMakeTmp|meson-private|conftest.*")
_OTHERS = re.compile(r"\.git|_deps|site-packages|node_modules")
_INSTALLED = re.compile(r"pyvenv\.cfg|conda-meta")


class Written(NamedTuple):
    libraries: dict[Path, Path]  # where each was written, and where it can be read now
    wheels: list[Path]
    other_binaries: list[Path]  # judging by their names
    older_libraries: list[Path]  # those that were there before
    has_cuda_sources: bool


def _roots(command: CommandLine) -> list[Path]:
    """The current folder, and the paths outside it that the command names."""
    roots = [Path.cwd()]
    for path in sorted(path.resolve() for path in command.paths):
        if not any(path.is_relative_to(root) or root.is_relative_to(path) for root in roots):
            roots.append(path)
    return roots


def _files(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    for parent, folders, names in os.walk(root):
        is_environment = any(map(_INSTALLED.fullmatch, (*folders, *names)))
        is_apart = parent in ("/proc", "/sys", "/dev")
        if (is_environment and parent != str(Path.cwd())) or is_apart:
            folders.clear()
            continue
        folders[:] = [f for f in folders if not (_PROBES.fullmatch(f) or _OTHERS.fullmatch(f))]
        yield from (Path(parent, name) for name in names)


def _linked_libraries(copies: Path) -> Iterator[tuple[Path, Path]]:
    for copy in (path for path in copies.rglob("*") if path.is_file()):
        original = Path("/", copy.relative_to(copies))
        if not any(map(_PROBES.fullmatch, original.parts)):
            yield original, original if original.is_file() else copy


def _is_written_since(path: Path, start: int) -> bool:
    """A copy out of a cache keeps its modification time, as does one of CUDA's own libraries."""
    status = path.stat()
    is_copied = status.st_ctime_ns >= start and not is_known(path.name)
    return status.st_mtime_ns >= start or is_copied


def find(command: CommandLine, start: int, copies: Path) -> Written:
    """`start` is a file time, in ns. The wrappers have put each library they linked in `copies`."""
    libraries = dict(_linked_libraries(copies))
    wheels, other_binaries, older_libraries = [], [], []
    has_cuda_sources = False
    for path in (path for root in _roots(command) for path in _files(root)):
        has_cuda_sources |= path.suffix == ".cu"
        is_library, is_wheel = LIBRARY.fullmatch(path.name), path.suffix == ".whl"
        if not (is_library or is_wheel or _OTHER_BINARY.fullmatch(path.name)):
            continue
        if path in libraries or os.path.islink(path) or not os.path.isfile(path):
            continue
        is_new = _is_written_since(path, start)
        if is_new and is_library:
            libraries[path] = path
        elif is_new and is_wheel:
            wheels.append(path)
        elif is_new:
            other_binaries.append(path)
        elif is_library:
            older_libraries.append(path)
    return Written(libraries, wheels, other_binaries, older_libraries, has_cuda_sources)
