"""The facts in toolkits.toml, as typed records."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import tomli

from recipe_gen.errors import InputError
from recipe_gen.model import archs
from recipe_gen.runtime.archs import Arch

PLATFORMS = ("linux-64", "linux-aarch64", "osx-64", "osx-arm64", "win-64")
# What a manifest means by saying nothing, so these never change.
DEFAULT_CUDAS, DEFAULT_PYTHON = ("12.9", "13.0"), "3.12"
# What `init` drafts for: conda-forge has this torch for that Python.
DRAFT_TORCH, DRAFT_PYTHON = "2.10", "3.13"


@dataclass(frozen=True)
class Gpu:
    arch: Arch
    name: str
    default: bool = False
    shown: bool = False


@dataclass(frozen=True)
class AmdGpu:
    name: str
    generic: str | None = None


@dataclass(frozen=True)
class Library:
    name: str
    headers: str = ""
    links: Sequence[str] = ()
    host: str | None = None
    wheel: str | None = None
    driver: bool = False


@dataclass(frozen=True)
class SharedLibrary:
    """One file of a CUDA library."""

    library: Library
    link: str
    symbols: str
    files: str
    numbers: Mapping[str, int] = dataclasses.field(default_factory=dict)
    needs: Sequence[str] = ()
    torch: str = ""


@dataclass(frozen=True)
class Pinning:
    """What conda-forge builds a variant with."""

    compiler: str
    gcc: str
    glibc: str
    cdt: str
    images: Mapping[str, str]


@dataclass(frozen=True)
class Toolkit:
    version: str
    archs: frozenset[Arch]
    standards: tuple[str, ...]
    gcc: tuple[int, int]
    pinning: Pinning
    source: str

    @property
    def needs_image(self) -> bool:
        """Before CUDA 12, conda-forge's nvcc is only a shim over the toolkit in a Docker image."""
        return self.pinning.compiler == "nvcc"

    @property
    def reads_append_flags(self) -> bool:
        """Whether nvcc adds NVCC_APPEND_FLAGS to its arguments."""
        return release(self.version) >= (11, 5)

    @property
    def has_jetson_build(self) -> bool:
        """Whether conda-forge has a separate toolkit for Jetson. From 13 on, one serves all."""
        return self.version == str(_table()["jetson"]["cuda"])


@dataclass(frozen=True)
class Torch:
    version: str
    archs: frozenset[Arch]
    standard: str
    gcc_max: Mapping[str, int]


@dataclass(frozen=True)
class TorchBuild:
    """What conda-forge has built a torch release for."""

    version: str
    cudas: Sequence[str]
    python: str


@functools.cache
def _table() -> dict[str, Any]:
    return tomli.loads(resources.files(__package__).joinpath("toolkits.toml").read_text("utf-8"))


def release(version: str, of: str = "CUDA") -> tuple[int, int]:
    """(12, 9) for "12.9" or "12.9.1"."""
    if not (match := re.fullmatch(r"(\d{1,3})\.(\d{1,3})(\.\d{1,4})?", version.strip(), re.ASCII)):
        raise InputError(f"{version[:40]!r} is not a {of} version. Expected MAJOR.MINOR.")
    return int(match[1]), int(match[2])


def short(version: str, of: str = "CUDA") -> str:
    return "{}.{}".format(*release(version, of))


@functools.cache
def gpus() -> list[Gpu]:
    found = [Gpu(Arch.named(arch), **row) for arch, row in _table()["gpus"].items()]
    return sorted(found, key=lambda gpu: gpu.arch)


def amd_gpus() -> dict[str, AmdGpu]:
    return {arch: AmdGpu(**row) for arch, row in _table()["amd-gpus"].items()}


def libraries() -> list[Library]:
    return [Library(name, **row) for name, row in _table()["libraries"].items()]


