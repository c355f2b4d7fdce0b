"""What this installation was built for, and what to install when that is not enough."""

import functools
import importlib
import json
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

GPU_BACKEND = "rocm" if torch.version.hip else "cuda"  # torch calls both kinds of GPU "cuda"

# What a runtime says when a module holds no code that the GPU and its driver can load.
NOT_COVERED = (
    "cudaErrorNoKernelImageForDevice",
    "cudaErrorInvalidDeviceFunction",
    "cudaErrorUnsupportedPtxVersion",
    "cudaErrorJitCompilationDisabled",
    "cudaErrorJitCompilerNotFound",
    "cudaErrorInsufficientDriver",
    "hipErrorNoBinaryForGpu",
    "hipErrorInvalidDeviceFunction",
)


@functools.cache
def record() -> dict[str, Any]:
    """What op_builder wrote down: the backend, toolkit and archs, and each library's flags."""
    path = Path(__file__).parents[1] / "_build.json"
    if not path.is_file():
        raise RuntimeError(f"{path.parent} holds no compiled kernels. Run `pip install ./dsops`.")
    return dict(json.loads(path.read_text(encoding="utf-8")))


def load(backend: str) -> ModuleType:
    try:
        return importlib.import_module(f"dsops._{backend}")
    except ImportError as error:
        raise RuntimeError(f"dsops._{backend} does not load ({error}). Reinstall dsops.") from error


def arch_of(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    if GPU_BACKEND == "rocm":
        return str(getattr(gpu, "gcnArchName", "gfxNNN")).partition(":")[0]  # torch 2.1 on
    return f"{gpu.major}.{gpu.minor}"


def _cure(arch: str, error: str) -> str:
    if arch.startswith("gfx"):
        return (
            f"Build it from source: `DSOPS_BACKEND=rocm AMDGPU_TARGETS={arch} pip install ./dsops`"
        )
    source = f'DSOPS_BACKEND=cuda TORCH_CUDA_ARCH_LIST="{arch}" pip install ./dsops'
    if float(arch) < 6:
        return f"Build it from source: `{source}`"
    # CUDA 13 dropped everything before Turing, and needs a newer driver than CUDA 12 does.
    needs_12 = float(arch) < 7.5 or error.startswith("cudaErrorInsufficientDriver")
    package = f'conda install "dsops=*={"cuda12" if needs_12 else "cuda"}*"'
    return f"Install `{package}`, or build it from source: `{source}`"


def advice(gpu: str, arch: str, error: str = "") -> str:
    """Says that this build cannot serve a GPU, and which one can."""
    built = record()
    has = f"{built['toolkit']}, archs {';'.join(built['archs'])}" if built["archs"] else "CPU only"
    cause = f" [{error}]" if error else ""
    return (
        f"This dsops build ({has}) cannot run on {gpu} (arch {arch}){cause}. {_cure(arch, error)}"
    )


def not_covered(index: int, error: str = "") -> RuntimeError:
    return RuntimeError(advice(torch.cuda.get_device_name(index), arch_of(index), error))
