"""What stops a DLL or a .pyd from loading, whatever else is installed."""

import re
from collections.abc import Iterator

from recipe_gen.audit import libraries
from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.finding import Finding, Unchecked, some
from recipe_gen.audit.promises import Promises

_DEBUG_RUNTIME = re.compile(
    r"(ucrtbased|(vcruntime|msvcp|vcomp|concrt)\d+(_\d)?d|python3\d*t?_d)\.dll"
)
_PYTHON = re.compile(r"python3(\d+t?)\.dll")
_DOES_NOT_LOAD = '"DLL load failed", which names no DLL.'


def _outside(binary: Binary, package: Package) -> list[str]:
    return sorted(set(binary.needed) - libraries.file_names(package))


def debug_runtime(package: Package, promises: Promises) -> Iterator[Finding | Unchecked]:
    own = [binary for binary in package.binaries if binary.linking.is_windows]
    for binary in own:
        if names := list(filter(_DEBUG_RUNTIME.fullmatch, _outside(binary, package))):
            yield Finding(
                binary.name,
                f"It needs {some(names)}, which only a developer's machine has.",
                f"Everyone else: {_DOES_NOT_LOAD}",
                "Build the Release configuration, with /MD and not /MDd.",
            )
    if own:
        yield Unchecked("on Windows: AVX, and the DLLs and symbols from outside the package.")


def wrong_python_dll(package: Package, promises: Promises) -> Iterator[Finding]:
    python = package.metadata.python if package.metadata else ""
    for binary in (binary for binary in package.binaries if binary.is_python_module and python):
        linked = filter(None, map(_PYTHON.fullmatch, _outside(binary, package)))
        for dll in (dll for dll in linked if f"3.{dll[1]}" != python):
            if f".cp3{dll[1]}-" not in binary.file_name:  # no other Python would import that
                yield Finding(
                    binary.name,
                    f"It needs {dll[0]}, but the package is for {python}.",
                    f"Users of any Python but 3.{dll[1]}: {_DOES_NOT_LOAD}",
                    "Build it with the package's Python. For abi3, define Py_LIMITED_API, so that "
                    "it links python3.dll.",
                )
