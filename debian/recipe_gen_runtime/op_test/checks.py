"""The checks of one native module. Each yields the problems that it finds, and prints its notes."""

from __future__ import annotations

import ctypes
import fnmatch
import importlib
import importlib.util
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..gpucode import coverage, names
from ..gpucode.coverage import Fit, Gap, KernelFault, is_amd
from ..gpucode.fatbin import MissingDecompressorError
from ..gpucode.library import Fatbin, read_fatbins

# A library that uses CUDA with no kernels of its own, or compiles them when it runs, names these.
USES_CUDA = re.compile(
    rb"lib(cuda|cudart|cu(blas|blasLt|dnn|fft|rand|solver|sparse)|nvrtc|nccl|(c10|torch)_cuda)\b"
    rb"|\b(nvcuda|(cu[a-zA-Z]+|nvrtc)64_[\d_]+|(c10|torch)_cuda)\.dll"
)


def passes_alone(only: str) -> bool:
    """Runs this command again with --only, so that no module can rely on what another loaded."""
    return subprocess.call([sys.executable, "-B", *sys.argv, "--only", only]) == 0


def _read_gpu_code(path: Path, for_amd: bool) -> list[Fatbin]:
    if not for_amd:
        return read_fatbins(path)
    # Only a recipe for ROCm carries this reader.
    bundles = importlib.import_module("..gpucode.bundle", __package__).bundles(path)
    return [Fatbin.from_targets(archs) for archs in bundles]


def _kernel_problems(path: Path, target: str, gaps: list[Gap], mixed_archs: bool) -> Iterator[str]:
    for fault in KernelFault:
        kernels = {kernel for gap in gaps if gap.kind is fault for kernel in gap.kernels}
        if not kernels:
            continue
        state = "absent" if fault is KernelFault.ABSENT else "empty"
        text = f"has kernels that are {state} in {target}: {', '.join(names.for_display(kernels))}"
        if mixed_archs or fault is KernelFault.EMPTY_BUT_UNUSED:
            print(f"Note: {path.name} {text}")
        else:
            yield f"{text}. If they are never launched there, list them as `dispatched`."


def gpu_code_problems(
    path: Path, targets: list[str], mixed_archs: bool, dispatched: Sequence[str] = ()
) -> Iterator[str]:
    for_amd = is_amd(targets[0])
    try:
        fatbins = _read_gpu_code(path, for_amd)
    except (MissingDecompressorError, ValueError) as error:
        yield f"cannot be read: {error}"
        return
    if not fatbins:
        yield "holds no GPU code: it was built for the CPU only"
    if not for_amd and any(fatbin.has_unread_code for fatbin in fatbins):
        text = "has kernels that are packed in an unknown way, and cannot be checked"
        if mixed_archs:  # only its archs are required, and those are not packed
            print(f"Note: {path.name} {text}")
        else:
            yield f"{text}. To require only its archs, declare it with `mixed-archs`."

    gaps = list(coverage.gaps(fatbins, targets, dispatched))
    if mixed_archs:
        gaps = coverage.for_mixed_archs(fatbins, gaps)
    for target in targets:
        target_gaps = [gap for gap in gaps if gap.target == target]
        poor_fits = [gap for gap in target_gaps if isinstance(gap.kind, Fit)]
        if poor_fits:
            count = len(fatbins) if mixed_archs else len(poor_fits)
            yield f"lacks {target} in {count} of its {len(fatbins)} fatbins"
        yield from _kernel_problems(path, target, target_gaps, mixed_archs)


def _load(path: Path, import_name: str | None) -> object:
    if import_name is None:
        return ctypes.CDLL(str(path))  # as torch.ops.load_library does
    spec = importlib.util.spec_from_file_location(import_name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[import_name] = module
    spec.loader.exec_module(module)
    return module


def _finds_dll(name: str, user: Path) -> bool:
    try:
        if not user.with_name(name).is_file():
            ctypes.CDLL(name)
    except OSError:
        return False
    return True


def _absent_libraries(path: Path, error: Exception) -> list[str]:
    if sys.platform != "win32":
        return re.findall(r"([^\s/]+): cannot open shared object file", str(error))
    # Windows does not say which DLL it missed.
    needed = importlib.import_module("..gpucode.pe", __package__).needed_dlls(path)
    return [name.lower() for name in needed if not _finds_dll(name, path)]


def _problems_after_failed_load(
    path: Path, error: Exception, functions: Sequence[str], optional_libraries: Sequence[str]
) -> Iterator[str]:
    """If only an optional library is absent, the file is searched for its functions' names."""
    absent = _absent_libraries(path, error)
    patterns = [Path(pattern).name for pattern in optional_libraries]
    required = [name for name in absent if not any(fnmatch.fnmatch(name, p) for p in patterns)]
    if required or not absent:
        problem = f"does not load: {error}"
        unmentioned = [name for name in required if name not in str(error)]
        if unmentioned:
            problem += f" It needs {', '.join(unmentioned)}."
        yield problem
        return
    print(f"{path.name} needs {absent[0]}, so it was not loaded, only searched for its names.")
    content = path.read_bytes() if functions else b""
    for function in functions:
        if function.rpartition("::")[2].encode() not in content:
            yield f"has no function {function}"


def _has_function(loaded: object, function: str) -> bool:
    """A name like ns::op is an op that the library registers with torch."""
    namespace, _, name = function.rpartition("::")
    owner = getattr(importlib.import_module("torch").ops, namespace) if namespace else loaded
    return callable(getattr(owner, name, None))


def loading_problems(
    path: Path,
    *,
    import_name: str | None,
    links_torch: bool,
    optional_libraries: Sequence[str],
    functions: Sequence[str] = (),
    preload: Sequence[Path] = (),
) -> Iterator[str]:
    """Imports the file, or with no `import_name` opens it as a library, and finds its functions."""
    try:
        if links_torch or any("::" in function for function in functions):
            importlib.import_module("torch")
        for library in preload:
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        loaded = _load(path, import_name)
    except (ImportError, OSError) as error:
        yield from _problems_after_failed_load(path, error, functions, optional_libraries)
        return
    for function in functions:
        if not _has_function(loaded, function):
            yield f"has no function {function}"
