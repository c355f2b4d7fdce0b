"""Chooses what to examine after a command, and reads it."""

import contextlib
import dataclasses
import email
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from recipe_gen.audit import libraries
from recipe_gen.audit.binaries import containers, facts, gpu
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.building.exec import installs
from recipe_gen.building.exec.command_line import CommandLine
from recipe_gen.building.exec.installs import Install, Installed
from recipe_gen.building.exec.outputs import Written
from recipe_gen.runtime.gpucode import bundle, fatbin
from recipe_gen.runtime.gpucode.library import Fatbin

_MAX_METADATA = 2**20  # bytes that are searched for requirements


@dataclass(frozen=True)
class Results:
    packages: dict[Path, Package]  # each wheel and library, by where it was written
    reused: set[Path]  # those of them that are older than the command
    installs: list[Install]
    other_binaries: dict[Path, list[Fatbin]]  # programs, object files and static libraries
    has_cuda_sources: bool
    older_libraries: list[Path]

    @property
    def has_gpu_code(self) -> bool:
        in_packages = any(package.fatbins for package in self.packages.values())
        return in_packages or any(self.other_binaries.values())

    @property
    def installed_libraries(self) -> set[Path]:
        return {path for install in self.installs for path in install.libraries}


def _starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def may_hold_gpu_code(path: Path) -> bool:
    """Quick, as it unpacks nothing."""
    try:
        return bool(fatbin.fatbins(path) or bundle.bundles(path))
    except (ValueError, OSError):
        return False


def _wheel_name(wheel: Path) -> str:
    return canonicalize_name(wheel.name.partition("-")[0])


def _wheel_dependencies(wheel: Path) -> set[str]:
    requirements: list[str] = []
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if name.endswith(".dist-info/METADATA"):
                with archive.open(name) as file:
                    text = file.read(_MAX_METADATA).decode("utf-8-sig", errors="replace")
                requirements += email.message_from_string(text).get_all("Requires-Dist", [])
    return installs.required_names(requirements) - {_wheel_name(wheel)}


def _read_wheels(wheels: Sequence[Path]) -> dict[Path, Package]:
    """Not those that pip has fetched because another needs them."""
    dependencies = {name for wheel in wheels for name in _wheel_dependencies(wheel)}
    requested = [wheel for wheel in wheels if _wheel_name(wheel) not in dependencies]
    packages = {}
    for wheel in requested or wheels:  # they may all need each other
        package = facts.read(wheel)
        built = [binary for binary in package.binaries if not installs.BUNDLED.match(binary.name)]
        packages[wheel] = dataclasses.replace(package, binaries=built)
    return packages


def _read_libraries(readable_copies: Mapping[Path, Path]) -> dict[Path, Package]:
    return {
        path: facts.read(copy)
        for path, copy in readable_copies.items()
        if _starts_with(copy, containers.ELF_MAGIC)
    }


def _read_other_binaries(paths: Sequence[Path]) -> dict[Path, list[Fatbin]]:
    fatbins = {}
    for path in paths:
        with facts.reporting_damage(path.name):
            if _starts_with(path, gpu.STATIC_LIBRARY_MAGIC):
                fatbins[path] = gpu.in_static_library(path)
            elif _starts_with(path, fatbin.ELF64_MAGIC):
                fatbins[path] = gpu.in_library(path)
    return fatbins


def _up_to_date_libraries(command: CommandLine, older: Sequence[Path]) -> list[Path]:
    """The libraries with GPU code that a build which wrote none must have found up to date."""
    if not command.may_reuse_results:
        return []
    named_folders = [path.resolve() for path in command.paths if path.is_dir()]
    candidates = [path for path in older if any(map(path.is_relative_to, named_folders))]
    is_in_a_project = Path.cwd() not in (Path("/"), Path.home())
    if not candidates and is_in_a_project:
        candidates = list(older)
    return [p for p in candidates if not libraries.is_well_known(p.name) and may_hold_gpu_code(p)]


def _has_native_package(results: Results) -> bool:
    """Whether a wheel or an installation with native files was built here."""
    if any(install.libraries and not install.is_prebuilt for install in results.installs):
        return True
    return any(package.binaries and not package.is_library for package in results.packages.values())


def _read_packages(written: Written, installed: Installed) -> Results:
    # With pip's --target, installed files are among the written ones.
    copies = {p: copy for p, copy in written.libraries.items() if p not in installed.new_files}
    reused: set[Path] = set()
    for install in installed.requested:
        if not install.is_prebuilt:
            copies.update({path: path for path in install.libraries})
        if not install.is_new:
            reused.update(install.libraries)
    return Results(
        packages=_read_wheels(written.wheels) | _read_libraries(copies),
        reused=reused,
        installs=installed.requested,
        other_binaries={},
        has_cuda_sources=written.has_cuda_sources,
        older_libraries=written.older_libraries,
    )


def read_results(command: CommandLine, written: Written, installed: Installed) -> Results:
    """Looks for GPU code in wheels and libraries, then in other binaries, then in older files."""
    results = _read_packages(written, installed)
    if results.has_gpu_code:
        return results
    paths = [path for path in written.other_binaries if path not in installed.new_files]
    results = dataclasses.replace(results, other_binaries=_read_other_binaries(paths))
    if results.has_gpu_code or _has_native_package(results):
        return results
    older = _up_to_date_libraries(command, written.older_libraries)
    return dataclasses.replace(
        results,
        packages=results.packages | _read_libraries({path: path for path in older}),
        reused=results.reused.union(older),
    )
