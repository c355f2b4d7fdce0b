"""Says which library a header belongs to, from the include roots of the compile.

A header belongs to a library only if it lies in an installed copy of that library. Every other
header is the project's, whatever its folder is called and whoever includes it.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

# The origins of a header. Where there is doubt between two, the lower one is the safe choice.
PROJECT = 0
SYSTEM = 1  # the C and C++ libraries, and CUDA
TORCH = 2
PYTHON = 3  # and pybind11
TRIMMED = (TORCH, PYTHON)  # lean headers may leave out what these declare

TORCH_FOLDERS = ("ATen", "c10", "caffe2", "torch")
_PYTHON_FOLDERS = ("", "cpython", "internal")  # pip installs other packages' headers beside these
_LIBC10 = ("lib/libc10.so", "lib/*-linux-*/libc10.so")
_NVIDIA_WHEEL = re.compile(r"/(?:site|dist)-packages/nvidia/")
_real_folder = functools.lru_cache(None)(os.path.realpath)


def _contains(folder: Path, *patterns: str) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in patterns)


def _libraries_in(root: Path) -> Iterator[tuple[Path, int]]:
    """An installed library is known by what lies beside its headers."""
    prefix = root.parent
    is_torch = (root / "c10").is_dir() and _contains(prefix, *_LIBC10)
    if is_torch:
        yield from ((root / name, TORCH) for name in TORCH_FOLDERS)
        yield root / "fmt", SYSTEM
    if is_torch or _contains(prefix, "share/cmake/pybind11", "lib/cmake/pybind11"):
        yield root / "pybind11", PYTHON
    version = re.match(r"python3\.\d+t?", root.name)
    if version and _contains(prefix.parent, f"lib*/{version[0]}/os.py"):
        yield root, PYTHON
    is_toolkit = (root / "cuda_runtime_api.h").is_file() and _contains(prefix, "lib*/libcudart*")
    if is_toolkit or root.match("targets/*-linux/include"):  # conda's may have only cuBLAS
        yield root, SYSTEM


def library_folders(system_roots: Iterable[str], include_roots: Iterable[str]) -> dict[str, int]:
    """The real path of each library's headers, with their origin."""
    system = [os.path.realpath(root) for root in system_roots]
    folders = dict.fromkeys(system, SYSTEM)
    folders["/usr/local/include"] = PROJECT  # where users install their own
    for root in dict.fromkeys([*system, *map(os.path.realpath, include_roots)]):
        for folder, origin in _libraries_in(Path(root)):
            folders[os.path.realpath(folder)] = origin
    return folders


def origin_of(file: str, folders: Mapping[str, int]) -> int:
    """By the file's real path, so that neither a link nor `..` makes it a library's."""
    folder = _real_folder(os.path.dirname(file))
    if os.path.islink(file):
        folder = os.path.dirname(os.path.realpath(file))
    library = folder
    while library not in folders and library != "/":
        library = os.path.dirname(library)
    origin = folders.get(library, PROJECT)
    if origin == PYTHON and os.path.basename(library) != "pybind11":
        subfolder = folder[len(library) + 1 :]
        return PYTHON if subfolder in _PYTHON_FOLDERS else PROJECT
    if origin == PROJECT and _NVIDIA_WHEEL.search(folder):
        return SYSTEM
    return origin
