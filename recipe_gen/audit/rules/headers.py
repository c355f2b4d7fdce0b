"""What in a file's headers or its name stops the loader or Python, whatever is installed."""

import collections
import re
from collections.abc import Iterator

from recipe_gen.audit import environment, libraries
from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.binaries.metadata import ABI3, ANY_PYTHON
from recipe_gen.audit.finding import Finding, some
from recipe_gen.audit.promises import Promises

_PAGE, _LARGE_PAGE = 2**12, 2**16
_CHECKS_ONLY_PAGES = (2, 35)  # an older glibc holds a segment to the alignment that it declares
_LINUX_ABIS = (0, 3)  # System V and GNU
_LIBRARY_NAME = re.compile(r"\.so(\.\d+)*$")
_MACHINE_IN_PATH = re.compile(r"aarch64|arm64|sbsa|armv8|x86.64|x64|amd64|ppc64|riscv|linux")
_MUSL = re.compile(r"libc\.so|(libc\.|ld-)musl-\w+\.so\.1")
_LIBPYTHON = re.compile(r"libpython(?P<release>3\.\d+t?)")
_PYTHONS_FOLDER = re.compile(r"lib/python(?P<release>3\.\d+t?)/site-packages/")
_TAGGED = re.compile(
    r"(?P<path>.*?)(\.abi3\.so|\.pyd|\.cp(ython-)?3(?P<minor>\d+t?)[dm]*"
    r"((-(?P<machine>\w+)-linux-\w+)?\.so|-win_\w+\.pyd))"
)


def executable_stack(package: Package, promises: Promises) -> Iterator[Finding]:
    own = libraries.bundled(package)
    programs = [binary for binary in libraries.dynamic(package) if binary.linking.is_program]
    of_programs = {b.name for program in programs for b in libraries.closure(program, own)}
    modules = [binary for binary in package.binaries if binary.is_python_module]
    of_modules = {b.name for module in modules for b in libraries.closure(module, own)}
    for binary in libraries.dynamic(package):
        asks = binary.linking.stack_is_executable
        by_default = asks is None and binary.linking.machine == "x86_64"
        if (asks or by_default) and not binary.linking.is_program:
            header = "Its GNU_STACK header is RWE" if asks else "It has no GNU_STACK header"
            yield Finding(
                binary.name,
                f"{header}, which asks for an executable stack.",
                'Users with glibc 2.41 or later: dlopen fails with "cannot enable executable '
                'stack". A program that links it still starts.',
                "Link with -Wl,-z,noexecstack, or run `patchelf --clear-execstack`.",
                "warning" if binary.name in of_programs - of_modules else "error",
            )


def misaligned_segment(package: Package, promises: Promises) -> Iterator[Finding]:
    floor = package.metadata.glibc if package.metadata else None
    meets_old_glibc = not floor or floor[0] < _CHECKS_ONLY_PAGES
    for binary in libraries.dynamic(package):
        shifts = [(load.address - load.offset, load.alignment) for load in binary.linking.loads]
        evidence = "A LOAD segment's address and its offset in the file do not agree modulo {}."
        cure = "Strip before patchelf and not after it, and use a current patchelf."
        if any(shift % _PAGE for shift, _ in shifts):
            affects = 'Everyone: "ELF load command address/offset not page-aligned".'
            yield Finding(binary.name, evidence.format("a page"), affects, cure)
        elif meets_old_glibc and any(shift % (alignment or 1) for shift, alignment in shifts):
            affects = 'Users with a glibc before 2.35: "address/offset not properly aligned".'
            yield Finding(binary.name, evidence.format("its alignment"), affects, cure)
        elif binary.linking.machine == "aarch64" and any(s % _LARGE_PAGE for s, _ in shifts):
            affects = "Users whose kernel has pages of 64 KiB: it does not load."
            cure = "Link with -Wl,-z,max-page-size=65536, and give patchelf --page-size 65536."
            yield Finding(binary.name, evidence.format("64 KiB"), affects, cure, "warning")


def wrong_platform(package: Package, promises: Promises) -> Iterator[Finding]:
    promised = package.metadata.machines if package.metadata else frozenset()
    some_fit = any(binary.linking.machine in promised for binary in package.binaries)
    for binary in libraries.loadable(package):
        machine = binary.linking.machine
        # A package may carry files for other processors beside its own, in folders named for them.
        is_extra = some_fit and _MACHINE_IN_PATH.search(binary.name.rpartition("/")[0])
        is_launcher = binary.linking.is_windows and binary.linking.is_program
        if promised and machine not in promised and not (is_extra or is_launcher):
            yield Finding(
                binary.name,
                f"It is built for {machine}, in a package for {some(sorted(promised))}.",
                'Everyone: the loader passes over it, and says "No such file or directory".',
                "Build it with the compiler for the package's platform.",
            )
        musl = [name for name in binary.needed if _MUSL.fullmatch(name)]
        if musl and package.metadata and package.metadata.glibc and "musl" not in binary.name:
            yield Finding(
                binary.name,
                f"It needs musl's {musl[0]}, but {package.metadata.glibc[1]} promises glibc.",
                "Everyone: it does not load.",
                "Build it against glibc, or tag the wheel musllinux.",
            )


