"""The checks of one native module. Each gives the problems that it finds."""

from __future__ import annotations

import ctypes
import fnmatch
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..gpucode import coverage, names, units
from ..gpucode.coverage import ABSENT, DOUBTFUL, EMPTIED, OFFERS
from ..gpucode.fatbin import MissingDecompressorError

# What a library names that has no kernels of its own, or compiles them when it runs.
USES_CUDA = re.compile(
    rb"lib(cuda|cudart|cu(blas|blasLt|dnn|fft|rand|solver|sparse)|nvrtc|nccl|(c10|torch)_cuda)\b"
    rb"|\b(nvcuda|(cu[a-zA-Z]+|nvrtc)64_[\d_]+|(c10|torch)_cuda)\.dll"
)


def gpu_code(path: Path, targets: Sequence[str]) -> list[units.Unit]:
    if targets and targets[0].startswith("gfx"):  # only a recipe for those carries their reader
        bundles = importlib.import_module("..gpucode.bundle", __package__).bundles(path)
        return [units.Unit(dict.fromkeys(archs)) for archs in bundles]
    return units.read(path)


def missing_code(
    path: Path, targets: list[str], mixed: bool, dispatched: Sequence[str] = ()
) -> Iterator[str]:
    try:
        found = gpu_code(path, targets)
    except (MissingDecompressorError, ValueError) as error:
        yield f"cannot be read: {error}"
        return
    if not found:
        yield "holds no GPU code: it was built for the CPU only"
    if not targets[0].startswith("gfx") and any(None in unit.images.values() for unit in found):
        text = "has kernels that are packed in an unknown way, and cannot be checked"
        if mixed:  # only its archs are required, and those are not packed
            print(f"Note: {path.name} {text}")
        else:
            yield f"{text}. To require only its archs, declare it with `mixed-archs`."
    gaps = list(coverage.gaps(found, targets, dispatched))
    gaps = coverage.together(found, gaps) if mixed else gaps
    for target in targets:
        own = [gap for gap in gaps if gap.target == target]
        if short := [gap for gap in own if gap.kind in OFFERS]:
            count = len(found) if mixed else len(short)
            yield f"lacks {target} in {count} of its {len(found)} fatbins"
        for kind in (ABSENT, EMPTIED, DOUBTFUL):
            if kernels := {kernel for gap in own if gap.kind == kind for kernel in gap.kernels}:
                state = "absent" if kind == ABSENT else "empty"
                text = (
                    f"has kernels that are {state} in {target}: {', '.join(names.shown(kernels))}"
                )
                if mixed or kind == DOUBTFUL:
                    print(f"Note: {path.name} {text}")
                else:
                    yield f"{text}. If they are never launched there, list them as `dispatched`."


def _load(path: Path, name: str | None) -> Any:
    if name is None:
        return ctypes.CDLL(str(path))  # as torch.ops.load_library does
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _absent_libraries(path: Path, error: Exception) -> list[str]:
    if sys.platform != "win32":
        return re.findall(r"([^\s/]+): cannot open shared object file", str(error))

    def is_found(name: str) -> bool:
        try:
            return path.with_name(name).is_file() or bool(ctypes.CDLL(name))
        except OSError:
            return False

    # Windows does not say which DLL it missed.
    needed = importlib.import_module("..gpucode.pe", __package__).needed(path)
    return [name.lower() for name in needed if not is_found(name)]


def missing_functions(
    path: Path,
    name: str | None,
    functions: list[str],
    links_torch: bool,
    excused: Sequence[str],
    first: Sequence[Path] = (),
) -> Iterator[str]:
    """Imports the file as `name`, or else opens it as a library. `excused` ones may be absent."""
    try:
        if links_torch or any("::" in function for function in functions):
            importlib.import_module("torch")
        for other in first:
            ctypes.CDLL(str(other), ctypes.RTLD_GLOBAL)
        loaded = _load(path, name)
    except (ImportError, OSError) as error:
        absent, patterns = _absent_libraries(path, error), [Path(e).name for e in excused]
        unexcused = [n for n in absent if not any(fnmatch.fnmatch(n, p) for p in patterns)]
        if unexcused or not absent:
            unsaid = ", ".join(name for name in unexcused if name not in str(error))
            needs = f" It needs {unsaid}." if unsaid else ""
            yield f"does not load: {error}{needs}"
            return
        print(f"{path.name} needs {absent[0]}, so it was not loaded, only searched for its names.")
        content = path.read_bytes() if functions else b""
        absent_names = (f for f in functions if f.rpartition("::")[2].encode() not in content)
        yield from (f"has no function {function}" for function in absent_names)
        return
    for function in functions:
        namespace, _, attribute = function.rpartition("::")
        owner = getattr(importlib.import_module("torch").ops, namespace) if namespace else loaded
        if not callable(getattr(owner, attribute, None)):
            yield f"has no function {function}"
