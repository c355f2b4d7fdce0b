"""Runs the real CMake or meson: under the forced toolchain, with no network, on empty libraries."""

import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import recipe_gen
from recipe_gen.discovery.findings import STAND_INS, Limits, Settings
from recipe_gen.discovery.sandbox import paths
from recipe_gen.model import toolkits
from recipe_gen.runtime.toolchain.compilers import find_nvcc

ARCH = "86"  # one is quick, and no project's own list is just this one
# No client can parse this proxy, so each fails before it opens a connection. CMake would retry for
# minutes after a connection that failed, or a kind of proxy that it does not know.
_OFFLINE = {
    **dict.fromkeys(("http_proxy", "https_proxy", "ftp_proxy", "all_proxy"), "off://off:off"),
    "GIT_ALLOW_PROTOCOL": "file",
    "GIT_CONFIG_NOSYSTEM": "1",  # git stops at a file that it cannot read
    "PIP_NO_INDEX": "1",
}
_EMPTY_ARCHIVE = "!<arch>\n"
_HEADERS = {
    **dict.fromkeys(("cublas_v2.h", "cufft.h", "curand.h", "cusolverDn.h", "cusparse.h"), ""),
    **dict.fromkeys(
        ("cudnn.h", "cudnn_version.h"),
        "#define CUDNN_MAJOR 9\n#define CUDNN_MINOR 10\n#define CUDNN_PATCHLEVEL 2\n",
    ),
    "nccl.h": "#define NCCL_MAJOR 2\n#define NCCL_MINOR 27\n#define NCCL_PATCH 0\n",
}
_NO_CACHE = '#!/bin/sh\ncase ${1:--} in -*) exit 0;; esac\nexec "$@"\n'
_CYTHON = """#!/bin/sh
[ "$1" != -V ] && [ "$1" != --version ] || exec echo Cython version 3.1.0
while [ $# -gt 1 ] && [ "$1" != -o ]; do shift; done
[ $# -lt 2 ] || echo 'int main(void) { return 0; }' > "$2"
"""


class Unavailable(Exception):
    """The tool could not be asked."""


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755)


def stock(home: Path, prefix: Path, python: str) -> None:
    """Empty files for CUDA's libraries, as conda-forge has them.

    `home` is the toolkit that a script sees. `prefix` goes with the real nvcc and its runtime.
    """
    for library in toolkits.libraries():
        has_static = library.name.startswith(("lib", "cuda-cudart", "cuda-nvrtc"))
        for link in library.links:
            for folder in [home, *[prefix] * (link != "cudart")]:
                for name in [f"lib{link}.so", *[f"lib{link}_static.a"] * has_static]:
                    _write(folder / "lib" / name, _EMPTY_ARCHIVE)
    for folder in (home, prefix):
        (folder / "lib64").symlink_to("lib")
        for name, text in _HEADERS.items():
            _write(folder / "include" / name, text)
        for name, text in {"python": python, "python3": python, "cython": _CYTHON}.items():
            _write(folder / "bin" / name, text)
    for name in ("ccache", "sccache"):  # which a configure would use, if this machine has them
        _write(prefix / "bin" / name, _NO_CACHE)
    for name in ("m", "rt", "dl", "pthread"):
        _write(prefix / "libc" / f"lib{name}.a", _EMPTY_ARCHIVE)
    for name in ("torch", "torch_cpu", "torch_cuda", "torch_python", "c10", "c10_cuda"):
        for folder in (home / "torch", prefix):
            _write(folder / "lib" / f"lib{name}.so", _EMPTY_ARCHIVE)
    for name in ("bin/nvcc", "include/cuda.h", "include/cuda_runtime.h", "torch/include/torch.h"):
        _write(home / name, "")


def without_our_arch(flags: Sequence[str]) -> list[str]:
    codes = set(re.findall(r"(?:sm|compute)_(\d+)", " ".join(flags)))
    return [flag for flag in flags if codes != {ARCH} or f"_{ARCH}" not in flag]


