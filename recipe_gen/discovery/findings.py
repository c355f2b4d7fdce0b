"""What the trials of a project's build give."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recipe_gen.model import toolkits
from recipe_gen.runtime.archs import Arch

# Folders in the scratch folder.
STAND_INS = "stand-ins"  # holds the toolkit and every other package
SURROUNDINGS = "source"  # holds the project's copy, a few levels down
_LINK = re.compile(r"-l:?(?:lib(?=.*\.(?:so|a)))?([\w+-]+).*")
_NVCC_FLAGS = ("-lineinfo", "-link", "-lib", "-ltoir")
Settings = dict[str, str]  # environment variables


@dataclass(frozen=True)
class Limits:
    script_seconds: int = 60  # for one run of a project's script
    configure_seconds: int = 300  # for all of a project's configures together
    trace_bytes: int = 2**27  # CMake's trace of a loop over a file's bytes would fill the disk


class Wish(NamedTuple):
    """What a script looks for, and does without."""

    kind: str  # import or include
    name: str
    version: str


@dataclass(frozen=True)
class Extension:
    """A native file of the wheel. Its other paths start at the project's root."""

    name: str
    sources: list[str]
    cuda_sources: list[str] = field(default_factory=list)  # those that nvcc compiles
    include_dirs: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)  # of its compiles and its link
    is_module: bool = False  # the build says that Python imports it, where no source may show it
    file: str = ""  # from site-packages, where the build did not name it

    @property
    def links(self) -> set[str]:
        names = {match[1] for match in map(_LINK.fullmatch, self.flags) if match}
        return {name for name in names if f"-l{name}" not in _NVCC_FLAGS}

    @property
    def links_torch(self) -> bool:
        return not self.links.isdisjoint(("torch", "torch_cpu"))

    @property
    def links_cuda(self) -> bool:
        own = {link for library in toolkits.libraries() for link in library.links}
        return any(link.removesuffix("_static") in own for link in self.links)


@dataclass(frozen=True)
class Call:
    """How a build runs CMake or meson."""

    tool: str
    source: str
    options: list[str]  # each like -DNAME=VALUE
    env: Settings


@dataclass
class Configured:
    """What CMake or meson said."""

    targets: list[dict[str, Any]] = field(default_factory=list)  # for rehearsal/build_tools.py
    programs: list[Extension] = field(default_factory=list)  # that it builds besides
    packages: list[str] = field(default_factory=list)  # that it needs, by its own names
    wishes: list[str] = field(default_factory=list)  # those that it did without
    unmet: list[str] = field(default_factory=list)  # CUDA libraries that it looked for in vain
    downloads: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # each command that failed, and why
    missing: list[str] = field(default_factory=list)  # files of the project's
    options: list[str] = field(default_factory=list)  # that could be turned on, as -DNAME=VALUE
    scripts: list[str] = field(default_factory=list)
    needs_old_cmake: bool = False
    error: str | None = None


@dataclass(frozen=True)
class Outcome:
    extensions: list[Extension] = field(default_factory=list)
    setup: dict[str, Any] = field(default_factory=dict)  # the metadata that setup() was given
    variables: dict[str, str | None] = field(default_factory=dict)  # read, with their defaults
    imports: list[str] = field(default_factory=list)
    scripts: list[str] = field(default_factory=list)  # the project's files that ran
    programs: list[str] = field(default_factory=list)  # that it ran, and that have no stand-in
    downloads: list[str] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)  # that no stand-in could answer
    wishes: dict[str, list[str]] = field(default_factory=dict)  # by "KIND NAME", who asked
    calls: list[Call] = field(default_factory=list)
    configured: list[Configured] = field(default_factory=list)
    is_waiting: bool = False  # it stopped at its last call
    asked_arch: bool = False
    error: str | None = None
    missing: str | None = None  # the module whose absence was that error

    def said(self, key: str) -> list[str]:
        """One of Configured's lists, for all calls together."""
        return list(dict.fromkeys(x for own in self.configured for x in getattr(own, key)))


@dataclass
class Findings:
    wanted: Outcome  # on a machine with a GPU
    extensions: list[Extension] = field(default_factory=list)
    optional: dict[str, list[Extension]] = field(default_factory=dict)  # by the switch for them
    master_switch: str | None = None  # turns on each of those whose own is not set
    wishes: dict[str, Wish] = field(default_factory=dict)  # without which one of those is skipped
    idle_switches: list[str] = field(default_factory=list)  # for others, which stayed unbuilt
    cpu_only: list[Extension] = field(default_factory=list)  # what is built with no CUDA at all
    switches: Settings = field(default_factory=dict)  # for the CUDA variants
    shared: Settings = field(default_factory=dict)  # for every variant
    folders: list[str] = field(default_factory=list)  # those of them that replace a download
    arch_lists: Settings = field(default_factory=dict)
    arch_floor: Arch | None = None  # the oldest that those variables accept
    conditions: dict[str, str] = field(default_factory=dict)  # for each module of a single arch
    lost_defines: list[str] = field(default_factory=list)  # when an old arch is in the list
    questions: list[str] = field(default_factory=list)  # whose answer changes what is built
    needs_gpu_answer: bool = False
    cuda_floor: str | None = None

    def every_extension(self) -> list[Extension]:
        return self.extensions + [e for added in self.optional.values() for e in added]


def joined(*settings: Settings) -> Settings:
    """A later value replaces an earlier one, but options add up."""
    found: Settings = {}
    for name, value in (pair for own in settings for pair in own.items()):
        found[name] = f"{found[name]} {value}" if name in found and value[:2] == "-D" else value
    return found
