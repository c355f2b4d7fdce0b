"""Reads what CMake's File API says of a configured project."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from recipe_gen.discovery.build_systems.toolchain import Toolchain, without_our_arch
from recipe_gen.discovery.static import scan

QUERIES = ("codemodel-v2",)
_LIBRARIES = ("SHARED_LIBRARY", "MODULE_LIBRARY")
_OFF = r"(?i:OFF|FALSE|NO|0|)"
Target = dict[str, Any]


def _parts(target: Target, by_id: Mapping[str, Target]) -> Iterator[Target]:
    """Itself, and the static and object libraries that it takes in."""
    yield target
    link = [f["fragment"] for f in target.get("link", {}).get("commandFragments", ())]
    inputs = " ".join([*link, *(source["path"] for source in target["sources"])])
    for other in (by_id.get(need["id"]) for need in target.get("dependencies", ())):
        if other and other["type"] == "STATIC_LIBRARY" and other["nameOnDisk"] in inputs:
            yield from _parts(other, by_id)
        elif other and other["type"] == "OBJECT_LIBRARY" and f"/{other['name']}.dir/" in inputs:
            yield other


def _product(parts: Sequence[Target], top: Path, toolchain: Toolchain) -> dict[str, Any]:
    sources, cuda_sources, folders, flags = [], [], [], []
    for part in parts:
        groups = part.get("compileGroups", [])
        objects = " ".join(source["path"] for source in part["sources"])
        for source in part["sources"]:
            path, index = toolchain.relative(top / source["path"]), source.get("compileGroupIndex")
            # FindCUDA compiles by commands of its own.
            is_by_command = path.endswith(".cu") and f"_generated_{Path(path).name}.o" in objects
            if is_by_command or (index is not None and groups[index]["language"] == "CUDA"):
                cuda_sources.append(path)
            if is_by_command or index is not None or path.endswith((".pyx", ".i")):
                sources.append(path)
        for group in groups:
            folders += [
                toolchain.relative(include["path"]) for include in group.get("includes", ())
            ]
            flags += [f"-D{define['define']}" for define in group.get("defines", ())]
            flags += " ".join(
                f["fragment"] for f in group.get("compileCommandFragments", ())
            ).split()
    link = " ".join(f["fragment"] for f in parts[0].get("link", {}).get("commandFragments", ()))
    is_generated = any(not (toolchain.root / source).exists() for source in sources)
    return {
        "sources": list(dict.fromkeys(sources)),
        "cuda_sources": cuda_sources,
        "include_dirs": list(dict.fromkeys(folders)),
        "flags": without_our_arch([*dict.fromkeys(flags), *toolchain.link_flags(link.split())]),
        "is_module": is_generated and parts[0]["type"] == "MODULE_LIBRARY",
    }


def _copies(file: Path, installer: Mapping[str, Any]) -> Iterator[str]:
    """Where install(FILES) or install(DIRECTORY) puts a built file, from its destination."""
    for path in installer.get("paths", ()) if installer["type"] in ("file", "directory") else ():
        source, name = (
            (path, Path(path).name) if isinstance(path, str) else (path["from"], path["to"])
        )
        if re.fullmatch(rf"{re.escape(str(file))}[.\d]*", source):
            yield name
        elif file.is_relative_to(source):
            yield os.path.join(name, file.relative_to(source))


def _installs(target: Target, installers: Sequence[Any], folder: Path) -> Iterator[tuple[str, str]]:
    file = folder / target["artifacts"][0]["path"]
    for own in (own for own in installers if not own.get("isExcludeFromAll")):
        is_target = own.get("targetId") == target["id"]
        for name in [target["nameOnDisk"]] if is_target else _copies(file, own):
            yield os.path.join(own["destination"], name), own["component"]


def _installed(directories: Sequence[Any], folder: Path, index: int = 0) -> Iterator[Any]:
    """Only a parent's install script shows that a directory was added with EXCLUDE_FROM_ALL."""
    yield (entry := directories[index])
    script = folder / entry["build"] / "cmake_install.cmake"
    text = scan.read(script) if script.exists() else ""
    for child in entry.get("childIndexes", ()):
        if f'"{folder / directories[child]["build"] / script.name}"' in text:
            yield from _installed(directories, folder, child)


def targets(folder: Path, top: Path, toolchain: Toolchain) -> list[Target]:
    """Each shared library, and each target that has one built."""
    reply = folder / ".cmake/api/v1/reply"

    def read(entry: Mapping[str, Any]) -> Any:
        return json.loads((reply / entry["jsonFile"]).read_bytes())

    index = json.loads(max(reply.glob("index-*.json")).read_bytes())
    model = read(index["reply"][QUERIES[0]])["configurations"][0]
    by_id = {entry["id"]: read(entry) for entry in model["targets"]}
    installed = _installed(model["directories"], folder)
    installers = [own for entry in installed for own in read(entry)["installers"]]
    found = []
    for target in by_id.values():
        needs = [by_id[n["id"]]["name"] for n in target.get("dependencies", ()) if n["id"] in by_id]
        row = {"name": target["name"], "needs": needs, "file": "", "installs": []}
        if target["type"] in (*_LIBRARIES, "STATIC_LIBRARY"):
            row["file"] = target["artifacts"][0]["path"]
            row["installs"] = list(_installs(target, installers, folder))
            row["product"] = _product(list(_parts(target, by_id)), top, toolchain)
        found.append(row)
    return found


def options(folder: Path, scripts: Sequence[Path]) -> list[str]:
    """The cache's options that are off, and the variables that scripts test and never declare."""
    cache = scan.read(path) if (path := folder / "CMakeCache.txt").exists() else ""
    values = dict(re.findall(r"(?m)^(\w+):\w+=(.*)$", cache))
    text = re.sub(r"#.*", "", "\n".join(map(scan.read, scripts)))
    off = re.findall(rf"(?m)^(?!CMAKE_|CUDA_)(\w+):(?:BOOL|STRING|UNINITIALIZED)={_OFF}$", cache)
    tested = re.findall(r"(?i:if)\s*\(\s*(?:NOT |DEFINED )?(?:\$\{)?([A-Z_]+)\}?\s*\)", text)
    undeclared = [
        name
        for name in tested
        if name not in values
        and not name.startswith("CMAKE_")
        and not re.search(rf"(?i:set)\s*\(\s*{name}\s+(?!\$ENV)|_FOUND$", f"{text} {name}")
    ]
    compared = re.findall(r"(\w+)\}?\"?\s+(?:STREQUAL|MATCHES)\s+\"?((?i:cuda))\b", text)
    chosen = [f"-D{name}={value}" for name, value in compared if name.isupper()]
    return list(dict.fromkeys([*(f"-D{name}=ON" for name in off + undeclared), *chosen]))
