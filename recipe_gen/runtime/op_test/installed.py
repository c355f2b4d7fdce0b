"""`test-installed PACKAGE...` is the op test for a recipe that declares no modules.

It takes every binary of those conda packages. Together they must hold the arch list that the build
recorded, each library must hold that list from its own oldest arch on, and each must load.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import mmap
import re
import sys
from pathlib import Path

from ..archs import Arch
from ..gpucode import coverage
from ..gpucode.fatbin import ELF64_MAGIC, MissingDecompressorError
from ..gpucode.library import Fatbin, read_fatbins
from . import checks
from .expectations import record_path

_DRIVER_LIBRARIES = ("libcuda.so*", "libnvidia-*")  # which a test runner lacks
_LIBRARY_NAME = re.compile(r"\.so[.\d]*$")
_LINKS_TORCH = rb"lib(c10|torch\w*)\.so\0"


def _library_pattern(spec: str) -> str:
    """The libraries of a conda package: "cuda-nvrtc >=12" has libnvrtc*."""
    package = re.split("[ <>=]", spec)[0]
    return f"lib{re.sub('^(lib|cuda-)', '', package)}*"


def _read_conda_records(packages: list[str]) -> tuple[list[Path], list[str]]:
    """The packages' files, and patterns for the libraries that they can do without."""
    files: set[Path] = set()
    optional_libraries = list(_DRIVER_LIBRARIES)
    for path in Path(sys.prefix, "conda-meta").glob("*.json"):
        name = path.stem.rsplit("-", 2)[0]
        if name in packages:
            record = json.loads(path.read_text(encoding="utf-8"))
            files.update(Path(sys.prefix, file).resolve() for file in record["files"])
            optional_libraries += map(_library_pattern, record.get("constrains", []))
    return sorted(filter(Path.is_file, files)), optional_libraries


def _recorded_targets(files: list[Path]) -> list[str]:
    for path in files:
        if path.match(record_path("*")):
            return path.read_text(encoding="utf-8").split()
    return []


def _is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(ELF64_MAGIC)) == ELF64_MAGIC


def _contains(path: Path, pattern: bytes) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return bool(re.search(pattern, content))


def _required_targets(path: Path, targets: list[str]) -> list[str]:
    """Those from the library's oldest arch on. None, if it has only code like sm_90a."""
    archs = {Arch.named(target) for fatbin in read_fatbins(path) for target in fatbin.targets}
    if all(arch.suffix for arch in archs):
        return []
    oldest = min(archs).plain
    return [target for target in targets if Arch.named(target) >= oldest]


def _import_name(path: Path) -> str | None:
    """None for a library that is no Python module."""
    stem = path.name.partition(".")[0]
    if not _contains(path, re.escape(f"PyInit_{stem}\0".encode())):
        return None
    package = str(path.parent).partition("/site-packages")[2].replace("/", ".")
    return f"{package}.{stem}".lstrip(".")


def _check_library(path: Path, targets: list[str], optional_libraries: list[str]) -> int:
    problems: list[str] = []
    if required := _required_targets(path, targets):
        problems += checks.gpu_code_problems(path, required, mixed_archs=True)
    problems += checks.loading_problems(
        path,
        import_name=_import_name(path),
        links_torch=_contains(path, _LINKS_TORCH),
        optional_libraries=optional_libraries,
    )
    for problem in problems:
        print(f"FAILED {path.name} {problem}")
    if problems:
        return 1
    print(f"ok {path.name}")
    return 0


def _has_exact_code(fatbins: list[Fatbin], target: str) -> bool:
    return any(coverage.select(fatbin, target).fit is coverage.Fit.EXACT for fatbin in fatbins)


def _require_gpu_code(binaries: list[Path], targets: list[str]) -> None:
    try:
        fatbins = [fatbin for path in binaries for fatbin in read_fatbins(path)]
    except MissingDecompressorError as error:
        sys.exit(f"FAILED: {error}")
    if not fatbins:
        # With no arch list, it is enough that a binary calls one of CUDA's libraries.
        calls_cuda = any(_contains(path, checks.USES_CUDA.pattern) for path in binaries)
        if targets or not calls_cuda:
            count = len(binaries)
            sys.exit(f"FAILED: none of the {count} binaries holds GPU code, in a CUDA build.")
    missing = [target for target in targets if not _has_exact_code(fatbins, target)]
    if missing:
        sys.exit(f"FAILED: no binary holds {' '.join(missing)}, which the recipe asked for.")
    print(f"Examined {len(binaries)} binaries, with {len(fatbins)} fatbins.")
    print("Archs:", " ".join(targets) or "not checked, as no list was recorded.", flush=True)


def _check_libraries(binaries: list[Path], skip: list[str]) -> int:
    libraries = [path for path in binaries if _LIBRARY_NAME.search(path.name)]
    kept = [path for path in libraries if not any(fnmatch.fnmatch(path.name, p) for p in skip)]
    if libraries and not kept:
        sys.exit("FAILED: --skip leaves out every library, so none was examined.")
    failed = [path for path in kept if not checks.passes_alone(str(path))]
    print(f"{len(kept) - len(failed)} of {len(kept)} libraries are sound.")
    if failed:
        print("For one that is meant to be so, add --skip and its file name to this command.")
        return 1
    return 0


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("packages", nargs="+")
    parser.add_argument("--skip", action="append", default=[], metavar="FILE_NAME_PATTERN")
    parser.add_argument("--only", type=Path, help="check one library, in this process")
    args = parser.parse_args(arguments)

    files, optional_libraries = _read_conda_records(args.packages)
    targets = _recorded_targets(files)
    if args.only:
        return _check_library(args.only, targets, optional_libraries)
    binaries = list(filter(_is_elf, files))
    _require_gpu_code(binaries, targets)
    return _check_libraries(binaries, args.skip)
