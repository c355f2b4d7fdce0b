"""A manifest as resolved: all that a format needs. A format spells it, and decides nothing."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from recipe_gen.model.conditions import Condition, Entry
from recipe_gen.model.entries import Jinja
from recipe_gen.model.manifest import Build, Manifest
from recipe_gen.model.variant import Variant


class Source(NamedTuple):
    """Paths are relative to the recipe's folder."""

    url: str | Jinja | None
    path: str | None
    sha256: str | None
    git: str | None
    rev: str | Jinja | None
    folder: str | None
    file_name: str | None
    patches: list[Entry]
    when: Condition


class Script(NamedTuple):
    name: str  # of its files, without their ending
    build: Build  # its steps. With no `install`, pip takes that place.
    subdirectory: str  # the project's, for pip
    pointers: list[str]  # variables that tell it where its sibling outputs are installed
    tools: list[Entry]  # its build requirements
    package: str  # whose record of the arch list it writes, if that follows torch's


class Test(NamedTuple):
    requires: list[Entry]
    imports: list[Entry]
    commands: list[Entry]
    files: list[Entry]
    source_files: list[Entry]


class Output(NamedTuple):
    name: str
    skip: list[Condition]  # besides the plan's
    demote: list[Condition]  # each that holds makes a solver like it less
    requirements: Mapping[str, list[Entry]]  # by the manifest's names for the sections
    script: Script | None  # None in a metapackage, and in a part of the plan's shared build
    files: list[Entry]  # its part of the shared build
    for_each_python: bool
    abi3: bool
    entry_points: list[Entry]
    missing_libraries: list[Entry]
    test: Test

    @property
    def is_metapackage(self) -> bool:
        return not (self.script or self.files)


class Runtime(NamedTuple):
    """What a recipe uses of recipe-gen-runtime, and how it gets that."""

    is_carried: bool  # or else it depends on the conda package
    features: frozenset[str]  # see formats/runtime_files.py
    op_test: Mapping[str, Any] | None  # what the op test expects
    forcing: Mapping[str, Any] | None  # the forced toolchain's settings, by variant


class Plan(NamedTuple):
    manifest: Manifest  # for what is passed on as written, such as the summary
    variants: Mapping[str, Variant]  # by the name that the script and the op test know it by
    pythons: tuple[str, ...]
    skip: list[Condition]
    build_offsets: list[Entry]  # what to add to the build number; the first that holds counts
    sources: list[Source]
    only_version: str | None  # set if the source would stay as it is under a new version
    shared_build: Output | None  # set if outputs divide one build's files
    outputs: list[Output]
    runtime: Runtime
    is_feedstock: bool

    @property
    def platforms(self) -> list[str]:
        return list(dict.fromkeys(variant.platform for variant in self.variants.values()))

    @property
    def has_windows(self) -> bool:
        return any(variant.is_windows for variant in self.variants.values())

    @property
    def is_forced(self) -> bool:
        return self.runtime.forcing is not None

    @property
    def has_cuda(self) -> bool:
        return any(variant.toolkit for variant in self.variants.values())

    def only(self, is_windows: bool) -> "Plan":
        """With the variants that one shell builds."""
        kept = {label: v for label, v in self.variants.items() if v.is_windows == is_windows}
        return self._replace(variants=kept)

    @property
    def has_jetson(self) -> bool:
        return any(variant.jetson for variant in self.variants.values())

    @property
    def scripts(self) -> list[Script]:
        builds = [self.shared_build, *self.outputs]
        return [build.script for build in builds if build and build.script]
