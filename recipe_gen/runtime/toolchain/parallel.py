"""Makes `build_ext -j` safe.

setuptools builds extensions in threads that share one compiler object, which torch changes as it
goes, and one folder of objects. Here each extension gets a process and a folder of its own.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from .environment import ON_WINDOWS
from .part import BUILD_EXT_MODULES, Part
from .summary import note


def build_in_own_folder(command: Any, extension: Any) -> None:
    """This changes `command`, so it is for a forked process."""
    command.build_temp = os.path.join(command.build_temp, extension.name)
    with command._filter_build_errors(extension):
        command.build_extension(extension)


def _build_extensions_in_processes(command: Any) -> None:
    from .process_pool import run_forked  # too slow an import for each wrapper

    def build(extension: Any, _wait_for_earlier: Callable[[], None]) -> None:
        note("built an extension in a process and folder of its own")
        build_in_own_folder(command, extension)

    limit = int(os.environ.get("MAX_JOBS") or 1) if command.parallel is True else command.parallel
    run_forked([functools.partial(build, extension) for extension in command.extensions], limit)


def _patch_build_ext(module: Any) -> None:
    build_ext = module.build_ext
    if ON_WINDOWS:  # which cannot fork
        build_ext._build_extensions_parallel = build_ext._build_extensions_serial
    else:
        build_ext._build_extensions_parallel = _build_extensions_in_processes


class Parallel(Part):
    def import_hooks(self) -> Mapping[str, Callable[[Any], None]]:
        return dict.fromkeys(BUILD_EXT_MODULES, _patch_build_ext)
