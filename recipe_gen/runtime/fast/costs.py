"""The log in which a build's jobs tell the launcher what is planned and what each file cost."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .system import build_folder

_LOG = "costs"  # with one JSON list on each line: a kind of entry, and its value
_NINJA_SOURCE = re.compile(r"(?m)^build \S+\.o: \S+ (\S+)")


class FileCost(NamedTuple):
    source: str
    seconds: float  # in all its jobs
    is_done: bool
    size: int = 0  # of the preprocessed texts that were compiled
    whole_size: int = 0  # of the same, before lean headers
    is_copy: bool = False  # of the object of an identical compile


def _append(kind: str, value: object) -> None:
    with (build_folder() / _LOG).open("a") as file:
        file.write(json.dumps([kind, value]) + "\n")


def log_setuptools_sources(sources: Iterable[str]) -> None:
    _append("setuptools", [str(source) for source in sources])


def log_ninja_sources() -> None:
    """Those of the first build.ninja that a compile runs beside."""
    ninja_file, mark = Path("build.ninja"), build_folder() / "counted"
    if ninja_file.exists() and not mark.exists():
        mark.touch()
        _append("ninja", _NINJA_SOURCE.findall(ninja_file.read_text("latin-1")))


def log_file(cost: FileCost) -> None:
    _append("file", cost)


class CostLog:
    """Reads the log as it grows."""

    def __init__(self, folder: Path) -> None:
        self.files: list[FileCost] = []
        self._planned: dict[str, list[str]] = {"setuptools": [], "ninja": []}
        self._path, self._offset = folder / _LOG, 0
        self._path.touch()

    def update(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole_lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, whole_lines))
        for kind, value in map(json.loads, whole_lines):
            if kind == "file":
                self.files.append(FileCost(*value))
            else:
                self._planned[kind] += value

    @property
    def done(self) -> list[FileCost]:
        return [cost for cost in self.files if cost.is_done]

    @property
    def planned_sources(self) -> list[str]:
        return self._planned["setuptools"] or self._planned["ninja"]
