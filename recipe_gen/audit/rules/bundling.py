"""Libraries that have to come from the machine, of which a package may hold no copy."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from recipe_gen.audit import libraries
from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.finding import Finding
from recipe_gen.audit.promises import Promises

# auditwheel makes libcuda-984fdb42.so.1 of libcuda.so.1, and delvewheel does the like.
_HASH = re.compile(r"-[0-9a-f]{8,64}(?=[-.])")
_ENVIRONMENT = re.compile(r"pyvenv\.cfg|conda-meta/.*")


class _Owner(NamedTuple):
    name: str
    files: str  # a pattern for its libraries' names, with no hash
    packages: str  # a pattern for the packages whose job it is to install them
    effect: str
    programs_may_bundle: bool  # a process of the package's own can use a private copy


_OWNERS = (
    _Owner(
        "NVIDIA's driver",
        r"(lib(cuda|cudadebugger|nvcuvid|nvoptix|\w+_nvidia)|libnvidia-(?!container|egl-)[\w-]+)"
        r"\.so.*|(nvcuda|nvml|nvcuvid|nvencodeapi64|nvapi64|nvoptix)\.dll",
        r"cuda-(compat|driver-dev|nvml-dev).*|nvidia-(driver|nvml-dev).*"
        r"|lib(cuda1|nvidia-.*|nvcuvid1)",
        "a stub runs nothing, and a real copy works with only one release of the driver.",
        programs_may_bundle=False,
    ),
    _Owner(
        "the C library",
        # With its version, as a project may well have a libutil.so of its own.
        r"lib(c|m|mvec|dl|rt|pthread|util|resolv|anl)(\.so\.\d|-2\.\d+\.so)"
        r"|(ld-linux[\w-]*|ld64|ld-2\.\d+|ld-musl-\w+|libc\.musl-\w+)\.so[.\d]*",
        r"sysroot[_-].*|glibc.*|libc6.*|musl.*",
        "it does not fit the loader and the C library that the process has already.",
        programs_may_bundle=True,
    ),
    _Owner(
        "Python",
        r"libpython3[\w.]*\.so[.\d]*|python3\d*t?\.dll",
        r"python|libpython.*",
        "a second interpreter is loaded, which was never started and crashes.",
        programs_may_bundle=True,
    ),
)


def _owner(binary: Binary) -> _Owner | None:
    """The soname gives away a copy that was renamed."""
    names = [_HASH.sub("", name) for name in (binary.file_name, binary.linking.soname)]
    if binary.linking.is_windows:
        names = [name.lower() for name in names]
    for owner in _OWNERS:
        if any(re.fullmatch(owner.files, name) for name in names):
            return owner
    return None


def _only_for_programs(package: Package) -> set[str]:
    """The libraries that the package's programs load, and its Python modules do not."""
    bundled = libraries.bundled(package)
    for_programs: set[str] = set()
    for_modules: set[str] = set()
    for binary in package.binaries:
        if binary.linking.is_program:
            for_programs.update(other.name for other in libraries.closure(binary, bundled))
        elif binary.is_python_module:
            for_modules.update(other.name for other in libraries.closure(binary, bundled))
    return for_programs - for_modules


def bundled_system_library(package: Package, promises: Promises) -> Iterator[Finding]:
    if package.is_library or any(map(_ENVIRONMENT.fullmatch, package.files)):
        return
    package_name = package.metadata.name if package.metadata else ""
    only_for_programs = _only_for_programs(package)
    for binary in libraries.loadable(package):
        owner = _owner(binary)
        if not owner or re.fullmatch(owner.packages, package_name):
            continue
        is_private = owner.programs_may_bundle and binary.name in only_for_programs
        yield Finding(
            binary.name,
            f"It is a part of {owner.name}, which only the user's machine may supply.",
            f"Everyone who loads this copy: {owner.effect}",
            "Leave it out of the package. For a wheel, pass its soname to "
            "`auditwheel repair --exclude`.",
            "warning" if is_private else "error",
        )
