"""Reads a configured project's targets through CMake's File API. See cmake-file-api(7)."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from recipe_gen.discovery.build_systems.toolchain import Toolchain, without_forced_arch
from recipe_gen.discovery.results import unique
from recipe_gen.discovery.simulation.protocol import Install, Product, Target
from recipe_gen.discovery.static import scan

Json = Mapping[str, Any]  # an object of the reply

_API_FOLDER = ".cmake/api/v1"
_QUERY = "codemodel-v2"
_LIBRARY_TYPES = ("SHARED_LIBRARY", "MODULE_LIBRARY", "STATIC_LIBRARY")


def request(folder: Path) -> None:
    """Has the next configure of this build folder write a reply."""
    queries = folder / _API_FOLDER / "query"
    queries.mkdir(parents=True, exist_ok=True)
    (queries / _QUERY).touch()


def _words(fragments: Sequence[Json]) -> list[str]:
    return " ".join(fragment["fragment"] for fragment in fragments).split()


def _link_arguments(target: Json) -> list[str]:
    return _words(target.get("link", {}).get("commandFragments", ()))


def _source_paths(target: Json) -> list[str]:
    return [source["path"] for source in target["sources"]]


def _copied_names(file: Path, installer: Json) -> Iterator[str]:
    """Where install(FILES) or install(DIRECTORY) puts a built file, within its destination."""
    if installer["type"] not in ("file", "directory"):
        return
    for entry in installer.get("paths", ()):
        if isinstance(entry, str):
            source, name = entry, Path(entry).name
        else:
            source, name = entry["from"], entry["to"]
        if re.fullmatch(rf"{re.escape(str(file))}[.\d]*", source):  # perhaps with a version
            yield name
        elif file.is_relative_to(source):
            yield os.path.join(name, file.relative_to(source))


class CodeModel:
    def __init__(self, folder: Path, source: Path, toolchain: Toolchain) -> None:
        self._folder = folder
        self._source = source
        self._toolchain = toolchain
        self._replies = folder / _API_FOLDER / "reply"
        index = json.loads(max(self._replies.glob("index-*.json")).read_bytes())
        configuration = self._load(index["reply"][_QUERY])["configurations"][0]
        self._directories = configuration["directories"]
        self._targets = {entry["id"]: self._load(entry) for entry in configuration["targets"]}
        self._installers = list(self._installers_under(self._directories[0]))

    def targets(self) -> list[Target]:
        return [self._target(target) for target in self._targets.values()]

    def embedded_kernels(self) -> list[str]:
        """The sources that are compiled to bare GPU code, which a program loads as data."""
        files = []
        for target in self._targets.values():
            outputs = [artifact["path"] for artifact in target.get("artifacts", ())]
            if any(output.endswith((".fatbin", ".cubin", ".ptx")) for output in outputs):
                files += self._sources(target)[1]
        return files

    def _load(self, reference: Json) -> Any:
        return json.loads((self._replies / reference["jsonFile"]).read_bytes())

    def _installers_under(self, directory: Json) -> Iterator[Json]:
        """Only a parent's install script shows that a child was added with EXCLUDE_FROM_ALL."""
        for installer in self._load(directory)["installers"]:
            if not installer.get("isExcludeFromAll"):
                yield installer
        script = scan.read_if_present(self._install_script(directory))
        for index in directory.get("childIndexes", ()):
            child = self._directories[index]
            if f'"{self._install_script(child)}"' in script:
                yield from self._installers_under(child)

    def _install_script(self, directory: Json) -> Path:
        return Path(self._folder, directory["build"], "cmake_install.cmake")

    def _dependencies(self, target: Json) -> list[Json]:
        ids = [dependency["id"] for dependency in target.get("dependencies", ())]
        return [self._targets[id_] for id_ in ids if id_ in self._targets]

    def _target(self, target: Json) -> Target:
        dependencies = [dependency["name"] for dependency in self._dependencies(target)]
        if target["type"] not in _LIBRARY_TYPES:
            return Target(target["name"], dependencies)
        file = target["artifacts"][0]["path"]
        installs = list(self._installs(target, self._folder / file))
        return Target(target["name"], dependencies, file, installs, self._product(target))

    def _installs(self, target: Json, file: Path) -> Iterator[Install]:
        for installer in self._installers:
            if installer.get("targetId") == target["id"]:
                names = [target["nameOnDisk"]]
            else:
                names = list(_copied_names(file, installer))
            for name in names:
                yield Install(os.path.join(installer["destination"], name), installer["component"])

    def _linked_parts(self, target: Json) -> Iterator[Json]:
        """The target itself, and the static and object libraries that it takes in."""
        yield target
        inputs = " ".join(_link_arguments(target) + _source_paths(target))
        for other in self._dependencies(target):
            if other["type"] == "STATIC_LIBRARY" and other["nameOnDisk"] in inputs:
                yield from self._linked_parts(other)
            elif other["type"] == "OBJECT_LIBRARY" and f"/{other['name']}.dir/" in inputs:
                yield other

    def _sources(self, target: Json) -> tuple[list[str], list[str]]:
        """The files that it compiles, and those of them that nvcc compiles."""
        sources, cuda_sources = [], []
        all_paths = " ".join(_source_paths(target))
        for source in target["sources"]:
            path = self._toolchain.relative(self._source / source["path"])
            language = None
            if "compileGroupIndex" in source:
                language = target["compileGroups"][source["compileGroupIndex"]]["language"]
            if path.endswith(".cu") and f"_generated_{Path(path).name}.o" in all_paths:
                language = "CUDA"  # FindCUDA compiles it with a custom command
            if language or path.endswith((".pyx", ".i")):
                sources.append(path)
            if language == "CUDA":
                cuda_sources.append(path)
        return sources, cuda_sources

    def _product(self, target: Json) -> Product:
        sources, cuda_sources, include_dirs, flags = [], [], [], []
        for part in self._linked_parts(target):
            part_sources, part_cuda_sources = self._sources(part)
            sources += part_sources
            cuda_sources += part_cuda_sources
            for group in part.get("compileGroups", ()):
                include_dirs += [include["path"] for include in group.get("includes", ())]
                flags += [f"-D{define['define']}" for define in group.get("defines", ())]
                flags += _words(group.get("compileCommandFragments", ()))
        link_flags = self._toolchain.link_flags(_link_arguments(target))
        has_generated_source = any(not (self._toolchain.root / file).exists() for file in sources)
        return Product(
            sources=unique(sources),
            cuda_sources=cuda_sources,
            include_dirs=unique(map(self._toolchain.relative, include_dirs)),
            flags=without_forced_arch(unique(flags) + link_flags),
            # Where all sources exist, they show whether it is a module.
            is_module=has_generated_source and target["type"] == "MODULE_LIBRARY",
        )
