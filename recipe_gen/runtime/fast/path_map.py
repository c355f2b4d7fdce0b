"""Gives the project and the environment fixed names in __FILE__ and in debug information.

A compile's input is then the same in any work folder and under any Python, and so is its cache key.
A file whose own code asks for its path keeps the real names, since it may open what lies there.

A path map has the fixed name of each real folder.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ..toolchain.environment import toolchain_folder
from . import origins

PROJECT = "/src"
TORCH = "/torch"
PYTHON = "/python"
TOOLCHAIN = "/forcing"
SCRATCH = "/nvcc"
_SITE_PACKAGES = "/site-packages"

_BUILD_FILES = ("setup.py", "pyproject.toml", "CMakeLists.txt", "meson.build")
_OWN_PATH = re.compile(rb"__FILE__|__BASE_FILE__|__builtin_FILE|source_location")


def _project_folder(source: str) -> Path:
    """The outermost folder with a build file, or else the source's own."""
    parents = Path(os.path.abspath(source)).parents
    for folder in reversed(parents):
        if any((folder / name).is_file() for name in _BUILD_FILES):
            return folder
    return parents[0]


def _spellings(include_roots: Iterable[str]) -> Iterator[str]:
    """gcc may resolve the links in a system folder's path, so each root has two."""
    for root in include_roots:
        absolute = os.path.join(os.getcwd(), root)
        yield absolute
        yield os.path.realpath(absolute)


def _is_within_torch(folder: str, names: Mapping[str, str]) -> bool:
    return any(folder.startswith(f"{real}/") for real, fixed in names.items() if fixed == TORCH)


def _can_be_mapped(folder: str) -> bool:
    return folder.startswith("/") and bool(folder.rstrip("/")) and "=" not in folder


def fixed_names(
    source: str, include_roots: Iterable[str], env: Mapping[str, str]
) -> dict[str, str]:
    """The path map for a compile. Inner folders come last, as gcc takes the last that matches."""
    names = {os.getcwd(): f"{PROJECT}/build", str(_project_folder(source)): PROJECT}
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX", "BUILD_PREFIX", "PREFIX"):
        names[env.get(variable, "")] = f"/{variable.lower()}"
    names[str(toolchain_folder())] = TOOLCHAIN
    for root in _spellings(include_roots):
        if os.path.isfile(f"{root}/Python.h"):
            names[root] = PYTHON
        elif os.path.isdir(f"{root}/c10") and os.path.isdir(f"{root}/ATen"):
            names[root] = TORCH
        elif f"{_SITE_PACKAGES}/" in root and not _is_within_torch(root, names):
            names[root.rpartition(f"{_SITE_PACKAGES}/")[0] + _SITE_PACKAGES] = _SITE_PACKAGES
    folders = sorted(filter(_can_be_mapped, names), key=len)
    return {folder.rstrip("/"): names[folder] for folder in folders}


def libraries_only(
    names: Mapping[str, str], include_roots: Iterable[str], library_folders: Mapping[str, int]
) -> dict[str, str]:
    """The part of a path map that is for the headers of torch, pybind11 and Python."""
    kept = {}
    for root in include_roots:
        for subfolder in ("", "pybind11", *origins.TORCH_FOLDERS):
            folder = os.path.join(os.getcwd(), root, subfolder).rstrip("/")
            origin = library_folders.get(os.path.realpath(folder), origins.PROJECT)
            if origin in origins.TRIMMED and "=" not in folder:
                kept[folder] = apply(f"{folder}/", names).rstrip("/")
    return kept


def uses_own_path(code: bytes) -> bool:
    return bool(_OWN_PATH.search(code))


def apply(path: str, names: Mapping[str, str]) -> str:
    """The fixed name of a file, by the innermost folder of the path map that holds it."""
    is_relative = not path.startswith(("/", "<"))  # gcc's own names are like <built-in>
    absolute = os.path.join(os.getcwd(), path) if is_relative else path
    folders = [folder for folder in names if absolute.startswith(f"{folder}/")]
    if not folders:
        return path
    innermost = max(folders, key=len)
    return names[innermost] + absolute[len(innermost) :]