class Toolchain:
    def __init__(self, root: Path, scratch: Path, limits: Limits) -> None:
        self.limits = limits
        self.versions: dict[str, str] = {}  # what each tool says to --version
        self.root, self.scratch, self.prefix = root, scratch, scratch / "prefix"
        self.trace, self.seconds = scratch / "trace.json", 0.0
        self.passed_over: set[str] = set()  # the commands that failed in a configure with CUDA

    def require(self, tool: str) -> None:
        present = {tool: shutil.which(tool), "nvcc": find_nvcc(os.environ)}
        present["ninja"] = (
            shutil.which("ninja") or (tool == "cmake" and shutil.which("make")) or None
        )
        if lacking := " and ".join(name for name, path in present.items() if not path):
            raise Unavailable(
                f"With {lacking} installed, `init` would ask {tool} for the modules, the option "
                "that turns CUDA on, the libraries and the downloads."
            )
        if tool not in self.versions:
            self.versions[tool] = self._version_text(tool)

    def _version_text(self, tool: str) -> str:
        try:
            status, said = self.run([tool, "--version"], dict(os.environ))
        except OSError as error:
            status, said = 1, str(error.strerror)
        if status:
            reason = said.strip().rpartition("\n")[2]
            raise Unavailable(
                f"{shutil.which(tool)} does not start ({reason}). If it is a wrapper, which the "
                f"sandbox cannot follow, put the folder of the real {tool} first on PATH."
            )
        return said

    @functools.cached_property
    def forced(self) -> Settings:
        # The folder around this package may be a checkout, which the sandbox cannot list.
        (folder := self.scratch / "recipe-gen").mkdir(exist_ok=True)
        if not (folder / "recipe_gen").exists():
            (folder / "recipe_gen").symlink_to(Path(recipe_gen.__file__).parent)
        own = paths.toolchain_variables() | {"TMPDIR": tempfile.gettempdir()}
        own["PYTHONPATH"] = os.pathsep.join([str(folder), *paths.package_folders()])
        show = [sys.executable, "-Sc", "import json, os; print(json.dumps(dict(os.environ)))"]
        command = [sys.executable, "-m", "recipe_gen", "exec", "--no-audit", "--arch", ARCH, "--"]
        done = subprocess.run(
            [*command, *show], env=own, cwd=self.prefix, capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise Unavailable(done.stderr.strip().rpartition("\n")[2])
        env = json.loads(done.stdout)
        return {k: v for k, v in env.items() if k not in ("PYTHONPATH", "FORCE_CUDA")}

    def environment(self, given: Settings, has_cuda: bool) -> Settings:
        """`given` is what the project's script has, in which the compilers are stand-ins."""
        env = {**given, **self.forced, **_OFFLINE, "HOME": str(self.prefix)}
        path = env["PATH"].split(os.pathsep)
        if not has_cuda:
            env = {
                name: value for name, value in env.items() if "CUDA" not in name or name in given
            }
            env["CUDACXX"] = "/no/nvcc"
            path = [folder for folder in path if not folder.endswith("/cuda/bin")]
        return env | {"PATH": os.pathsep.join([str(self.prefix / "bin"), *path])}

    def is_trace_full(self) -> bool:
        return self.trace.stat().st_size > self.limits.trace_bytes

    def run(self, command: Sequence[str | Path], env: Settings) -> tuple[int, str]:
        """A run that fills the trace is stopped, and says nothing."""
        self.trace.write_bytes(b"")
        start, limit = time.monotonic(), self.limits.configure_seconds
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
                    if self.seconds + time.monotonic() - start > limit:
                        raise Unavailable(f"{command[0]} did not finish in {limit} s.")
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        said, _ = process.communicate(timeout=0.2)
                        return process.returncode, said
                return 1, ""
            finally:
                self.seconds += time.monotonic() - start
                process.kill()  # what it has started ends with the sandbox

    def relative(self, path: str | Path) -> str:
        return os.path.relpath(path, self.root)

    def link_flags(self, words: Sequence[str]) -> list[str]:
        """As -l. A file that is neither CUDA's nor a stand-in is on this machine by chance."""
        known = {link for library in toolkits.libraries() for link in library.links}
        stand_ins = (str(self.prefix), str(self.scratch / STAND_INS))
        files = (re.fullmatch(r"(.*/)lib([\w+-]+)\.(?:a|so[.\d]*)", word) for word in words)
        flags = re.sub(r"-?-cudart[ =]shared", "-lcudart", " ".join(words)).split()
        return [word for word in flags if word.startswith(("-l", "-fopenmp"))] + [
            f"-l{file[2]}"
            for file in files
            if file and (file[2].removesuffix("_static") in known or file[1].startswith(stand_ins))
        ]
