"""Whether a library's search path leads anywhere that only the build machine has."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from recipe_gen.audit import libraries
from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.expectations import Expectations
from recipe_gen.audit.finding import Finding, Severity

# conda replaces its placeholder at installation.
_PORTABLE = re.compile(r"\$\{?ORIGIN|(/usr)?/lib(64)?(/|$)|.*_placehold")
_VENDOR_FOLDERS = re.compile(r"/usr/local/cuda[^/]*/|/opt/rocm[^/]*/")  # as their installers use


def _is_satisfied_by_torch(binary: Binary, package_files: set[str]) -> bool:
    """Whether the loader has nothing to search for after `import torch`."""
    is_all_known = all(libraries.is_well_known(n) or n in package_files for n in binary.needed)
    return is_all_known and libraries.links_torch(binary)


def _check_folder(binary: Binary, folder: str, package_files: set[str]) -> Finding | None:
    severity: Severity = "error"
    if "stubs" in PurePosixPath(folder).parts:
        affects = "Everyone who has that folder: its stubs load in place of the driver."
    elif _PORTABLE.match(folder) or _VENDOR_FOLDERS.match(folder):
        return None
    elif _is_satisfied_by_torch(binary, package_files):
        affects = "Anyone who has such a folder, and loads this before torch."
        severity = "warning"
    else:
        affects = "Everyone but the build machine: it finds no library there, or a stranger's."
    return Finding(
        binary.name,
        evidence=f"Its RPATH holds {folder}.",
        affects=affects,
        cure="Link with no such -rpath, or make it relative to $ORIGIN with patchelf.",
        severity=severity,
    )


def bad_rpath(package: Package, expected: Expectations) -> Iterator[Finding]:
    package_files = libraries.file_names(package)
    for binary in package.binaries:
        for folder in binary.linking.rpath + binary.linking.runpath:
            if finding := _check_folder(binary, folder, package_files):
                yield finding
        for name in binary.needed:
            if "/" in name and not _PORTABLE.match(name):
                yield Finding(
                    binary.name,
                    evidence=f"It needs {name} by that very path.",
                    affects="Everyone but the build machine: it does not load.",
                    cure="Give that library a soname (-Wl,-soname), or link it with -L and -l.",
                )
