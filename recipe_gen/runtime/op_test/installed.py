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
import subprocess
import sys
from pathlib import Path

from ..archs import Arch
from ..gpucode import coverage, units
from ..gpucode.fatbin import MissingDecompressorError
from .checks import USES_CUDA, missing_code, missing_functions
from .expectations import record_path

_DRIVER = ("libcuda.so*", "libnvidia-*")  # which a runner lacks


def installed(packages: list[str]) -> tuple[list[Path], list[str]]:
    """Their files, and patterns for the libraries of packages that they can do without."""
    files, optional = set(), []
    for path in Path(sys.prefix, "conda-meta").glob("*.json"):
        if path.stem.rsplit("-", 2)[0] in packages:
            record = json.loads(path.read_text(encoding="utf-8"))
            files |= {Path(sys.prefix, name).resolve() for name in record["files"]}
            names = (re.split("[ <>=]", spec)[0] for spec in record.get("constrains", []))
            optional += [f"lib{re.sub('^(lib|cuda-)', '', name)}*" for name in names]
    return sorted(filter(Path.is_file, files)), optional


def _is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6) == b"\x7fELF\x02\x01"


def _holds(path: Path, pattern: bytes) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return bool(re.search(pattern, content))


def _from_its_floor(path: Path, targets: list[str]) -> list[str]:
    """A library may be for newer GPUs only, or with nothing but targets like 90a for some alone."""
    found = {Arch.named(target) for unit in units.read(path) for target in unit.targets}
    if all(arch.suffix for arch in found):
        return []
    return [target for target in targets if Arch.named(target) >= min(found).plain]


def check(path: Path, targets: list[str], optional: list[str]) -> int:
    stem, within = path.name.partition(".")[0], str(path.parent).partition("/site-packages")[2]
    is_module = _holds(path, re.escape(f"PyInit_{stem}\0".encode()))
    name = f"{within.replace('/', '.')}.{stem}".lstrip(".") if is_module else None
    own, links_torch = _from_its_floor(path, targets), _holds(path, rb"lib(c10|torch\w*)\.so\0")
    problems = list(missing_code(path, own, mixed=True)) if own else []
    problems += missing_functions(path, name, [], links_torch, [*_DRIVER, *optional])
    lines = [f"FAILED {path.name} {problem}" for problem in problems] or [f"ok {path.name}"]
    print(*lines, sep="\n")
    return int(bool(problems))


def _require_gpu_code(binaries: list[Path], targets: list[str]) -> None:
    try:
        code = [unit for path in binaries for unit in units.read(path)]
    except MissingDecompressorError as error:
        sys.exit(f"FAILED: {error}")
    if not code and (targets or not any(_holds(path, USES_CUDA.pattern) for path in binaries)):
        sys.exit(f"FAILED: none of the {len(binaries)} binaries holds GPU code, in a CUDA build.")
    offers = {target: {coverage.offer(unit, target)[0] for unit in code} for target in targets}
    if nowhere := [target for target in targets if coverage.EXACT not in offers[target]]:
        sys.exit(f"FAILED: no binary holds {' '.join(nowhere)}, which the recipe asked for.")
    print(f"Examined {len(binaries)} binaries, with {len(code)} fatbins.")
    print("Archs:", *targets or ["not checked, as no list was recorded."], flush=True)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("packages", nargs="+")
    parser.add_argument("--skip", action="append", default=[], metavar="FILE_NAME_PATTERN")
    parser.add_argument("--only", type=Path, help="check one library, in this process")
    args = parser.parse_args(arguments)
    files, optional = installed(args.packages)
    records = (path for path in files if path.match(record_path("*")))
    targets = next((path.read_text(encoding="utf-8").split() for path in records), [])
    if args.only:
        return check(args.only, targets, optional)

    binaries = list(filter(_is_elf, files))
    _require_gpu_code(binaries, targets)
    libraries = [path for path in binaries if re.search(r"\.so[.\d]*$", path.name)]
    kept = [path for path in libraries if not any(fnmatch.fnmatch(path.name, s) for s in args.skip)]
    if libraries and not kept:
        sys.exit("FAILED: --skip leaves out every library, so none was examined.")
    again = [sys.executable, "-B", *sys.argv, "--only"]
    failed = [path for path in kept if subprocess.call([*again, str(path)])]
    print(f"{len(kept) - len(failed)} of {len(kept)} libraries are sound.")
    if failed:
        print("For one that is meant to be so, add --skip and its file name to this command.")
    return int(bool(failed))
