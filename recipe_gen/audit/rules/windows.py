"""What stops a DLL or a .pyd from loading, whatever else is installed."""

import re
from collections.abc import Iterator

from recipe_gen.audit import libraries
from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.expectations import Expectations
from recipe_gen.audit.finding import Finding, Unchecked, short_list

_DEBUG_RUNTIME = re.compile(
    r"(ucrtbased|(vcruntime|msvcp|vcomp|concrt)\d+(_\d)?d|python3\d*t?_d)\.dll"
)
_PYTHON_DLL = re.compile(r"python3(?P<minor>\d+t?)\.dll")
_DOES_NOT_LOAD = '"DLL load failed", which names no DLL.'


def _outside_dlls(binary: Binary, package: Package) -> list[str]:
    return sorted(set(binary.needed) - libraries.file_names(package))


def debug_runtime(package: Package, expected: Expectations) -> Iterator[Finding | Unchecked]:
    windows_files = [binary for binary in package.binaries if binary.linking.is_windows]
    for binary in windows_files:
        if dlls := list(filter(_DEBUG_RUNTIME.fullmatch, _outside_dlls(binary, package))):
            yield Finding(
                binary.name,
                evidence=f"It needs {short_list(dlls)}, which only a developer's machine has.",
                affects=f"Everyone else: {_DOES_NOT_LOAD}",
                cure="Build the Release configuration, with /MD and not /MDd.",
            )
    if windows_files:
        yield Unchecked("on Windows: AVX, and the DLLs and symbols from outside the package.")


def wrong_python_dll(package: Package, expected: Expectations) -> Iterator[Finding]:
    if not package.metadata or not package.metadata.python:
        return
    python = package.metadata.python
    modules = [binary for binary in package.binaries if binary.is_python_module]
    for binary in modules:
        for dll in _outside_dlls(binary, package):
            match = _PYTHON_DLL.fullmatch(dll)
            if not match:
                continue
            minor = match["minor"]
            is_named_for_it = f".cp3{minor}-" in binary.file_name  # so no other Python imports it
            if f"3.{minor}" != python and not is_named_for_it:
                yield Finding(
                    binary.name,
                    evidence=f"It needs {dll}, but the package is for {python}.",
                    affects=f"Users of any Python but 3.{minor}: {_DOES_NOT_LOAD}",
                    cure="Build it with the package's Python. For abi3, define Py_LIMITED_API, so "
                    "that it links python3.dll.",
                )
