"""Finds the native files and wheels that a command wrote, and those that it left in place."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from recipe_gen.audit.libraries import is_well_known
from recipe_gen.building.exec.command_line import CommandLine

LIBRARY = re.compile(r".*\.so[.\d]*")
_OTHER_BINARY = re.compile(r"[^.]+|.*\.(o|a|out)")  # programs, object files and static libraries
_CONFIGURE_FOLDER = re.compile(r"CMakeFiles|CMakeTmp|meson-private|conftest.*")  # trial builds
_THIRD_PARTY_FOLDER = re.compile(r"\.git|_deps|site-packages|node_modules")
_ENVIRONMENT_MARKERS = {"pyvenv.cfg", "conda-meta"}
_KERNEL_FILESYSTEMS = ("/proc", "/sys", "/dev")


@dataclass(frozen=True)
class Written:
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


def _is_skipped(folder_name: str) -> bool:
    return any(p.fullmatch(folder_name) for p in (_CONFIGURE_FOLDER, _THIRD_PARTY_FOLDER))


def _files_under(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    for parent, folders, files in os.walk(root):
        is_environment = not _ENVIRONMENT_MARKERS.isdisjoint(folders + files)
        if (is_environment and Path(parent) != Path.cwd()) or parent in _KERNEL_FILESYSTEMS:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not _is_skipped(name)]
        for name in files:
            yield Path(parent, name)


def _linked_libraries(link_copies: Path) -> dict[Path, Path]:
    """The copy serves where the build has removed the original, as pip does."""
    libraries = {}
    for copy in filter(Path.is_file, link_copies.rglob("*")):
        original = Path("/", copy.relative_to(link_copies))
        if not any(map(_CONFIGURE_FOLDER.fullmatch, original.parts)):
            libraries[original] = original if original.is_file() else copy
    return libraries


def _is_written_since(path: Path, start_ns: int) -> bool:
    """A copy out of a cache keeps its modification time, as does one of CUDA's own libraries."""
    status = path.stat()
    is_copied = status.st_ctime_ns >= start_ns and not is_well_known(path.name)
    return status.st_mtime_ns >= start_ns or is_copied


def _may_be_a_result(path: Path) -> bool:
    name = path.name
    if not (LIBRARY.fullmatch(name) or path.suffix == ".whl" or _OTHER_BINARY.fullmatch(name)):
        return False
    return os.path.isfile(path) and not os.path.islink(path)


def find(command: CommandLine, start_ns: int, link_copies: Path) -> Written:
    """The compiler wrappers have copied each library that they linked into `link_copies`."""
    libraries = _linked_libraries(link_copies)
    wheels = []
    other_binaries = []
    older_libraries = []
    has_cuda_sources = False
    for root in _roots(command):
        for path in _files_under(root):
            if path.suffix == ".cu":
                has_cuda_sources = True
            if path in libraries or not _may_be_a_result(path):
                continue
            is_library = LIBRARY.fullmatch(path.name)
            if not _is_written_since(path, start_ns):
                if is_library:
                    older_libraries.append(path)
            elif is_library:
                libraries[path] = path
            elif path.suffix == ".whl":
                wheels.append(path)
            else:
                other_binaries.append(path)
    return Written(libraries, wheels, other_binaries, older_libraries, has_cuda_sources)
