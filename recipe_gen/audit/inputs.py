"""The packages at a path: one, or each of those in a folder."""

import dataclasses
from pathlib import Path

from recipe_gen.audit.binaries import containers, facts
from recipe_gen.audit.binaries.facts import Package

ITSELF = "."  # names what the path holds outside any package file in it


def read(path: Path) -> dict[str, Package]:
    """By their paths in the folder. Anything but a folder of packages is one, named ITSELF."""
    whole = facts.read(path)
    if not path.is_dir():
        return {ITSELF: whole}
    packages = {}
    for name in filter(containers.has_package_suffix, whole.files):
        if (path / name).is_dir():
            continue
        try:
            packages[name] = facts.read(path / name)
        except facts.NoMetadataError:
            if not name.lower().endswith(".tar.bz2"):  # which may be source code or data
                raise
    rest = dataclasses.replace(whole, files=[name for name in whole.files if name not in packages])
    if not packages or rest.holders or rest.metadata or rest.unsupported or rest.unread:
        packages[ITSELF] = rest
    return packages


def _is_pure_python(package: Package) -> bool:
    """It may still hold a program or two, as pip holds launchers for Windows."""
    has_gpu_code = any(holder.fatbins for holder in package.holders)
    return bool(package.metadata and package.metadata.is_pure) and not has_gpu_code


def bystanders(packages: dict[str, Package]) -> set[str]:
    """The pure Python packages of other projects, such as `pip wheel` puts beside its build.

    What is promised of the native packages is not asked of these.
    """
    with_native_code = [
        package for package in packages.values() if package.holders and not _is_pure_python(package)
    ]
    if not with_native_code:
        return set()
    projects = {package.metadata.name for package in with_native_code if package.metadata}
    return {
        name
        for name, package in packages.items()
        if _is_pure_python(package) and package.metadata and package.metadata.name not in projects
    }
