"""Writes the files of a toolchain's folder, which several builds may share."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path


def digest(value: object) -> str:
    """A short name for a value whose repr is the same in every process."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def write(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    """Writes atomically, and only if the content differs: builds and caches go by the date."""
    data = os.fsencode(content)
    if path.is_file() and path.read_bytes() == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_bytes(data)
    draft.chmod(mode)
    draft.replace(path)


def mirror(original: Path, copy: Path, is_wanted: Callable[[str], object]) -> None:
    """Fills a folder with links to some of the entries of another."""
    copy.mkdir(parents=True, exist_ok=True)
    for name in filter(is_wanted, os.listdir(original)):
        with contextlib.suppress(FileExistsError):
            (copy / name).symlink_to(original / name)
