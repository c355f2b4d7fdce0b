"""What an extension's C++ and CUDA sources show: its kernels, its libraries, what is missing."""

import functools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from recipe_gen.discovery.findings import STAND_INS, Extension
from recipe_gen.discovery.static.scan import read
from recipe_gen.model import toolkits

_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*([<"])([^>"\n]+)', re.MULTILINE)
_CYTHON_INCLUDE = re.compile(r"""(?m)^\s*(?:cdef extern from|include) ["'](<?)([^>"']+)""")
_OF_CUDA = re.compile(r"(ATen|c10)/cuda/.*|cuda\.h")
_KERNEL = re.compile(r"__global__|<<<|\b(thrust|cub)::")
# Headers that define no kernel, and launch none.
_WITH_NO_KERNEL = re.compile(
    r"\w+|(std\w*|string|math|assert|time|unistd|inttypes|limits|float|memory|Python)\.h"
    r"|cooperative_groups\.h"
    r"|(cuda|cublas|cufft|cusparse|cusolver|nvrtc)\w*\.h|(pybind11|nanobind|numpy|sys)/.*"
    r"|torch/(extension|script|torch|types)\.h"
)
_LAUNCH_ONLY = re.compile(r"\btemplate\s*<[^;{}]*>[^;{}]*\b__global__\b[^;{}]*\)\s*;")


class Reach(NamedTuple):
    files: list[Path]  # the sources, and the project's headers that they include
    outside: set[str]  # the headers that the project lacks


def defines(extension: Extension) -> frozenset[str]:
    return frozenset(flag[2:].partition("=")[0] for flag in extension.flags if flag[:2] == "-D")


def certain(text: str, defined: frozenset[str]) -> str:
    """The code that is compiled whatever the headers define, without comments."""
    text = _STRING_OR_COMMENT.sub(lambda match: match[1] or " ", text).replace("\\\n", " ")
    text = re.sub(r"\A\s*#\s*ifndef\s+(\w+)\s*#\s*define\s+\1\b", "", text)  # an include guard
    kept: list[str] = []
    conditions: list[bool] = []
    for line in text.splitlines():
        directive = re.match(r"\s*#\s*(if|el|endif)", line)
        if not directive:
            kept += [line] if all(conditions) else []
        elif directive[1] == "if":
            name = re.fullmatch(r"\s*#\s*(?:ifdef\s+|if\s+defined\W+)(\w+)\W*", line)
            conditions.append(bool(name and name[1] in defined))
        elif conditions:
            conditions[-1:] = [False] if directive[1] == "el" else []
    return "\n".join(kept)


@functools.cache
def _includes(path: Path, defined: frozenset[str] | None = None) -> list[tuple[str, str]]:
    """With `defined`, only the certain ones."""
    text = read(path)
    if path.suffix in (".pyx", ".pxd", ".pxi"):
        own = [("", f"{path.stem}.pxd")] * path.with_suffix(".pxd").is_file()
        return own + _CYTHON_INCLUDE.findall(text)
    if defined is not None and _INCLUDE.search(text):
        *_, last = _INCLUDE.finditer(text)
        text = certain(text[: last.end() + 1], defined)
    return _INCLUDE.findall(text)


@functools.cache
def _resolve(folders: tuple[Path, ...], name: str) -> Path | None:
    paths = (os.path.normpath(os.path.join(folder, name)) for folder in folders)
    return next(map(Path, filter(os.path.isfile, paths)), None)


@functools.cache
def _reach(
    files: tuple[Path, ...], folders: tuple[Path, ...], defined: frozenset[str] | None
) -> Reach:
    found = Reach([file for file in files if file.is_file()], set())
    visited = set(found.files)
    for file in found.files:
        for _, name in _includes(file, defined):
            header = _resolve((file.parent,), name) or _resolve(folders, name)
            if header is None:
                found.outside.add(name)
            elif header not in visited:
                visited.add(header)
                found.files.append(header)
    return found


def reach(
    root: Path, extension: Extension, is_certain: bool = False, sources: Sequence[str] = ()
) -> Reach:
    folders = tuple(root / name for name in extension.include_dirs if not name.startswith(".."))
    files = tuple(root / source for source in sources or extension.sources)
    return _reach(files, folders, defines(extension) if is_certain else None)


def needs_cuda(root: Path, extension: Extension) -> bool:
    """Whether it cannot be built without the toolkit."""
    if extension.cuda_sources or extension.links_cuda:
        return True
    headers = reach(root, extension, is_certain=True).outside
    return bool(cuda_libraries(headers, ()) or any(map(_OF_CUDA.fullmatch, headers)))


def has_kernels(root: Path, extension: Extension) -> bool:
    """In doubt, what nvcc compiles has some."""
    if not (sources := extension.cuda_sources):
        return False
    if not all((root / source).is_file() and (root / source).stat().st_size for source in sources):
        return True
    own = {root / source for source in sources}
    for file in reach(root, extension, sources=sources).files:
        code = _STRING_OR_COMMENT.sub("", read(file))
        # A header's device functions come to nothing until a kernel calls them.
        if _KERNEL.search(code) or (file in own and "__device__" in code):
            return True
    return not all(map(_WITH_NO_KERNEL.fullmatch, reach(root, extension, True, sources).outside))


def launches_across_files(root: Path, extension: Extension) -> bool:
    """Whether a kernel template is declared without its body."""
    files = (root / source for source in extension.cuda_sources[:200])
    return any(_LAUNCH_ONLY.search(read(file)) for file in files if file.is_file())


def missing_files(root: Path, extension: Extension) -> list[str]:
    """Its absent sources, and the absent headers that can only have been the project's own."""
    sources = [source for source in extension.sources if f"/{STAND_INS}/" not in source]
    missing = [source for source in sources if not (root / source).is_file()]
    for source in set(sources) - set(missing):
        folders = ((root / source).parent, *(root / name for name in extension.include_dirs))
        unresolved = [
            n for mark, n in _includes(root / source) if mark == '"' and not _resolve(folders, n)
        ]
        own = [
            n
            for n in unresolved
            if re.fullmatch(r"\..*|\w+\.cuh", n) or n.startswith(Path(source).stem + ".")
        ]
        code = certain(read(root / source), frozenset()) if own else ""
        missing += [name for name in own if f'"{name}"' in code]
    return sorted(set(missing))


def cuda_libraries(headers: Iterable[str], links: Iterable[str]) -> list[str]:
    headers, links = set(headers), {link.removesuffix("_static") for link in links}
    return [
        library.name
        for library in toolkits.libraries()
        if links & set(library.links) or any(re.fullmatch(library.headers, h) for h in headers)
    ]
