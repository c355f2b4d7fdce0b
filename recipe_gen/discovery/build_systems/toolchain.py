"""What a build system has to provide, and the toolchain that runs it with no network."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from recipe_gen.discovery import workspace
from recipe_gen.discovery.build_systems import forced_environment, stand_ins
from recipe_gen.discovery.results import ConfigureResult, Env, arch_codes, cuda_link_names
from recipe_gen.discovery.simulation.protocol import ConfigureCall
from recipe_gen.errors import InputError
from recipe_gen.runtime.toolchain.compilers import find_nvcc

# No client can parse this proxy, so each fails before it opens a connection. CMake would retry for
# minutes after a connection that failed, or a kind of proxy that it does not know.
_OFFLINE = {
    **dict.fromkeys(("http_proxy", "https_proxy", "ftp_proxy", "all_proxy"), "off://off:off"),
    "GIT_ALLOW_PROTOCOL": "file",
    "GIT_CONFIG_NOSYSTEM": "1",  # git stops at a file that it cannot read
    "PIP_NO_INDEX": "1",
}
_LIBRARY_FILE = re.compile(r"(?P<folder>.*/)lib(?P<name>[\w+-]+)\.(?:a|so[.\d]*)")


@dataclass(frozen=True)
class BuildSystem:
    name: str  # of its program
    # Takes the call, the toolchain, and whether the machine has CUDA. It may raise Unavailable.
    configure: Callable[[ConfigureCall, "Toolchain", bool], ConfigureResult]
    generators: tuple[str, ...]  # if there are any, it needs one of these programs
    backend: str | None  # the Python build backend that runs it, as `build-backend` spells it
    backend_table: str  # that backend's table under [tool] in pyproject.toml
    build_requirements: tuple[str, ...]  # conda packages
    gpu_query: re.Pattern[str]  # matches whatever in its scripts or options could query the GPU
    finds_libraries_beside_nvcc: bool = False  # so a recipe has to put CUDA's in `build` too


class Unavailable(Exception):
    """The build system could not be run. The message becomes a TODO."""


class Completed(NamedTuple):
    status: int
    log: str


def last_line(log: str) -> str:
    return log.strip().rpartition("\n")[2]


def without_forced_arch(flags: list[str]) -> list[str]:
    """Drops the arch flags if they only repeat the arch that the configure was asked for."""
    if arch_codes(flags) != {forced_environment.ARCH}:
        return flags
    return [flag for flag in flags if f"_{forced_environment.ARCH}" not in flag]


class Toolchain:
    """The real compilers, forced as in a recipe, with stand-ins for every library."""

    def __init__(self, root: Path, scratch: Path, limits: workspace.Limits) -> None:
        self.root = root
        self.scratch = scratch
        self.prefix = stand_ins.prefix_folder(scratch)
        self.trace = scratch / "trace.json"
        self.versions: dict[str, str] = {}  # each build system's answer to --version
        self.skipped_with_cuda: set[str] = set()  # the commands that failed even with CUDA
        self._limits = limits
        self._seconds_used = 0.0

    def require(self, system: BuildSystem) -> None:
        """Raises Unavailable unless this machine can run it."""
        missing = []
        if not shutil.which(system.name):
            missing.append(system.name)
        if not find_nvcc(os.environ):
            missing.append("nvcc")
        if system.generators and not any(map(shutil.which, system.generators)):
            missing.append(system.generators[0])
        if missing:
            raise Unavailable(
                f"With {' and '.join(missing)} installed, `init` would ask {system.name} for the "
                "modules, the option that turns CUDA on, the libraries and the downloads."
            )
        if system.name not in self.versions:
            self.versions[system.name] = self._version_text(system.name)

    def _version_text(self, program: str) -> str:
        try:
            status, log = self.run([program, "--version"], dict(os.environ))
        except OSError as error:
            status, log = 1, str(error.strerror)
        if status:
            raise Unavailable(
                f"{shutil.which(program)} does not start ({last_line(log)}). If it is a wrapper, "
                f"which the sandbox cannot follow, put the folder of the real {program} first on "
                "PATH."
            )
        return log

    @functools.cached_property
    def forced_env(self) -> Env:
        try:
            return forced_environment.capture(str(find_nvcc(os.environ)), self.scratch)
        except (InputError, OSError) as error:
            raise Unavailable(str(error)) from None

    def environment(self, script_env: Env, has_cuda: bool) -> Env:
        """The script's environment, with the real compilers in place of their stand-ins."""
        env = {**script_env, **self.forced_env, **_OFFLINE, "HOME": str(self.prefix)}
        folders = env["PATH"].split(os.pathsep)
        if not has_cuda:
            for name in self.forced_env:
                if "CUDA" in name and name not in script_env:
                    del env[name]
            env["CUDACXX"] = "/no/nvcc"
            folders = [folder for folder in folders if not folder.endswith("/cuda/bin")]
        env["PATH"] = os.pathsep.join([str(self.prefix / "bin"), *folders])
        return env

    def is_trace_full(self) -> bool:
        return self.trace.stat().st_size > self._limits.trace_bytes

    def run(self, command: Sequence[str], env: Env) -> Completed:
        """A command that fills the trace is stopped, and fails with an empty log."""
        self.trace.write_bytes(b"")
        start, limit = time.monotonic(), self._limits.configure_seconds
        with subprocess.Popen(
            command,
            env=env,
            cwd=self.scratch,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process:
            try:
                while not self.is_trace_full():
                    if self._seconds_used + time.monotonic() - start > limit:
                        raise Unavailable(f"{command[0]} did not finish in {limit} s.")
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        log, _ = process.communicate(timeout=0.2)
                        return Completed(process.returncode, log)
                return Completed(1, "")
            finally:
                self._seconds_used += time.monotonic() - start
                process.kill()  # what it has started ends with the sandbox

    def relative(self, path: str | Path) -> str:
        return os.path.relpath(path, self.root)

    def link_flags(self, arguments: Sequence[str]) -> list[str]:
        """The libraries of a link command, as -l flags.

        A library's path counts only if it is CUDA's or a stand-in. Others are there by chance.
        """
        words = re.sub(r"-?-cudart[ =]shared", "-lcudart", " ".join(arguments)).split()
        flags = [word for word in words if word.startswith(("-l", "-fopenmp"))]
        cuda_libraries = cuda_link_names()
        stand_in_folders = (str(self.prefix), str(self.scratch / workspace.STAND_INS))
        for file in filter(None, map(_LIBRARY_FILE.fullmatch, arguments)):
            is_from_cuda = file["name"].removesuffix("_static") in cuda_libraries
            if is_from_cuda or file["folder"].startswith(stand_in_folders):
                flags.append(f"-l{file['name']}")
        return flags
