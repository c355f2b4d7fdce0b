"""A package's dependencies in one form, from conda's, a wheel's or Debian's."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

_PYTHONS = [f"3.{minor}" for minor in range(8, 20)]
_LINUX_MACHINES = ["x86_64", "aarch64"]
_WINDOWS_MACHINES = {"win-x86_64": "AMD64", "win-aarch64": "ARM64"}  # as markers spell them
_LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
_WINDOWS = {"sys_platform": "win32", "platform_system": "Windows", "os_name": "nt"}
_DEBIAN_OPERATORS = {"<<": "<", ">>": ">", "=": "=="}
_HIGHEST = 999  # stands for the last version in a series


class Dependency(NamedTuple):
    name: str
    versions: str = ""  # a PEP 440 specifier, or with `is_conda` a conda version spec
    build: str = ""  # conda's build string, or a wheel's local version
    is_optional: bool = False  # only an extra asks for it
    is_url: bool = False  # it names one file in place of versions
    is_conda: bool = False

    def admits(self, version: str) -> bool:
        if not self.versions:
            return True
        if self.is_conda:
            from rattler import MatchSpec, PackageRecord  # only conda packages pay for loading it

            record = PackageRecord("package", version, "0", 0, "noarch")
            return MatchSpec(f"package {self.versions}").matches(record)
        try:
            return version in SpecifierSet(self.versions)
        except InvalidSpecifier:
            return True


def from_conda(spec: str) -> Dependency:
    from rattler import MatchSpec
    from rattler.exceptions import InvalidMatchSpecError

    try:
        parsed = MatchSpec(spec)
    except InvalidMatchSpecError:
        parsed = None  # its message may quote a piece of a URL, which would hide no credentials
    if parsed is None or parsed.name is None:
        raise ValueError(f"{spec!r} is not a match spec")
    name = parsed.name.normalized
    return Dependency(name, parsed.version or "", parsed.build or "", is_conda=True)


def _marker_environments(machine: str, python: str) -> Iterator[dict[str, str]]:
    machines = [machine] if machine else _LINUX_MACHINES
    pythons = [python] if python else _PYTHONS
    for processor, release in itertools.product(machines, pythons):
        yield {
            **(_WINDOWS if processor in _WINDOWS_MACHINES else _LINUX),
            "platform_machine": _WINDOWS_MACHINES.get(processor, processor),
            "python_version": release,
            "python_full_version": f"{release}.0",
        }


def _may_hold(marker: Marker, extra: str, machine: str, python: str) -> bool:
    environments = _marker_environments(machine, python)
    return any(marker.evaluate(environment | {"extra": extra}) for environment in environments)


def from_wheel(line: str, machine: str, python: str) -> Dependency | None:
    """None if its marker never holds with this machine and Python. An empty one stands for any."""
    requirement = Requirement(line)
    marker = requirement.marker
    is_optional = False
    if marker and not _may_hold(marker, "", machine, python):
        extras = re.findall(r'extra == "([^"]*)', str(marker))
        if not any(_may_hold(marker, extra, machine, python) for extra in extras):
            return None
        is_optional = True
    specifier = str(requirement.specifier)
    local_version = re.search(r"(?:\+|%2B)([\w.]+)", requirement.url or specifier)
    return Dependency(
        name=canonicalize_name(requirement.name),
        versions=re.sub(r"\+[\w.]+", "", specifier).replace("===", "=="),
        build=local_version[1] if local_version else "",
        is_optional=is_optional,
        is_url=bool(requirement.url),
    )


def from_debian(name: str, relation: tuple[str, str] | None) -> Dependency:
    operator, version = relation or ("", "")
    upstream_version = re.match(r"(?:\d+:)?(\d+(?:\.\d+)*)", version)
    if not upstream_version:
        return Dependency(name)
    return Dependency(name, _DEBIAN_OPERATORS.get(operator, operator) + upstream_version[1])


def _versions_around(bound: str) -> Iterator[tuple[int, ...]]:
    """The bound itself, and both ends of each release next to it."""
    numbers = (*map(int, bound.split(".")), 0)
    yield numbers
    major, minor = numbers[:2]
    for step in (-1, 0, 1):
        for release in ((major, minor + step), (major + step, 0), (major + step, _HIGHEST)):
            if min(release) >= 0:
                yield (*release, 0)
                yield (*release, _HIGHEST)


def minor_releases(dependencies: Sequence[Dependency]) -> list[tuple[int, int]]:
    """The (major, minor) that all of them admit, sampled at each bound and on both sides of it."""
    samples: set[tuple[int, ...]] = {(0, 0, 0), (_HIGHEST, 0, 0)}
    for dependency in dependencies:
        for bound in re.findall(r"\d+(?:\.\d+)*", dependency.versions):
            samples.update(_versions_around(bound))
    releases = set()
    for sample in samples:
        version = ".".join(map(str, sample))
        if all(dependency.admits(version) for dependency in dependencies):
            releases.add((sample[0], sample[1]))
    return sorted(releases)


def major_releases(dependencies: Sequence[Dependency]) -> set[int]:
    """The major releases that all of them admit, or none if they have no upper bound."""
    majors = {major for major, _ in minor_releases(dependencies)}
    return set() if _HIGHEST in majors else majors
