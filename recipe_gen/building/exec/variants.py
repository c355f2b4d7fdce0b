"""The variant to build: the installed compiler's release, and the archs that were asked for."""

import importlib.metadata
import os
import re
import subprocess

from recipe_gen.errors import InputError
from recipe_gen.model import archs, matrix, targets, toolkits
from recipe_gen.model.manifest import Floors
from recipe_gen.model.toolkits import Toolkit, Torch
from recipe_gen.model.variant import Variant
from recipe_gen.runtime.toolchain.compilers import find_nvcc
from recipe_gen.runtime.toolchain.rocm import find_hipcc

_PLATFORM = "linux-aarch64" if os.uname().machine == "aarch64" else "linux-64"


def _output(command: list[str], **variables: str) -> str:
    env = os.environ | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False).stdout


def _installed_toolkit(required_release: str | None) -> Toolkit:
    required = None if required_release is None else toolkits.toolkit(required_release)
    nvcc = find_nvcc(os.environ)
    if nvcc is None:
        raise InputError("no nvcc was found. Put the CUDA toolkit's bin on PATH, or set CUDA_HOME.")
    match = re.search(r"release (\d+\.\d+)", _output([nvcc, "--version"]))
    if not match:
        raise InputError(f"{nvcc} --version names no CUDA release. Point CUDA_HOME at a toolkit.")
    release = match[1]
    if required and release != required.version:
        raise InputError(
            f"{nvcc} is CUDA {release}, not {required.version}. "
            f"Point CUDA_HOME at a {required.version} toolkit, or pass --cuda {release}."
        )
    return toolkits.toolkit(release)


def _torch(release: str | None, python_path: list[str]) -> Torch | None:
    """That release, or else the one that is installed."""
    if release is not None:
        return toolkits.torch(release)
    for installed in importlib.metadata.distributions(name="torch", path=python_path):
        return toolkits.torch(".".join(installed.version.split(".")[:2]))
    return None


def for_cuda(
    cuda: str | None,
    arch_list: str | None,
    torch: str | None,
    floors: Floors,
    python_path: list[str],
) -> Variant:
    toolkit = _installed_toolkit(cuda)
    matrix.check_floor("CUDA", toolkit.version, floors.cuda)
    limits = targets.Limits(
        toolkit, _PLATFORM, _torch(torch, python_path), matrix.arch_floor(floors)
    )
    requested = None if arch_list is None else archs.parse(arch_list)
    return Variant(_PLATFORM, toolkit.pinning, toolkit, targets.choose(limits, requested))


def for_rocm(rocm: str, arch_list: str) -> Variant:
    amd_archs = archs.parse_amd(arch_list)
    required = toolkits.short(rocm, "ROCm")
    hipcc = find_hipcc(os.environ)
    if hipcc is None:
        raise InputError("no hipcc was found. Put ROCm's bin on PATH, or set ROCM_PATH.")
    # With no arch, hipcc would ask the machine for one.
    banner = _output([hipcc, f"--offload-arch={amd_archs[0]}", "--version"], HIP_PLATFORM="amd")
    match = re.search(r"HIP version: (\d+\.\d+)", banner)
    if not match:
        raise InputError(f"{hipcc} --version names no ROCm release. Point ROCM_PATH at one.")
    release = match[1]
    if release != required:
        raise InputError(
            f"{hipcc} is ROCm {release}, not {required}. "
            f"Point ROCM_PATH at ROCm {required}, or pass --rocm {release}."
        )
    return Variant(_PLATFORM, toolkits.cpu_pinning(), amd_archs=amd_archs)