@functools.cache
def shared_libraries() -> list[SharedLibrary]:
    rows = _table()["shared-libraries"]
    return [
        SharedLibrary(library, link, **{"files": link, **rows[link]})
        for library in libraries()
        for link in library.links
    ]


def cpu_pinning() -> Pinning:
    return Pinning(**_table()["cpu"]["conda-forge"])


def for_jetson(pinning: Pinning) -> Pinning:
    return dataclasses.replace(pinning, glibc=_table()["jetson"]["glibc"])


def macos() -> tuple[str, str]:
    """conda-forge's clang, and the oldest macOS that it builds for."""
    row = _table()["macos"]
    return row["clang"], row["deployment-target"]


def msvc() -> str:
    """conda-forge's compiler package on Windows."""
    return str(_table()["windows"]["compiler"])


def torch_cudas_on_windows() -> dict[str, str]:
    """By the release that conda-forge builds torch with on Linux, where Windows has another."""
    return dict(_table()["windows"]["torch-cudas"])


def cuda_arch_version(toolkit: Toolkit) -> str | None:
    """The version of conda-forge's cuda-arch that goes with a toolkit."""
    versions: dict[str, str] = _table()["cuda-arch"]
    return versions.get(toolkit.version.partition(".")[0])


def is_linked(name: str) -> bool:
    """Whether a CUDA library is more than headers. One that is not known is taken to be."""
    return next((bool(library.links) for library in libraries() if library.name == name), True)


def library_package(name: str) -> str:
    """conda-forge's package with a CUDA library's headers."""
    known = (library.host for library in libraries() if library.name == name)
    return next(known, None) or f"{name}-dev"


def releases() -> list[str]:
    return list(_table()["cuda"])


def torches() -> list[Torch]:
    """Each release that differs from the one before it."""
    return [torch(version) for version in _table()["torch"]]


def torch_builds() -> list[TorchBuild]:
    """From the one that `init` drafts for, to the older ones, and then to the newer."""
    builds = [TorchBuild(version, **row) for version, row in _table()["torch-builds"].items()]
    usual = [build.version for build in builds].index(DRAFT_TORCH)
    return builds[usual::-1] + builds[usual + 1 :]


def end_of_major(major: int) -> tuple[int, int]:
    """The first release number that this major will not reach. Only the newest still grows."""
    known = list(map(release, releases()))
    if major == known[-1][0]:
        return major + 1, 0
    return major, max(minor for other, minor in known if other == major) + 1


def toolkit(version: str) -> Toolkit:
    rows, version = _table()["cuda"], short(version)
    newest = releases()[-1]
    # A minor release drops no arch, so one that is newer than the table has the newest row's.
    is_next = release(newest) < release(version) < end_of_major(release(newest)[0])
    if version not in rows and not is_next:
        upgrade = " Or upgrade recipe-gen." if release(version) > release(newest) else ""
        raise InputError(
            f"CUDA {version} is not a known release. Choose from {', '.join(rows)}.{upgrade}"
        )
    row = rows[newest if is_next else version]
    supported = frozenset(archs.parse(f"{row['archs']} {row['suffixed']}").native)
    standards, (oldest, newest) = tuple(row["standards"].split()), row["gcc"]
    pinning = Pinning(**row["conda-forge"])
    return Toolkit(version, supported, standards, (oldest, newest), pinning, row["source"])


def toolkit_named(version: str) -> Toolkit | None:
    return None if version.strip().lower() in ("none", "cpu") else toolkit(version)


def torch(version: str) -> Torch:
    rows, wanted = _table()["torch"], release(version, "torch")
    known = [name for name in rows if release(name) <= wanted and release(name)[0] == wanted[0]]
    if not known:
        oldest, *_, newest = rows
        raise InputError(f"torch {version} is not a known release. Known: {oldest} to {newest}.")
    row = rows[known[-1]]
    allowed = frozenset(archs.parse(row["archs"]).native)
    return Torch(version.strip(), allowed, row["standard"], row.get("gcc-max", {}))
