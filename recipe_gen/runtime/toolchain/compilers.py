"""Puts wrappers in front of nvcc and the host compilers, wherever a build may look for them."""

from __future__ import annotations

import glob
import json
import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from .environment import ON_WINDOWS, find_program, path_entries, prepend_to_path
from .files import mirror, write
from .part import Part
from .settings import SETTINGS_FILE
from .shims import write_compiler_shim

# In the toolchain's folder: the real path that each of our shims and toolkit copies stands for.
REAL_PATHS_FILE = "real_paths.json"

# Debian's Python calls gcc as x86_64-linux-gnu-gcc.
_HOST_COMPILER = re.compile(r"([\w-]+-linux-\w+-)?(cc|c\+\+|gcc|g\+\+|clang|clang\+\+)(-\d+)?")
# A toolkit's programs. In a conda environment or in /usr they lie among all the others.
_TOOLKIT_PROGRAM = re.compile(
    r"nv(?!cc$|idia-smi|ptx-arch)|cu(da|obj|\+\+)|ptxas|fatbin|bin2c|crt$"
)


def find_nvcc(env: Mapping[str, str]) -> str | None:
    if ON_WINDOWS:  # a runner's own toolkit sets CUDA_PATH, and conda's is first on PATH
        return find_program(["nvcc"], env)
    candidates = []
    cudacxx = env.get("CUDACXX", "").split()
    if cudacxx and "clang" not in Path(cudacxx[0]).name:
        candidates.append(cudacxx[0])
    candidates += [f"{env[name]}/bin/nvcc" for name in ("CUDA_HOME", "CUDA_PATH") if env.get(name)]
    return find_program([*candidates, "nvcc", "/usr/local/cuda/bin/nvcc"], env)


def _require_nvcc(env: Mapping[str, str]) -> str:
    if (nvcc := find_nvcc(env)) is None:
        raise SystemExit("error: there is no nvcc on PATH or in CUDA_HOME")
    return nvcc


def toolkit_home(nvcc: str) -> Path:
    """The nvcc on PATH may be a script or a link, so a dry run says where the toolkit is."""
    dry_run = subprocess.run(
        [nvcc, "--dryrun", "-E", "x.cu"], capture_output=True, text=True, check=False
    )
    bin_folder = re.search(r"^#\$ _HERE_=(.*)$", dry_run.stderr, re.MULTILINE)
    return Path(bin_folder[1] if bin_folder else os.path.dirname(nvcc)).parent


def _host_compilers(env: Mapping[str, str]) -> dict[str, str]:
    """The path of each C and C++ compiler on PATH, by its name."""
    names: set[str] = set()
    for folder in path_entries(env):
        names.update(map(os.path.basename, glob.glob(f"{glob.escape(folder)}/*[cg][cl+]*")))
    compilers = {}
    for name in sorted(names):
        if _HOST_COMPILER.fullmatch(name) and (path := find_program([name], env)):
            compilers[name] = path
    return compilers


# Each _wrap function returns its entries for REAL_PATHS_FILE.


def _wrap_host_compilers(folder: Path, env: Mapping[str, str]) -> dict[str, str]:
    real_paths = {}
    for name, compiler in _host_compilers(env).items():
        real_paths[write_compiler_shim(folder / "bin" / name, "host", [compiler])] = compiler
    return real_paths


def _wrap_variable(variable: str, folder: Path, env: dict[str, str]) -> dict[str, str]:
    """Wraps the command in a variable such as CXX, which may be "ccache g++ -m64"."""
    command = shlex.split(env.get(variable, ""))
    if not command:
        return {}
    # The shim is named like the compiler, because torch and CMake judge it by its name.
    name = next(Path(word).name for word in reversed(command) if not word.startswith("-"))
    kind = "hipcc" if name == "hipcc" else "host"
    env[variable] = write_compiler_shim(folder / variable / name, kind, command)
    return {env[variable]: command[0]} if len(command) == 1 else {}


