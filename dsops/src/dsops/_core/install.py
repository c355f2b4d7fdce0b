"""What this installation was built for, and what to install when that is not enough."""

import dataclasses
import functools
import importlib
import json
import os
from pathlib import Path
from types import ModuleType

import torch

GPU_BACKEND = "rocm" if torch.version.hip else "cuda"  # torch calls both kinds of GPU "cuda"

# What a runtime reports when a library holds no code that the GPU and its driver can load.
NOT_COVERED_ERRORS = (
    "cudaErrorNoKernelImageForDevice",
    "cudaErrorInvalidDeviceFunction",
    "cudaErrorUnsupportedPtxVersion",
    "cudaErrorJitCompilationDisabled",
    "cudaErrorJitCompilerNotFound",
    "cudaErrorInsufficientDriver",
    "hipErrorNoBinaryForGpu",
    "hipErrorInvalidDeviceFunction",
)


@dataclasses.dataclass(frozen=True)
class Library:
    flags: tuple[str, ...]
    quantizer_flag: str  # added for the quantizer's sources


@dataclasses.dataclass(frozen=True)
class BuildRecord:
    """The contents of _build.json, which op_builder writes."""

    backend: str
    toolkit: str | None
    archs: tuple[str, ...]
    has_hopper_kernels: bool
    libraries: dict[str, Library]  # by backend


@functools.cache
def build_record() -> BuildRecord:
    package = Path(__file__).parents[1]
    path = package / "_build.json"
    if not path.is_file():
        raise RuntimeError(f"{package} holds no compiled kernels. Run `pip install ./dsops`.")
    stored = json.loads(path.read_text(encoding="utf-8"))
    libraries = {
        backend: Library(tuple(library["flags"]), library["quantizer"])
        for backend, library in stored["libraries"].items()
    }
    archs, has_hopper_kernels = tuple(stored["archs"]), stored["has_hopper_kernels"]
    return BuildRecord(stored["backend"], stored["toolkit"], archs, has_hopper_kernels, libraries)


def import_shim(backend: str) -> ModuleType:
    """The extension module that binds a backend's libdsops."""
    try:
        return importlib.import_module(f"dsops._{backend}")
    except ImportError as error:
        raise RuntimeError(f"dsops._{backend} does not load ({error}). Reinstall dsops.") from error


@functools.cache
def uses_hopper_kernels(gpu: int) -> bool:
    """Whether libdsops, which decides in the same way, will use them on this GPU."""
    if not build_record().has_hopper_kernels or os.environ.get("DSOPS_PORTABLE_KERNELS") == "1":
        return False
    return gpu_arch(gpu) == "9.0"


def gpu_arch(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    if GPU_BACKEND == "rocm":
        return str(getattr(gpu, "gcnArchName", "gfxNNN")).partition(":")[0]  # torch 2.1 on
    return f"{gpu.major}.{gpu.minor}"


def _how_to_install(arch: str, error: str) -> str:
    if arch.startswith("gfx"):
        from_source = f"DSOPS_BACKEND=rocm AMDGPU_TARGETS={arch} pip install ./dsops"
        return f"Build it from source: `{from_source}`"
    from_source = f'DSOPS_BACKEND=cuda TORCH_CUDA_ARCH_LIST="{arch}" pip install ./dsops'
    if float(arch) < 6:
        return f"Build it from source: `{from_source}`"
    # CUDA 13 dropped everything before Turing, and needs a newer driver than CUDA 12 does.
    needs_cuda_12 = float(arch) < 7.5 or error.startswith("cudaErrorInsufficientDriver")
    build = "cuda12" if needs_cuda_12 else "cuda"
    return f'Install `conda install "dsops=*={build}*"`, or build it from source: `{from_source}`'


def not_covered_message(gpu_name: str, arch: str, error: str = "") -> str:
    """Says that this build cannot run on a GPU, and which build can."""
    record = build_record()
    build = f"{record.toolkit}, archs {';'.join(record.archs)}" if record.archs else "CPU only"
    cause = f" [{error}]" if error else ""
    problem = f"This dsops build ({build}) cannot run on {gpu_name} (arch {arch}){cause}."
    return f"{problem} {_how_to_install(arch, error)}"


def not_covered_error(index: int, error: str = "") -> RuntimeError:
    gpu_name = torch.cuda.get_device_name(index)
    return RuntimeError(not_covered_message(gpu_name, gpu_arch(index), error))
