"""The rules about the host: will a library load, and will its instructions run?"""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from recipe_gen.audit import libraries
from recipe_gen.audit.binaries import needs
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.finding import Finding
from recipe_gen.audit.promises import Promises
from recipe_gen.audit.rules import (
    bundling,
    calls,
    glibc,
    headers,
    pins,
    releases,
    resolving,
    windows,
)

# conda replaces its placeholder at installation.
_PORTABLE = re.compile(r"\$\{?ORIGIN|(/usr)?/lib(64)?(/|$)|.*_placehold")
_VENDORS = re.compile(r"/usr/local/cuda[^/]*/|/opt/rocm[^/]*/")  # where their installers put them


def undeclared_avx(package: Package, promises: Promises) -> Iterator[Finding]:
    depends = package.metadata.depends if package.metadata else {}
    levels = (each for name, each in depends.items() if name.endswith("x86_64-microarch-level"))
    declared = max((min(needs.series(each), default=(1,))[0] for each in levels), default=1)
    for binary in package.binaries:
        level = 4 if "AVX-512" in binary.avx else 3
        # A library that is named for its instructions is chosen by the code that loads it.
        is_chosen = re.search(r"(?i)avx|haswell|skylake|x86.64.v[34]", binary.name)
        if binary.avx and level > declared and not is_chosen:
            counts = ", ".join(f"{count} {name}" for name, count in binary.avx.items())
            yield Finding(
                binary.name,
                f"It has {counts} instructions, and never asks the processor for them.",
                f'Users whose processor is below x86-64-v{level}: "Illegal instruction".',
                "Drop -march=native (`recipe-gen exec` does), choose the code at run time, "
                f"or depend on `_x86_64-microarch-level >={level}`.",
            )


def links_libcuda(package: Package, promises: Promises) -> Iterator[Finding]:
    # With __cuda, conda installs it only where there is a driver.
    has_driver = package.metadata and "__cuda" in package.metadata.depends
    needed = {name for binary in package.binaries for name in binary.needed}
    has_modules = any(binary.is_python_module for binary in package.binaries)
    for binary in package.binaries:
        is_plugin = has_modules and not (
            binary.is_python_module
            or needed & {binary.file_name, binary.file_name.lower(), binary.linking.soname}
            or any(map(libraries.TORCH.match, binary.needed))
        )
        for name in (name for name in binary.needed if libraries.DRIVER.match(name)):
            if not (has_driver or libraries.may_be_missing(name, promises)):
                yield Finding(
                    binary.name,
                    f"It needs {name}, which only NVIDIA's driver installs.",
                    "Everyone with no driver, test runners too: it does not load."
                    + " The package's modules do not link it." * is_plugin,
                    "Drop -lcuda, and get driver functions from cudaGetDriverEntryPoint.",
                    "warning" if is_plugin else "error",
                )


def bad_rpath(package: Package, promises: Promises) -> Iterator[Finding]:
    own = libraries.file_names(package)
    for binary in package.binaries:
        cure = "Link with no such -rpath, or make it relative to $ORIGIN with patchelf."
        paths = binary.linking.rpath + binary.linking.runpath
        sought = [name for name in binary.needed if not (libraries.is_known(name) or name in own)]
        # After `import torch`, the loader has no need to search for anything.
        is_loaded_already = not sought and any(map(libraries.TORCH.match, binary.needed))
        for path in paths:
            evidence = f"Its RPATH holds {path}."
            if "stubs" in PurePosixPath(path).parts:
                affects = "Everyone who has that folder: its stubs load in place of the driver."
                yield Finding(binary.name, evidence, affects, cure)
            elif _PORTABLE.match(path) or _VENDORS.match(path):
                continue
            elif is_loaded_already:
                affects = "Anyone who has such a folder, and loads this before torch."
                yield Finding(binary.name, evidence, affects, cure, "warning")
            else:
                affects = (
                    "Everyone but the build machine: it finds no library there, or a stranger's."
                )
                yield Finding(binary.name, evidence, affects, cure)
        for name in (name for name in binary.needed if "/" in name and not _PORTABLE.match(name)):
            yield Finding(
                binary.name,
                f"It needs {name} by that very path.",
                "Everyone but the build machine: it does not load.",
                "Give that library a soname (-Wl,-soname), or link it with -L and -l.",
            )


RULES = (
    undeclared_avx,
    links_libcuda,
    bad_rpath,
    pins.unpinned_library,
    calls.unlinked_library,
    calls.no_device_link,
    releases.wrong_cuda_runtime,
    glibc.glibc_floor,
    glibc.libstdcxx_floor,
    bundling.bundled_system_library,
    headers.executable_stack,
    headers.misaligned_segment,
    headers.wrong_platform,
    headers.not_loadable,
    headers.unimportable_module,
    windows.debug_runtime,
    windows.wrong_python_dll,
    resolving.missing_library,
    resolving.undefined_symbol,
)
