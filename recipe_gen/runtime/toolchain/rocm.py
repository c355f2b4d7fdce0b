"""What `compilers` and `gpu_probes` do in a build for AMD GPUs."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..cmdline.calls import Option, option, values, without
from .context import mirror, note, script, settings

_ARCH_FLAGS = ("--offload-arch", "--amdgpu-target", "--cuda-gpu-arch")


def find_hipcc(env: Mapping[str, str]) -> str | None:
    homes = [f"{env[name]}/bin/hipcc" for name in ("ROCM_HOME", "ROCM_PATH") if env.get(name)]
    names = [*homes, "hipcc", "/opt/rocm/bin/hipcc"]
    found = next(filter(None, (shutil.which(name, path=env.get("PATH")) for name in names)), None)
    return found and os.path.abspath(found)


def wrap_compiler(folder: Path, env: dict[str, str]) -> dict[str, str]:
    """Gives what our folder stands for."""
    hipcc = find_hipcc(env)
    if hipcc is None:
        raise SystemExit("error: there is no hipcc on PATH or in ROCM_PATH")
    # Torch calls $ROCM_HOME/bin/hipcc, so it gets a ROCm that differs only there.
    home = Path(hipcc).resolve().parent.parent
    mirror(home, folder / "rocm", lambda name: name != "bin")
    mirror(home / "bin", folder / "rocm" / "bin", lambda name: name not in ("hipcc", *_ANSWERS))
    for place in (folder / "rocm" / "bin", folder / "bin"):
        script(place / "hipcc", "toolchain.wrapper", "hipcc", json.dumps([hipcc]))
    env["ROCM_HOME"] = env["ROCM_PATH"] = str(folder / "rocm")
    return {str(folder / "rocm"): str(home)}


def archs(call: list[Option], kind: str, wanted: Sequence[str]) -> tuple[list[Option], list[str]]:
    """Rewrites every call of hipcc, and of a clang that is compiling for a GPU."""
    theirs = sorted(set(values(call, *_ARCH_FLAGS)))
    if kind != "hipcc" and not theirs and "hip" not in values(call, "-x"):
        return call, []
    ours = [option("--offload-arch", arch) for arch in wanted]
    change = f"archs: {' '.join(theirs) or 'none'} -> {' '.join(wanted)}"
    return ours + without(call, *_ARCH_FLAGS), [change] * (theirs != sorted(wanted))


# What each program prints for a GPU.
_ANSWERS = {
    "rocminfo": "  Name:                    {}\n  Device Type:             GPU",
    "rocm_agent_enumerator": "{}",
    "amdgpu-arch": "{}",
    "offload-arch": "{}",
}


def answer_probes(folder: Path, env: dict[str, str]) -> None:
    env["HIP_VISIBLE_DEVICES"] = env["ROCR_VISIBLE_DEVICES"] = ""
    for name in _ANSWERS:
        for place in (folder / "rocm" / "bin", folder / "bin"):
            script(place / name, "toolchain.rocm", name)


def main(name: str, *_: str) -> int:
    """Stands in for a program that lists the GPUs: there is one of each arch."""
    note(f"answered {name}")
    for arch in settings()["amd_archs"]:
        print(_ANSWERS[name].format(arch.partition(":")[0]))
    return 0


def torch_answers(target: Mapping[str, Any]) -> tuple[tuple[int, int], str]:
    """The capability and arch name that torch reports for the last arch."""
    name = target["amd_archs"][-1]
    major, minor = re.findall(r"gfx(1\d|\d)-?(\d?)", name)[0]
    return (int(major), int(minor or 0)), name
