"""Follows the #include lines of an extension's sources."""

import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from recipe_gen.discovery.results import Extension
from recipe_gen.discovery.static import preprocessor
from recipe_gen.discovery.static.scan import read

_C_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*([<"])([^>"\n]+)', re.MULTILINE)
_CYTHON_INCLUDE = re.compile(r"""(?m)^\s*(?:cdef extern from|include) ["']<?([^>"']+)""")


class Include(NamedTuple):
    name: str
    is_quoted: bool = False  # as in #include "name"


class Closure(NamedTuple):
    files: list[Path]  # the sources, and all of the project's headers that they lead to
    external_headers: set[str]  # those that they include, and that the project does not have


def _cython_includes(path: Path) -> list[Include]:
    names = _CYTHON_INCLUDE.findall(read(path))
    if path.with_suffix(".pxd").is_file():  # Cython reads it unasked
        names.insert(0, f"{path.stem}.pxd")
    return [Include(name) for name in names]


@functools.cache
def in_file(path: Path, macros: frozenset[str] | None = None) -> list[Include]:
    """With `macros`, only the includes that are certain when just those are defined."""
    if path.suffix in (".pyx", ".pxd", ".pxi"):
        return _cython_includes(path)
    text = read(path)
    if macros is not None and (matches := list(_C_INCLUDE.finditer(text))):
        up_to_last_include = text[: matches[-1].end() + 1]  # the rest would only take time
        text = preprocessor.certain_code(up_to_last_include, macros)
    return [Include(name, bracket == '"') for bracket, name in _C_INCLUDE.findall(text)]


@functools.cache
def resolve(name: str, folders: tuple[Path, ...]) -> Path | None:
    for folder in folders:
        path = os.path.normpath(os.path.join(folder, name))
        if os.path.isfile(path):
            return Path(path)
    return None


@functools.cache
def _closure(
    sources: tuple[Path, ...], folders: tuple[Path, ...], macros: frozenset[str] | None
) -> Closure:
    files = [source for source in sources if source.is_file()]
    visited = set(files)
    external_headers = set()
    for file in files:  # which grows as headers are found
        for include in in_file(file, macros):
            header = resolve(include.name, (file.parent,)) or resolve(include.name, folders)
            if header is None:
                external_headers.add(include.name)
            elif header not in visited:
                visited.add(header)
                files.append(header)
    return Closure(files, external_headers)


def closure(root: Path, extension: Extension, *, only_certain: bool = False) -> Closure:
    """With `only_certain`, an #include that a condition may turn off is not followed."""
    sources = tuple(root / source for source in extension.sources)
    folders = tuple(root / name for name in extension.include_dirs if not name.startswith(".."))
    macros = preprocessor.defined_macros(extension) if only_certain else None
    return _closure(sources, folders, macros)


def external_headers(
    root: Path, extensions: Iterable[Extension], *, only_certain: bool = False
) -> set[str]:
    headers: set[str] = set()
    for extension in extensions:
        headers |= closure(root, extension, only_certain=only_certain).external_headers
    return headers
