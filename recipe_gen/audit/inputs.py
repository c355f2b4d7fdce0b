"""The packages at a path: one, or each of those in a folder."""

import dataclasses
from pathlib import Path

from recipe_gen.audit.binaries import containers, facts
from recipe_gen.audit.binaries.facts import Package

ITSELF = "."  # names what the path holds outside any package file in it


def _packages_in(folder: Package) -> dict[str, Package]:
    packages = {}
    for name in filter(containers.has_package_suffix, folder.files):
        if (folder.path / name).is_dir():
            continue
        try:
            packages[name] = facts.read(folder.path / name)
        except facts.NoMetadataError:
            if not name.lower().endswith(".tar.bz2"):  # which may be source code or data
                raise
    return packages


def read(path: Path) -> dict[str, Package]:
    """By their paths in the folder. Anything but a folder of packages is one, named ITSELF."""
    whole = facts.read(path)
    if not path.is_dir():
        return {ITSELF: whole}
    packages = _packages_in(whole)
    rest = dataclasses.replace(whole, files=[name for name in whole.files if name not in packages])
    if not packages or rest.code_files or rest.metadata or rest.unsupported or rest.unreadable:
        packages[ITSELF] = rest
    return packages


def _is_pure_python(package: Package) -> bool:
    """It may still hold a program or two, as pip holds launchers for Windows."""
    return package.metadata is not None and package.metadata.is_pure and not package.fatbins


def third_party_python(packages: dict[str, Package]) -> set[str]:
    """The pure Python packages of other projects, such as `pip wheel` puts beside its build.

    What is expected of the native packages is not expected of these.
    """
    native = [p for p in packages.values() if p.code_files and not _is_pure_python(p)]
    if not native:
        return set()
    native_projects = {package.metadata.name for package in native if package.metadata}
    names = set()
    for name, package in packages.items():
        is_other_project = package.metadata and package.metadata.name not in native_projects
        if is_other_project and _is_pure_python(package):
            names.add(name)
    return names
