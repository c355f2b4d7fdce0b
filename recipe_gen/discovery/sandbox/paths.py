"""What a sandboxed process gets of this machine: the system, the toolchain and a few variables."""

import contextlib
import glob
import os
import pwd
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import recipe_gen
from recipe_gen.runtime.toolchain.compilers import find_nvcc, toolkit_home

# They choose the toolchain. No other variable of the user's gets in.
_VARIABLES = (
    *("PATH", "LD_LIBRARY_PATH", "CC", "CXX"),
    *("CUDACXX", "CUDAHOSTCXX", "CUDA_HOME", "CUDA_PATH"),
    *("NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"),
)
_PROGRAMS = ("cmake", "meson", "ninja", "make", "git", "cc", "c++", "gcc", "g++", "as", "ld")
_COMPILER_VARIABLES = ("CC", "CXX", "CUDACXX", "CUDAHOSTCXX", "NVCC_CCBIN")
_CCBIN = re.compile(r"(?:-ccbin|--compiler-bindir)[= ](\S+)")

# The rest of /etc holds keys and passwords, and /proc shows the user's command lines.
_SYSTEM = (
    *("/usr/share", "/usr/local/share", "/nix/store", "/gnu/store"),
    *("/etc/ld.so.*", "/etc/*-release", "/etc/debian_version", "/etc/localtime", "/etc/mime.types"),
    *("/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/etc/nvcc.profile", "/etc/python3*"),
    *("/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/version", "/sys/devices/system/cpu"),
    *("/dev/zero", "/dev/random", "/dev/urandom"),
)
_SYSTEM_PREFIXES = (Path("/"), Path("/usr"), Path("/usr/local"))
# An installation's own files. Beside them may lie a project, conda's .condarc or a pip.conf.
_INSTALLED = (
    *("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "*-linux-gnu", "pyvenv.cfg"),
    *("share/cmake*", "share/git-core", "targets", "nvvm", "version.json", "version.txt"),
)
# Under the home folder and ~/.local, bin and lib also hold what belongs to the user.
_INSTALLED_AT_HOME = (
    *("lib*/python3*", "lib*/*.so*", "lib*/gcc", "include/python3*", "include/c++"),
    *("share/cmake*", "pyvenv.cfg"),
)


@dataclass(frozen=True)
class Grants:
    """Each is a file, or a folder with all that is in it."""

    readable: list[Path]
    listable: list[Path]  # only the names in it
    writable: list[Path]

    def can_read(self, path: Path) -> bool:
        return any(path.is_relative_to(granted) for granted in [*self.readable, *self.writable])


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _homes() -> list[Path]:
    homes = [os.path.expanduser("~")]
    with contextlib.suppress(KeyError):  # a container may run as a user who has no name
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    return [_real(home) for home in homes]


def _absolute_entries(search_path: str) -> list[str]:
    return [entry for entry in search_path.split(os.pathsep) if os.path.isabs(entry)]


def _matching(folder: str | Path, patterns: Iterable[str]) -> Iterator[Path]:
    for pattern in patterns:
        yield from map(Path, glob.glob(os.path.join(glob.escape(str(folder)), pattern)))


def package_folders() -> list[str]:
    """The folders of sys.path that hold installed packages, and so not a user's own code."""
    return [
        folder
        for folder in filter(os.path.isabs, sys.path)
        if folder.endswith(("/site-packages", "/dist-packages"))
        or any(_matching(folder, ["*.dist-info"]))
    ]


def _programs(env: Mapping[str, str]) -> list[Path]:
    names = [sys.executable, *_PROGRAMS]
    for variable in _COMPILER_VARIABLES:
        names += env.get(variable, "").split()
    for variable in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"):
        names += _CCBIN.findall(env.get(variable, ""))
    located = [find_nvcc(env), *(shutil.which(name, path=env["PATH"]) for name in names)]
    return [Path(path).absolute() for path in located if path]


def _prefixes(programs: list[Path]) -> set[Path]:
    """Where the programs are installed. One may be a link into a venv, whose Python is a link."""
    prefixes = {Path(sys.prefix), Path(sys.base_prefix)}
    for program in [*programs, *map(_real, programs)]:
        if program.parent.name == "bin":
            prefixes.add(program.parents[1])
    for prefix in list(prefixes):
        if os.path.exists(prefix / "pyvenv.cfg"):
            prefixes.add(_real(prefix / "bin" / "python").parent.parent)
    return set(map(_real, prefixes))


def _toolkit_folders(env: Mapping[str, str]) -> list[Path]:
    if nvcc := find_nvcc(env):
        with contextlib.suppress(OSError):  # a broken nvcc matters only to CMake and meson
            return [_real(toolkit_home(nvcc))]
    return []


def _without_homes(paths: Iterable[Path], homes: list[Path]) -> list[Path]:
    existing = sorted({_real(path) for path in paths if os.path.exists(path)})
    return [path for path in existing if not any(home.is_relative_to(path) for home in homes)]


def toolchain_variables() -> dict[str, str]:
    env = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    env["PATH"] = os.pathsep.join(_absolute_entries(env.get("PATH", os.defpath)))
    return env


def grants(scratch: Path, env: Mapping[str, str]) -> Grants:
    homes, programs, toolkits = _homes(), _programs(env), _toolkit_folders(env)
    shared_with_user = {*homes, *(home / ".local" for home in homes)} - set(_SYSTEM_PREFIXES)
    readable = [*_matching("/", _SYSTEM), *programs, *map(Path, package_folders())]
    readable.append(Path(recipe_gen.__file__).parent)
    for prefix in {*_SYSTEM_PREFIXES, *_prefixes(programs), *toolkits}:
        patterns = _INSTALLED_AT_HOME if prefix in shared_with_user else _INSTALLED
        readable += _matching(prefix, patterns)
    for folder in _absolute_entries(env.get("LD_LIBRARY_PATH", "")):
        readable += _matching(folder, ["*.so", "*.so.*"])
    return Grants(
        readable=_without_homes(readable, homes),
        # The forced toolchain fills a folder with links to each entry of the toolkit's.
        listable=_without_homes(set(toolkits) - shared_with_user, homes),
        writable=[scratch, Path(os.devnull)],
    )


def usable_search_path(env: Mapping[str, str], granted: Grants) -> str:
    """PATH without the folders whose programs could be found, but not started."""
    with_a_program = {path.parent for path in _programs(env)}
    return os.pathsep.join(
        entry
        for entry in env["PATH"].split(os.pathsep)
        if granted.can_read(_real(entry)) or Path(entry) in with_a_program
    )