def _refusals(binary: Binary) -> Iterator[tuple[str, str]]:
    linking = binary.linking
    if linking.os_abi not in _LINUX_ABIS:
        yield f"Its OS ABI is {linking.os_abi}, which is not Linux.", "Build it for Linux."
    if linking.is_program:
        yield "It is linked as a program (PIE or fixed).", "Link with -shared, and without -pie."
    elif not linking.loads:
        yield "It is an object file that was never linked.", "Link with -shared, and without -c."


def not_loadable(package: Package, promises: Promises) -> Iterator[Finding]:
    needed = {name for binary in package.binaries for name in binary.needed}
    own = libraries.bundled(package)
    modules = [binary for binary in package.binaries if binary.is_python_module]
    opened = {b.name for module in modules for b in libraries.closure(module, own)}
    for binary in package.binaries:
        faults = list(_refusals(binary)) if _LIBRARY_NAME.search(binary.name) else []
        is_only_linked = binary.name not in opened and {binary.linking.soname} & needed
        if binary.linking.refuses_dlopen and not (binary.linking.is_program or is_only_linked):
            faults.append(("Its NOOPEN flag forbids dlopen.", "Link without -z nodlopen."))
        for evidence, cure in faults:
            yield Finding(binary.name, evidence, "Everyone: dlopen refuses it.", cure)


def _entry_point(binary: Binary, package: Package, promises: Promises) -> Iterator[Finding]:
    declared = promises.modules.matching(binary, package)
    is_imported = any(module.load == "import" and not module.file for module in declared)
    if not (is_imported or (_TAGGED.fullmatch(binary.name) and not declared)):
        return
    *folders, name = (part.partition(".")[0] for part in binary.name.split("/"))
    name = folders[-1] if name == "__init__" and folders else name
    mangled = [
        symbol for symbol in binary.linking.exports if re.match(r"(_Z\d+|\?)PyInit_", symbol)
    ]
    found = [f"PyInit_{entry}" for entry in binary.entry_points] + sorted(mangled)
    # With no such function at all, it is meant for ctypes or torch.ops.load_library.
    if found and name not in (*binary.entry_points, "__init__"):
        yield Finding(
            binary.name,
            f"Python looks for PyInit_{name} in it, and it defines {some(found)}.",
            'Everyone who imports it: "dynamic module does not define module export function".',
            "Give the module its file's name (TORCH_EXTENSION_NAME is that), with C linkage.",
            "error" if is_imported or not package.loads_libraries else "warning",
        )


def _pythons(package: Package, promises: Promises) -> dict[str, str]:
    """Each Python that its modules must serve, and the words for who asks that."""
    there = environment.python_release(promises.prefix) if promises.prefix else ""
    own = package.metadata.python if package.metadata else ""
    found = {there: f"the environment has {there}", own: f"the package is for {own}"}
    return {python: words for python, words in found.items() if python}


def _serves(minors: set[str | None], python: str) -> bool:
    """A package may hold the same module once for each Python. None stands for abi3."""
    is_for_many = python in (ABI3, ANY_PYTHON) and len(minors) > 1
    return None in minors or python.removeprefix("3.") in minors or is_for_many


def _other_pythons_needs(binary: Binary, package: Package) -> Iterator[Finding]:
    """What ties a module to one Python, although its name suits them all."""
    python = package.metadata.python if package.metadata else ""
    if not python:
        return
    for library in binary.needed:
        linked = _LIBPYTHON.match(library)
        if linked and linked["release"] != python:
            yield Finding(
                binary.name,
                f"It needs {library}, but the package is for {python}.",
                f"Users of any Python but {linked['release']}: it does not load, or crashes.",
                "Do not link libpython. The interpreter supplies its symbols.",
            )
    folder = _PYTHONS_FOLDER.match(binary.name)
    if folder and python in (ABI3, ANY_PYTHON):
        yield Finding(
            binary.name,
            f"It is installed for Python {folder['release']}, but the package is for {python}.",
            f"Users of any Python but {folder['release']}: `import` does not find it.",
            "Keep it under site-packages/, as the builders do with `python_version_independent`.",
        )


def unimportable_module(package: Package, promises: Promises) -> Iterator[Finding]:
    pythons = _pythons(package, promises)
    tags = {b.name: tag for b in package.binaries if (tag := _TAGGED.fullmatch(b.name))}
    minors_by_module = collections.defaultdict(set)
    for match in tags.values():
        minors_by_module[match["path"]].add(match["minor"])
    for binary in libraries.loadable(package):
        yield from _entry_point(binary, package, promises)
        if not binary.is_python_module:
            continue
        tag = tags.get(binary.name)
        if not (tag and tag["minor"]):
            yield from _other_pythons_needs(binary, package)
            continue
        if tag["machine"] in ("x86_64", "aarch64") and tag["machine"] != binary.linking.machine:
            yield Finding(
                binary.name,
                f"Its name says {tag['machine']}, and it is built for {binary.linking.machine}.",
                "Everyone: Python does not find it.",
                "In a cross build, take the suffix from the target's Python.",
            )
        minors = minors_by_module[tag["path"]]
        if unmet := [words for python, words in pythons.items() if not _serves(minors, python)]:
            yield Finding(
                binary.name,
                f"Its name is for Python 3.{tag['minor']} alone, but {unmet[0]}.",
                f"Users of any Python but 3.{tag['minor']}: `import` does not find it.",
                "Build it with the package's Python; for abi3, with `py_limited_api=True`.",
            )
