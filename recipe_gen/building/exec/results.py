"""Chooses what to examine after a command, and reads it."""

import contextlib
import dataclasses
import email
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from recipe_gen.audit import libraries
from recipe_gen.audit.binaries import containers, facts, gpu, linking
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.building.exec import installs
from recipe_gen.building.exec.command_line import CommandLine
from recipe_gen.building.exec.installs import Install, Installed
from recipe_gen.building.exec.outputs import Written
from recipe_gen.runtime.gpucode import bundle, fatbin
from recipe_gen.runtime.gpucode.units import Unit

_MAX_METADATA = 2**20  # bytes that are searched for requirements


@dataclass(frozen=True)
class Results:
    packages: dict[Path, Package]  # each wheel and library, by where it was written
    reused: set[Path]  # those of them that are older than the command
    installs: list[Install]
    other_binaries: dict[Path, list[Unit]]  # programs, object files and static libraries
    has_cuda_sources: bool
    older_libraries: list[Path]

    @property
    def has_gpu_code(self) -> bool:
        return _hold_gpu_code(self.packages.values()) or any(self.other_binaries.values())


def _hold_gpu_code(packages: Iterable[Package]) -> bool:
    return any(holder.fatbins for package in packages for holder in package.holders)


def _starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def may_hold_gpu_code(path: Path) -> bool:
    """Quick, as it unpacks nothing."""
    with contextlib.suppress(ValueError, OSError):
        return bool(fatbin.fatbins(path) or bundle.bundles(path))
    return False


def _wheel_name(wheel: Path) -> str:
    return canonicalize_name(wheel.name.partition("-")[0])


def _dependencies(wheel: Path) -> set[str]:
    requirements: list[str] = []
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(wheel) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".dist-info/METADATA")):
            with archive.open(name) as file:
                text = file.read(_MAX_METADATA).decode(errors="replace")
            requirements += email.message_from_string(text).get_all("Requires-Dist", [])
    return installs.required_names(requirements) - {_wheel_name(wheel)}


def _read_wheels(wheels: Sequence[Path]) -> Iterator[tuple[Path, Package]]:
    """Not those that pip has fetched because another needs them."""
    dependencies = {name for wheel in wheels for name in _dependencies(wheel)}
    requested = [wheel for wheel in wheels if _wheel_name(wheel) not in dependencies]
    for wheel in requested or wheels:  # they may all need each other
        package = facts.read(wheel)
        built = [binary for binary in package.binaries if not installs.BUNDLED.match(binary.name)]
        yield wheel, dataclasses.replace(package, binaries=built)


def _read_libraries(paths: dict[Path, Path]) -> Iterator[tuple[Path, Package]]:
    for path, readable in paths.items():
        if _starts_with(readable, containers.ELF):
            yield path, facts.read(readable)


def _read_other_binaries(paths: Sequence[Path]) -> Iterator[tuple[Path, list[Unit]]]:
    for path in paths:
        with facts.damage_in(path.name):
            if _starts_with(path, gpu.STATIC_LIBRARY):
                yield path, gpu.in_static_library(path)
            elif _starts_with(path, linking.MAGIC):
                yield path, gpu.in_library(path)


def _reused_libraries(command: CommandLine, older: Sequence[Path]) -> list[Path]:
    """The libraries with GPU code that a build which wrote none must have found up to date."""
    if not command.may_reuse_results:
        return []
    here = Path.cwd()
    folders = [path.resolve() for path in command.paths if path.is_dir()]
    in_named_folders = [path for path in older if any(map(path.is_relative_to, folders))]
    is_a_project = here not in (Path("/"), Path.home())
    return [
        path
        for path in in_named_folders or (older if is_a_project else [])
        if not libraries.is_known(path.name) and may_hold_gpu_code(path)
    ]


def read(command: CommandLine, written: Written, installation: Installed) -> Results:
    # With pip's --target, installed files are among the written ones.
    installed, installed_files = installation
    paths = {path: copy for path, copy in written.libraries.items() if path not in installed_files}
    other_paths = [path for path in written.other_binaries if path not in installed_files]
    reused: set[Path] = set()
    for install in installed:
        if not install.is_prebuilt:
            paths.update({path: path for path in install.libraries})
        if not install.is_new:
            reused.update(install.libraries)
    packages = dict([*_read_wheels(written.wheels), *_read_libraries(paths)])
    other_binaries = {}
    if not _hold_gpu_code(packages.values()):
        other_binaries = dict(_read_other_binaries(other_paths))
        is_packaged = any(each.libraries and not each.is_prebuilt for each in installed) or any(
            package.binaries for package in packages.values() if not package.is_library
        )
        if not (is_packaged or any(other_binaries.values())):
            left_in_place = _reused_libraries(command, written.older_libraries)
            packages.update(_read_libraries({path: path for path in left_in_place}))
            reused.update(left_in_place)
    return Results(
        packages,
        reused,
        installed,
        other_binaries,
        written.has_cuda_sources,
        written.older_libraries,
    )
