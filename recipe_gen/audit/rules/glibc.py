"""Whether every glibc and libstdc++ that a package may meet can load its libraries."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from recipe_gen.audit import libraries
from recipe_gen.audit.binaries import needs
from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.binaries.metadata import Floor
from recipe_gen.audit.finding import Finding, Unchecked, some
from recipe_gen.audit.promises import Promises

Release = tuple[int, int]

_NUMBERED = re.compile(r"GLIBC_(\d{1,3})\.(\d{1,3})(\.\d+)?")
_PRIVATE = "GLIBC_PRIVATE"
# Versions that stand for a feature of the loader, with the first release of which every build has
# it. The last three were also added to the branches of older releases, which no floor can promise.
_FEATURE_VERSIONS = {
    "GLIBC_ABI_DT_RELR": (2, 36),
    "GLIBC_ABI_GNU_TLS": (2, 43),
    "GLIBC_ABI_GNU2_TLS": (2, 43),
    "GLIBC_ABI_DT_X86_64_PLT": (2, 43),
}
# Names that a newer glibc's headers put into ordinary code. Linked against an older glibc, or
# against none, they stay in a shared library with no version.
_UNVERSIONED_SYMBOLS = {
    re.compile(r"fcntl64"): (2, 28),
    re.compile(r"__libc_single_threaded"): (2, 32),
    re.compile(r"[fl]?stat(64)?|fstatat(64)?"): (2, 33),
    re.compile(r"__isoc23_\w+"): (2, 38),
}

# The newest GLIBCXX_3.4.N and CXXABI_1.3.N that manylinux tags up to each release allow.
_NEWEST_LIBSTDCXX = {
    (2, 5): (8, 1),
    (2, 12): (13, 3),
    (2, 17): (19, 7),
    (2, 24): (22, 10),
    (2, 28): (24, 11),
    (2, 31): (28, 12),
    (2, 34): (29, 13),
    (2, 38): (30, 13),
    (2, 41): (33, 15),
}


class _Requirement(NamedTuple):
    release: Release | None  # None if no release is known to meet it
    name: str  # of a symbol version, a symbol or a feature
    symbols: list[str]  # those that it imports with that version


def _release_with(version: str) -> Release | None:
    if numbers := _NUMBERED.fullmatch(version):
        return int(numbers[1]), int(numbers[2])
    return _FEATURE_VERSIONS.get(version)


def _requirements(binary: Binary, bundled: set[str]) -> Iterator[_Requirement]:
    linking = binary.linking
    versions = {
        version
        for library, needed in linking.needed_versions.items()
        for version in needed
        if library not in bundled and version.startswith("GLIBC_")
    }
    for version in sorted(versions):
        symbols = [str(symbol) for symbol in linking.imports if symbol.version == version]
        yield _Requirement(_release_with(version), version, symbols)
    is_static_program = linking.is_program and not linking.needed  # it relocates itself
    is_unmarked = linking.has_packed_relocations and "GLIBC_ABI_DT_RELR" not in versions
    if is_unmarked and not is_static_program:
        yield _Requirement((2, 36), "packed relocations (DT_RELR)", [])


def _unversioned_requirements(binary: Binary, package: Package) -> Iterator[_Requirement]:
    for symbol in (symbol for symbol in binary.linking.imports if not symbol.version):
        for pattern, release in _UNVERSIONED_SYMBOLS.items():
            if not pattern.fullmatch(symbol.name):
                continue
            if not any(other.linking.defines(symbol) for other in package.binaries):
                yield _Requirement(release, symbol.name, [])


def _dotted(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def _named(requirements: list[_Requirement]) -> str:
    return some([name for each in requirements for name in each.symbols or [each.name]])


def _too_new(binary: Binary, requirements: list[_Requirement], floor: Floor) -> Iterator[Finding]:
    promised, promise = floor
    late = [each for each in requirements if each.release and each.release > promised]
    if not late:
        return
    late.sort(key=lambda each: each.release or promised, reverse=True)
    needed, oldest = _dotted(late[0].release or promised), _dotted(promised)
    yield Finding(
        binary.name,
        f"It needs glibc {needed}, for {_named(late)}, but {promise} promises {oldest}.",
        f"Users with a glibc before {needed}: it installs, and then fails for lack of "
        f"{late[0].name}.",
        f"Build against glibc {oldest} (a manylinux image, or conda's sysroot), "
        f"or promise {needed}.",
    )


def _unpromisable(binary: Binary, requirement: _Requirement) -> Finding:
    if requirement.name == _PRIVATE:
        evidence = f"It needs {_named([requirement])}, which may change with any build of glibc."
    else:
        evidence = f"It needs {_named([requirement])}, which no known release of glibc has."
    return Finding(
        binary.name,
        evidence,
        "Users with another glibc than the build machine's: it may not load.",
        "Use only glibc's public interface, and build in a manylinux image or conda's sysroot.",
    )


def _pins_one_glibc(package: Package) -> bool:
    """As Debian does for a package that uses glibc's private symbols."""
    depends = package.metadata.depends if package.metadata else {}
    return len(needs.series(depends.get("libc6", []))) == 1


def glibc_floor(package: Package, promises: Promises) -> Iterator[Finding | Unchecked]:
    bundled = libraries.file_names(package)
    floor = package.metadata.glibc if package.metadata else None
    releases: list[Release] = []
    for binary in libraries.dynamic(package):
        requirements = [
            *_requirements(binary, bundled),
            *_unversioned_requirements(binary, package),
        ]
        releases += [each.release for each in requirements if each.release]
        if floor:
            yield from _too_new(binary, requirements, floor)
        for requirement in (each for each in requirements if each.release is None):
            if not (requirement.name == _PRIVATE and _pins_one_glibc(package)):
                yield _unpromisable(binary, requirement)
    if releases and not floor:
        newest = _dotted(max(releases))
        yield Unchecked(f"glibc: it needs {newest} or later, and no floor is promised.")


def libstdcxx_floor(package: Package, promises: Promises) -> Iterator[Finding]:
    about = package.metadata
    if not (about and about.kind == "wheel" and about.glibc):
        return
    release, promise = about.glibc
    limits = next((each for last, each in _NEWEST_LIBSTDCXX.items() if release <= last), None)
    if limits is None or "libstdc++.so.6" in libraries.file_names(package):
        return
    newest = dict(zip(("GLIBCXX_3.4", "CXXABI_1.3"), limits, strict=True))
    for binary in package.binaries:
        late = []
        for version in binary.linking.needed_versions.get("libstdc++.so.6", []):
            series, _, number = version.rpartition(".")
            if series in newest and number.isdecimal() and int(number) > newest[series]:
                late.append(version)
        if late:
            yield Finding(
                binary.name,
                f"It needs {some(sorted(late))} of libstdc++, which {promise} does not allow.",
                f'Users of the oldest systems that the tag admits: "{late[0]} not found".',
                "Build it in that tag's manylinux image, or give the wheel a later tag.",
            )
