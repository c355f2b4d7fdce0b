"""The files that simulated tools write. Each holds a description of what would have gone into it.

So a project's own code can link, copy and rename them, and the wheel's folder shows the result.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from . import is_own, world

Product = dict[str, Any]  # an Extension of findings.py, without its name
_MARK = b"recipe-gen product\n"
_LISTS = ("sources", "cuda_sources", "include_dirs", "flags")
_written: set[Path] = set()
_kept: list[tuple[Path, Path]] = []  # what the project has deleted, and a link to each


class Finished:
    """Ends the run, where no `except` or `finally` of the project's can interfere."""

    action: Callable[[], NoReturn]


def relative(paths: Iterable[Any]) -> list[str]:
    return [os.path.relpath(str(path), world["root"]) for path in paths]


def merged(*parts: Product) -> Product:
    found: Product = {
        key: list(dict.fromkeys(value for part in parts for value in part.get(key, ())))
        for key in _LISTS
    }
    return found | {"is_module": any(part.get("is_module") for part in parts)}


def write(path: str | Path, product: Product) -> None:
    path = Path(os.path.abspath(path))
    if path.is_relative_to(world["scratch"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_MARK + json.dumps(product).encode())
        _written.add(path)


def read(path: str | Path) -> Product | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return json.load(file) if file.read(len(_MARK)) == _MARK else None
    return None


def linked(
    inputs: Iterable[str], libraries: Iterable[str], folders: Iterable[str]
) -> list[Product]:
    """What a link takes in: objects and static libraries."""
    archives = (f"{folder}/lib{name}.a" for folder in folders for name in libraries)
    files = [*(file for file in inputs if ".so" not in Path(file).suffixes), *archives]
    return [product for file in files if (product := read(file))]


def under(folder: str | Path) -> Iterator[tuple[str, Product]]:
    """The shared libraries, each with its path from the folder."""
    for path in sorted(Path(folder).glob("**/*.so*")):
        if product := read(path):
            _written.add(path)
            yield str(path.relative_to(folder)), product


def keep_deleted(event: str, arguments: Any) -> None:
    """An audit hook. One run of a script may delete what the next needs."""
    if event in ("shutil.rmtree", "os.remove", "os.rename") and is_own(arguments[0]):
        path = Path(os.path.abspath(arguments[0]))
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            link = Path(world["scratch"], f"kept-{len(_kept)}")
            with contextlib.suppress(OSError):
                os.link(file, link)
                _kept.append((file, link))


def reset() -> None:
    """So that the next run finds no product, and misses no source."""
    for file, link in _kept[:]:
        if not file.exists() and not read(link):
            file.parent.mkdir(parents=True, exist_ok=True)
            os.link(link, file)
    for path in _written:
        path.unlink(missing_ok=True)
    for _, link in _kept:
        link.unlink()
    shutil.rmtree(world["build"], ignore_errors=True)
