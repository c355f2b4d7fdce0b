"""Makes `build_ext -j` safe.

setuptools builds extensions in threads that share one compiler object, which torch changes as it
goes, and one folder of objects. Here each extension gets a process and a folder of its own.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .context import ON_WINDOWS, note


def prepare(folder: Path, target: Mapping[str, Any], env: dict[str, str]) -> None:
    """The hooks do it all."""


def build_apart(command: Any, extension: Any) -> None:
    command.build_temp = os.path.join(command.build_temp, extension.name)
    with command._filter_build_errors(extension):
        command.build_extension(extension)


def _build_all(command: Any) -> None:
    limit = int(os.environ.get("MAX_JOBS") or 1) if command.parallel is True else command.parallel
    processes: list[Any] = []
    for extension in command.extensions:
        while len(running := [p.sentinel for p in processes if p.is_alive()]) >= limit:
            multiprocessing.connection.wait(running)
        note("built an extension in a process and folder of its own")
        fork = multiprocessing.get_context("fork")
        processes.append(
            fork.Process(target=build_apart, args=(command, extension), name=extension.name)
        )
        processes[-1].start()
    for process in processes:
        process.join()
    if failed := [process.name for process in processes if process.exitcode]:
        raise SystemExit(f"error: {', '.join(failed)} did not build")


def _patch(module: Any) -> None:
    step = module.build_ext  # Windows cannot fork, so there they take turns
    step._build_extensions_parallel = step._build_extensions_serial if ON_WINDOWS else _build_all


HOOKS = {"distutils.command.build_ext": _patch, "setuptools._distutils.command.build_ext": _patch}
