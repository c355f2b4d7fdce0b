"""What `compilers` and `gpu_probes` do in a build for AMD GPUs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..archs import Arch
from ..cmdline.calls import Option, option, values, without
from ..cmdline.flags import Rewrite
from .environment import find_program
from .files import mirror
from .settings import Settings
from .shims import write_compiler_shim, write_shim
from .summary import note

_ARCH_FLAGS = ("--offload-arch", "--amdgpu-target", "--cuda-gpu-arch")
# The programs that list the GPUs, and what each prints for one.
_PROGRAMS = {
    "rocminfo": "  Name:                    {}\n  Device Type:             GPU",
    "rocm_agent_enumerator": "{}",
    "amdgpu-arch": "{}",
    "offload-arch": "{}",
}


def find_hipcc(env: Mapping[str, str]) -> str | None:
    in_homes = [f"{env[name]}/bin/hipcc" for name in ("ROCM_HOME", "ROCM_PATH") if env.get(name)]
    return find_program([*in_homes, "hipcc", "/opt/rocm/bin/hipcc"], env)


def wrap_hipcc(folder: Path, env: dict[str, str]) -> dict[str, str]:
    """Torch calls $ROCM_HOME/bin/hipcc, so it gets a copy of ROCm that differs only there.

    Returns the real path that the copy stands for.
    """
    hipcc = find_hipcc(env)
    if hipcc is None:
        raise SystemExit("error: there is no hipcc on PATH or in ROCM_PATH")
    rocm, copy = Path(hipcc).resolve().parent.parent, folder / "rocm"
    mirror(rocm, copy, lambda name: name != "bin")
    mirror(rocm / "bin", copy / "bin", lambda name: name not in ("hipcc", *_PROGRAMS))
    for bin_folder in (copy / "bin", folder / "bin"):
        write_compiler_shim(bin_folder / "hipcc", "hipcc", [hipcc])
    env["ROCM_HOME"] = env["ROCM_PATH"] = str(copy)
    return {str(copy): str(rocm)}


def force_archs(call: list[Option], kind: str, requested: Sequence[str]) -> Rewrite:
    """Rewrites every call of hipcc, and of a clang that is compiling for a GPU."""
    project_archs = sorted(set(values(call, *_ARCH_FLAGS)))
    if kind != "hipcc" and not project_archs and "hip" not in values(call, "-x"):
        return Rewrite(call, [])
    changes = []
    if project_archs != sorted(requested):
        changes.append(f"archs: {' '.join(project_archs) or 'none'} -> {' '.join(requested)}")
    arch_flags = [option("--offload-arch", arch) for arch in requested]
    return Rewrite(arch_flags + without(call, *_ARCH_FLAGS), changes)


def prepare_probes(folder: Path, env: dict[str, str]) -> None:
    env["HIP_VISIBLE_DEVICES"] = env["ROCR_VISIBLE_DEVICES"] = ""
    for name in _PROGRAMS:
        for bin_folder in (folder / "rocm" / "bin", folder / "bin"):
            write_shim(bin_folder / name, "toolchain.rocm:answer_program", name)


def answer_program(name: str, *_: str) -> int:
    """The shim for each of `_PROGRAMS` calls this. It lists one GPU of each arch."""
    note(f"answered {name}")
    for arch in Settings.in_force().amd_archs:
        print(_PROGRAMS[name].format(arch.partition(":")[0]))
    return 0


def capability(amd_arch: str) -> Arch:
    """The compute capability that torch reports for an arch such as gfx90a."""
    major, minor = re.findall(r"gfx(1\d|\d)-?(\d?)", amd_arch)[0]
    return Arch(int(major), int(minor or 0))