def _wrap_nvcc(folder: Path, env: dict[str, str], keep_cudacxx: bool) -> dict[str, str]:
    """Builds go from CUDA_HOME to nvcc and back, so they get a toolkit that differs only there."""
    nvcc = _require_nvcc(env)
    toolkit, copy = toolkit_home(nvcc), folder / "cuda"
    mirror(toolkit, copy, lambda name: name != "bin")
    mirror(toolkit / "bin", copy / "bin", _TOOLKIT_PROGRAM.match)
    shim = write_compiler_shim(copy / "bin" / "nvcc", "nvcc", [nvcc])
    if not keep_cudacxx:
        env["CUDACXX"] = shim
    env["CUDA_NVCC_EXECUTABLE"] = shim  # or CMake's FindCUDA asks it for the real one
    env["CUDA_HOME"] = env["CUDA_PATH"] = str(copy)
    env.pop("PYTORCH_NVCC", None)
    prepend_to_path(copy / "bin", env)
    return {shim: nvcc, str(copy): str(toolkit)}


class Compilers(Part):
    def fingerprint(self, env: Mapping[str, str]) -> object:
        """What the wrappers stand in front of."""
        nvcc = find_nvcc(env)
        if ON_WINDOWS:
            return nvcc
        words = ["hipcc"]
        for variable in ("CC", "CXX", "CUDACXX", "ROCM_HOME", "ROCM_PATH"):
            words += shlex.split(env.get(variable, ""))
        programs = [find_program([word], env) or word for word in words]
        real_nvcc = os.path.realpath(nvcc) if nvcc else None
        return [programs, _host_compilers(env), nvcc, real_nvcc]

    def prepare(self, folder: Path, env: dict[str, str]) -> None:
        if ON_WINDOWS:
            self._prepare_on_windows(folder, env)
            return
        real_paths = self._wrap_all(folder, env)
        longest_first = sorted(real_paths.items(), key=lambda pair: -len(pair[0]))
        write(folder / REAL_PATHS_FILE, json.dumps(dict(longest_first)))
        # ccache sees the project's flags and not ours, and may know a compiler only by its version.
        hashed_files = [env.get("CCACHE_EXTRAFILES"), str(folder / SETTINGS_FILE)]
        env["CCACHE_EXTRAFILES"] = os.pathsep.join(filter(None, hashed_files))

    def _wrap_all(self, folder: Path, env: dict[str, str]) -> dict[str, str]:
        clang_compiles_cuda = "clang" in os.path.basename(env.get("CUDACXX", ""))
        real_paths = _wrap_host_compilers(folder, env)
        real_paths.update(_wrap_variable("CC", folder, env))
        real_paths.update(_wrap_variable("CXX", folder, env))
        if clang_compiles_cuda:
            real_paths.update(_wrap_variable("CUDACXX", folder, env))
        if self.settings.amd_archs:
            from . import rocm  # which only a recipe for those GPUs carries

            real_paths.update(rocm.wrap_hipcc(folder, env))
        if self.settings.is_cuda:
            real_paths.update(_wrap_nvcc(folder, env, keep_cudacxx=clang_compiles_cuda))
        return real_paths

    def _prepare_on_windows(self, folder: Path, env: dict[str, str]) -> None:
        """cl needs no wrapper: it has no -march=native, and takes added flags from a variable."""
        write(folder / REAL_PATHS_FILE, "{}")
        if self.settings.is_cuda:
            nvcc = _require_nvcc(env)
            shim = write_compiler_shim(folder / "bin" / "nvcc", "nvcc", [nvcc])
            env["CUDACXX"] = env["PYTORCH_NVCC"] = env["CUDA_NVCC_EXECUTABLE"] = shim
            env["CUDA_HOME"] = env["CUDA_PATH"] = str(Path(nvcc).parents[1])
