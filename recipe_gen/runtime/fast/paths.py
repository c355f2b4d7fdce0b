"""Gives the project and the environment fixed names in __FILE__ and in debug information.

A compile's input is then the same in any work folder and under any Python, and so is its cache key.
A file whose own code asks for its path keeps the real names, since it may open what lies there.
"""

from __future__ import annotations

import gc
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ..toolchain.context import folder
from . import origins, safe_text
from .safe_flags import NotKnownSafe

PROJECT, TORCH, PYTHON = "/src", "/torch", "/python"
_PROJECT_FILES = ("setup.py", "pyproject.toml", "CMakeLists.txt", "meson.build")
_MARKER = re.compile(r'(\n# \d+ ")([^\n]*)"')
_OWN_PATH = re.compile(rb"__FILE__|__BASE_FILE__|__builtin_FILE|source_location")


class Text(NamedTuple):
    """A preprocessed file, as it is handed to a compiler."""

    digest: str
    size: int
    whole_size: int
    lacks_bindings: bool
    gpu_variables: list[str]  # which the host pass must declare too
    files: dict[str, int]  # that were read for it, each with its origin


def project_of(source: str) -> Path:
    """The outermost folder with a build file."""
    parents = Path(os.path.abspath(source)).parents
    found = [p for p in parents if any((p / name).is_file() for name in _PROJECT_FILES)]
    return found[-1] if found else parents[0]


def stable(source: str, includes: Iterable[str], env: Mapping[str, str]) -> dict[str, str]:
    """A name for each folder. Where one is within another, the later counts."""
    names = {os.getcwd(): f"{PROJECT}/build", str(project_of(source)): PROJECT}
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX", "BUILD_PREFIX", "PREFIX"):
        names[env.get(variable, "")] = f"/{variable.lower()}"
    names[str(folder())] = "/forcing"
    # gcc may resolve the links in a system folder's path.
    folders = (os.path.join(os.getcwd(), given) for given in includes)
    for include in (path for given in folders for path in (given, os.path.realpath(given))):
        if os.path.isfile(f"{include}/Python.h"):
            names[include] = PYTHON
        elif os.path.isdir(f"{include}/c10") and os.path.isdir(f"{include}/ATen"):
            names[include] = TORCH
        elif "/site-packages/" in include and not any(
            include.startswith(f"{known}/") for known, name in names.items() if name == TORCH
        ):
            names[include.rpartition("/site-packages/")[0] + "/site-packages"] = "/site-packages"
    usable = (old for old in names if old.startswith("/") and old.rstrip("/") and "=" not in old)
    return {old.rstrip("/"): names[old] for old in sorted(usable, key=len)}


def of_libraries(
    names: Mapping[str, str], includes: Iterable[str], libraries: Mapping[str, int]
) -> dict[str, str]:
    """The part of `names` that is for the headers of torch, pybind11 and Python."""
    kept = {}
    for include in includes:
        for name in ("", "pybind11", *origins.TORCH_FOLDERS):
            path = os.path.join(os.getcwd(), include, name).rstrip("/")
            is_library = libraries.get(os.path.realpath(path), origins.PROJECT) >= origins.TORCH
            if is_library and "=" not in path:
                kept[path] = renamed(f"{path}/", names).rstrip("/")
    return kept


def asks_for_its_path(code: bytes) -> bool:
    return bool(_OWN_PATH.search(code))


def renamed(path: str, names: Mapping[str, str]) -> str:
    whole = path if path.startswith(("/", "<")) else os.path.join(os.getcwd(), path)
    old = max((old for old in names if whole.startswith(f"{old}/")), key=len, default="")
    return names[old] + whole[len(old) :] if old else path


def _rewritten(text: str, names: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """Preprocessed text with those names in its line markers, and the new name of each file."""
    seen: dict[str, str] = {}

    def marker(match: re.Match[str]) -> str:
        if match[2] not in seen:
            seen[match[2]] = renamed(match[2], names)
        return f'{match[1]}{seen[match[2]]}"'

    text = _MARKER.sub(marker, "\n" + text)[1:]
    return text, {re.sub(r"\\(.)", r"\1", old): new for old, new in seen.items()}


def _rewrite(
    file: Path, mode: str, names: Mapping[str, str], libraries: Mapping[str, int], wanted: set[str]
) -> Text:
    whole = os.fsdecode(file.read_bytes())
    safe_text.check_preprocessed(whole)
    whole, new_names = _rewritten(whole, names)
    files = {path: origins.origin_of(path, libraries) for path in new_names if os.path.isfile(path)}
    text, lacks_bindings = whole, False
    gpu_variables: list[str] = []
    if mode != "whole" and any(origin >= origins.TORCH for origin in files.values()):
        from .lean import trim

        by_name: dict[str, int] = {}
        for path, name in new_names.items():  # if two files get one name, the project's counts
            by_name[name] = min(files.get(path, origins.PROJECT), by_name.get(name, origins.PYTHON))
        text, lacks_bindings, gpu_variables = trim.shaken(whole, by_name, mode == "device", wanted)
    if file.name == "host.ii":  # the only text that reaches the assembler
        safe_text.check_assembly(text)
    file.write_bytes(data := os.fsencode(text))
    digest = hashlib.sha1(data).hexdigest()
    return Text(digest, len(text), len(whole), lacks_bindings, gpu_variables, files)


def main(file: str, mode: str, names: str, libraries: str, *wanted: str) -> None:
    """Rewrites a preprocessed file. Modes: device, host, whole.

    FILE.json gets its Text, or a string that says why it must be compiled as written.
    """
    gc.disable()
    result: Text | str
    try:
        result = _rewrite(Path(file), mode, json.loads(names), json.loads(libraries), set(wanted))
    except NotKnownSafe as reason:
        result = str(reason)
    Path(f"{file}.json").write_text(json.dumps(result))
    os._exit(0)  # to free it all would take long
