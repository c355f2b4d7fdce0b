"""What one run of a project's build returns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from recipe_gen.discovery.simulation.protocol import (
    ConfigureCall,
    OptionalDependency,
    Product,
    SetupArguments,
    Target,
)
from recipe_gen.model import toolkits

Env = dict[str, str]  # environment variables

_Item = TypeVar("_Item")
_LINK_FLAG = re.compile(r"-l:?(?:lib(?=.*\.(?:so|a)))?([\w+-]+).*")  # -lNAME or -l:libNAME.so
_NOT_LINK_FLAGS = ("-lineinfo", "-link", "-lib", "-ltoir")  # nvcc's options that start with -l


def unique(items: Iterable[_Item]) -> list[_Item]:
    """In their first order."""
    return list(dict.fromkeys(items))


def merge_env(*envs: Env) -> Env:
    """A later value replaces an earlier one, except that -D options add up."""
    merged: Env = {}
    for env in envs:
        for name, value in env.items():
            if name in merged and value.startswith("-D"):
                merged[name] += f" {value}"
            else:
                merged[name] = value
    return merged


def arch_codes(flags: Iterable[str]) -> set[str]:
    """The archs that compiler flags name, like "90a".

    A script that has misread 10.0 may write "sm_1.", which gives the code "1.".
    """
    return set(re.findall(r"(?:sm|compute)_(\d+[af]?\b\.?)", " ".join(flags)))


def cuda_link_names() -> set[str]:
    """What follows -l for each of CUDA's libraries."""
    return {link for library in toolkits.libraries() for link in library.links}


@dataclass(frozen=True, kw_only=True)
class Extension(Product):
    """A native file of the wheel."""

    name: str
    file: str = ""  # its path from site-packages, if setup() did not declare it by name

    @property
    def links(self) -> set[str]:
        """The libraries that it links, as they are named after -l."""
        matches = (_LINK_FLAG.fullmatch(flag) for flag in self.flags)
        names = {match[1] for match in matches if match}
        return {name for name in names if f"-l{name}" not in _NOT_LINK_FLAGS}

    @property
    def links_torch(self) -> bool:
        return not self.links.isdisjoint(("torch", "torch_cpu"))

    @property
    def links_cuda(self) -> bool:
        names = {link.removesuffix("_static") for link in self.links}
        return not names.isdisjoint(cuda_link_names())


@dataclass(frozen=True)
class ConfigureResult:
    """What CMake or meson reported."""

    targets: list[Target] = field(default_factory=list)
    executables: list[Extension] = field(default_factory=list)
    embedded_kernels: list[str] = field(default_factory=list)  # compiled to a fatbin, cubin or PTX
    packages: list[str] = field(default_factory=list)  # required, by the build system's names
    optional_packages: list[str] = field(default_factory=list)  # looked for, and done without
    missing_cuda_libraries: list[str] = field(default_factory=list)  # among `packages`
    missing_files: list[str] = field(default_factory=list)
    downloads: list[str] = field(default_factory=list)  # each as "FILE:LINE URL"
    skipped_commands: list[tuple[str, str]] = field(default_factory=list)  # FILE:LINE, its error
    options: list[str] = field(default_factory=list)  # that could be turned on, as -DNAME=VALUE
    scripts: list[str] = field(default_factory=list)
    needs_old_cmake: bool = False
    error: str | None = None

    @classmethod
    def merge(cls, results: Sequence["ConfigureResult"]) -> "ConfigureResult":
        """For a build that configures several folders. Only the last of them can have failed."""
        return cls(
            targets=[target for result in results for target in result.targets],
            executables=[program for result in results for program in result.executables],
            embedded_kernels=unique(file for result in results for file in result.embedded_kernels),
            packages=unique(name for result in results for name in result.packages),
            optional_packages=unique(
                name for result in results for name in result.optional_packages
            ),
            missing_cuda_libraries=unique(
                name for result in results for name in result.missing_cuda_libraries
            ),
            missing_files=unique(file for result in results for file in result.missing_files),
            downloads=unique(url for result in results for url in result.downloads),
            skipped_commands=unique(row for result in results for row in result.skipped_commands),
            options=unique(option for result in results for option in result.options),
            scripts=unique(script for result in results for script in result.scripts),
            needs_old_cmake=any(result.needs_old_cmake for result in results),
            error=results[-1].error if results else None,
        )


@dataclass(frozen=True)
class BuildResult:
    """What a build would make on one simulated machine, and what it did on the way."""

    extensions: list[Extension]
    setup: SetupArguments
    variables: dict[str, str | None]  # the environment variables that it read, and their defaults
    imports: list[str]  # third-party packages
    scripts: list[str]  # the project's Python files that ran
    programs: list[str]  # that it ran, and that have no stand-in
    downloads: list[str]  # by its Python scripts, each as "FILE:LINE URL"
    questions: list[str]  # that no stand-in could answer, each as "FILE:LINE EXPRESSION"
    failed_lookups: dict[OptionalDependency, list[str]]  # each with the scripts that looked for it
    calls: list[ConfigureCall]
    configure: ConfigureResult  # of all those calls together
    asked_for_arch: bool  # of the machine's GPU
    error: str | None

    @property
    def compiles_cuda(self) -> bool:
        return any(extension.cuda_sources for extension in self.extensions)

    @property
    def all_downloads(self) -> list[str]:
        return self.downloads + self.configure.downloads
