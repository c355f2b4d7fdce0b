"""Puts wrappers in front of nvcc and the host compilers, wherever a build may look for them."""

from __future__ import annotations

import glob
import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .context import ON_WINDOWS, mirror, script, write

# Debian's Python calls gcc as x86_64-linux-gnu-gcc.
_HOST_NAME = re.compile(r"([\w-]+-linux-\w+-)?(cc|c\+\+|gcc|g\+\+|clang|clang\+\+)(-\d+)?")
# A toolkit's programs. In a conda environment or in /usr they lie among all the others.
_TOOLKIT_PROGRAM = re.compile(
    r"nv(?!cc$|idia-smi|ptx-arch)|cu(da|obj|\+\+)|ptxas|fatbin|bin2c|crt$"
)


def _which(name: str, env: Mapping[str, str]) -> str | None:
    found = shutil.which(name, path=env.get("PATH"))
    return found and os.path.abspath(found)


def find_nvcc(env: Mapping[str, str]) -> str | None:
    if ON_WINDOWS:  # a runner's own toolkit sets CUDA_PATH, and conda's is first on PATH
        return _which("nvcc", env)
    chosen = [word for word in env.get("CUDACXX", "").split()[:1] if "clang" not in Path(word).name]
    homes = [f"{env[name]}/bin/nvcc" for name in ("CUDA_HOME", "CUDA_PATH") if env.get(name)]
    names = [*chosen, *homes, "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, (_which(name, env) for name in names)), None)


def _host_compilers(env: Mapping[str, str]) -> dict[str, str]:
    folders = map(glob.escape, env.get("PATH", os.defpath).split(os.pathsep))
    paths = (path for folder in folders for path in glob.glob(f"{folder}/*[cg][cl+]*"))
    names = set(map(os.path.basename, paths))
    found = {name: _which(name, env) for name in sorted(filter(_HOST_NAME.fullmatch, names))}
    return {name: path for name, path in found.items() if path}


def identity(env: Mapping[str, str]) -> list[Any]:
    """What the wrappers stand in front of."""
    if ON_WINDOWS:
        return [find_nvcc(env)]
    variables = ("CC", "CXX", "CUDACXX", "ROCM_HOME", "ROCM_PATH")
    words = [word for name in variables for word in shlex.split(env.get(name, ""))]
    programs = [_which(word, env) or word for word in (*words, "hipcc")]
    nvcc = find_nvcc(env)
    return [programs, _host_compilers(env), nvcc, nvcc and os.path.realpath(nvcc)]


def toolkit_home(nvcc: str) -> Path:
    # The nvcc on PATH may be a script or a link. A dry run says where the real one is.
    plan = subprocess.run(
        [nvcc, "--dryrun", "-E", "x.cu"], capture_output=True, text=True, check=False
    )
    here = re.search(r"^#\$ _HERE_=(.*)$", plan.stderr, re.MULTILINE)
    return Path(here[1] if here else os.path.dirname(nvcc)).parent


def _real_nvcc(env: Mapping[str, str]) -> str:
    if (nvcc := find_nvcc(env)) is None:
        raise SystemExit("error: there is no nvcc on PATH or in CUDA_HOME")
    return nvcc


def _on_windows(folder: Path, target: Mapping[str, Any], env: dict[str, str]) -> None:
    """cl needs no wrapper: it has no -march=native, and takes added flags from a variable."""
    write(folder / "originals.json", "{}")
    if target["archs"]:
        nvcc = _real_nvcc(env)
        wrapper = script(folder / "bin" / "nvcc", "toolchain.wrapper", "nvcc", json.dumps([nvcc]))
        env["CUDACXX"] = env["PYTORCH_NVCC"] = env["CUDA_NVCC_EXECUTABLE"] = wrapper
        env["CUDA_HOME"] = env["CUDA_PATH"] = str(Path(nvcc).parents[1])


def prepare(folder: Path, target: Mapping[str, Any], env: dict[str, str]) -> None:
    if ON_WINDOWS:
        _on_windows(folder, target, env)
        return
    originals: dict[str, str] = {}  # what each path of ours stands for

    def wrap(path: Path, kind: str, *real: str) -> str:
        if len(real) == 1:
            originals[str(path)] = real[0]
        return script(path, "toolchain.wrapper", kind, json.dumps(real))

    for name, real in _host_compilers(env).items():
        wrap(folder / "bin" / name, "host", real)
    uses_clang = "clang" in os.path.basename(env.get("CUDACXX", ""))
    for variable in ("CC", "CXX", *["CUDACXX"] * uses_clang):
        if words := shlex.split(env.get(variable, "")):
            # Named like the compiler, because torch and CMake judge it by its name.
            name = next(Path(word).name for word in reversed(words) if not word.startswith("-"))
            kind = "hipcc" if name == "hipcc" else "host"
            env[variable] = wrap(folder / variable / name, kind, *words)
    if target["amd_archs"]:
        from . import rocm  # which only a recipe for those GPUs carries

        originals.update(rocm.wrap_compiler(folder, env))
    if target["archs"]:
        nvcc = _real_nvcc(env)
        # Builds go from CUDA_HOME to nvcc and back, so they get a toolkit that differs only there.
        home, ours = toolkit_home(nvcc), folder / "cuda"
        mirror(home, ours, lambda name: name != "bin")
        mirror(home / "bin", ours / "bin", _TOOLKIT_PROGRAM.match)
        wrapper = wrap(ours / "bin" / "nvcc", "nvcc", nvcc)
        originals[str(ours)] = str(home)
        env["CUDACXX"] = env["CUDACXX"] if uses_clang else wrapper
        env["CUDA_NVCC_EXECUTABLE"] = wrapper  # or CMake's FindCUDA asks it for the real one
        env["CUDA_HOME"] = env["CUDA_PATH"] = str(ours)
        env["PATH"] = os.pathsep.join([str(ours / "bin"), env.get("PATH", os.defpath)])
        env.pop("PYTORCH_NVCC", None)
    longest_first = sorted(originals.items(), key=lambda pair: -len(pair[0]))
    write(folder / "originals.json", json.dumps(dict(longest_first)))
    # ccache sees the project's flags and not ours, and may know a compiler only by its version.
    hashed = [env.get("CCACHE_EXTRAFILES"), str(folder / "settings.json")]
    env["CCACHE_EXTRAFILES"] = os.pathsep.join(filter(None, hashed))
