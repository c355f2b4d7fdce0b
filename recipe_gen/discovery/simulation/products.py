"""The files that the simulated compilers write. Each describes what would have gone into it.

The project's own code can then link, copy and rename them, and the wheel's folder shows the result.
"""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from . import state
from .protocol import Product

_MAGIC = b"recipe-gen product\n"
_written: set[Path] = set()
_backups: list[tuple[Path, Path]] = []  # each file that the script deleted, and a hard link to it


def relative_to_root(paths: Iterable[object]) -> list[str]:
    return [os.path.relpath(str(path), state.request.root) for path in paths]


def _unique(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(lists)))


def merge(*parts: Product) -> Product:
    return Product(
        sources=_unique(part.sources for part in parts),
        cuda_sources=_unique(part.cuda_sources for part in parts),
        include_dirs=_unique(part.include_dirs for part in parts),
        flags=_unique(part.flags for part in parts),
        is_module=any(part.is_module for part in parts),
    )


def write(path: str | Path, product: Product) -> None:
    path = Path(os.path.abspath(path))
    if path.is_relative_to(state.request.scratch):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_MAGIC + json.dumps(vars(product)).encode())
        _written.add(path)


def read(path: str | Path) -> Product | None:
    """None for a file that is absent, or is not a product."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(len(_MAGIC)) == _MAGIC:
            return Product(**json.load(file))
    return None


def link_inputs(files: list[str], libraries: list[str], library_dirs: list[str]) -> list[Product]:
    """The objects and static libraries that a link takes in."""
    paths = [file for file in files if ".so" not in Path(file).suffixes]
    paths += [f"{folder}/lib{name}.a" for folder in library_dirs for name in libraries]
    return [product for product in map(read, paths) if product]


def shared_libraries(folder: str | Path) -> Iterator[tuple[str, Product]]:
    """Each with its path from the folder."""
    for path in sorted(Path(folder).glob("**/*.so*")):
        if product := read(path):
            _written.add(path)  # the script may have copied it here
            yield str(path.relative_to(folder)), product


def back_up_before_deletion(event: str, arguments: Any) -> None:
    """An audit hook. One run of a script may delete a file that the next run needs."""
    if event not in ("shutil.rmtree", "os.remove", "os.rename"):
        return
    if not state.is_in_project(arguments[0]):
        return
    path = Path(os.path.abspath(arguments[0]))
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        backup = Path(state.request.scratch, f"backup-{len(_backups)}")
        with contextlib.suppress(OSError):
            os.link(file, backup)
            _backups.append((file, backup))


def restore_source_tree() -> None:
    """Brings back the files that the script deleted, and removes every product."""
    for file, backup in list(_backups):
        if not file.exists() and not read(backup):
            file.parent.mkdir(parents=True, exist_ok=True)
            os.link(backup, file)
    for path in _written:
        path.unlink(missing_ok=True)
    for _, backup in _backups:
        backup.unlink()
    shutil.rmtree(state.request.build_folder, ignore_errors=True)
