"""The `fast` part of the forced toolchain.

Every Python process and wrapper of the build imports this file, on any system. So the other
modules, which need Linux, are imported only where they are used.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..cmdline import calls
from ..cmdline.calls import Option
from ..toolchain.environment import BUILD_VARIABLE, find_program, path_entries
from ..toolchain.files import write
from ..toolchain.part import BUILD_EXT_MODULES, Part
from ..toolchain.real_compiler import RealCompiler, Result
from ..toolchain.settings import SETTINGS_FILE
from ..toolchain.shims import write_shim

# meson and many CMake projects put any sccache that they find in front of the compiler. There it
# would take nvcc apart itself, and go around the wrapper. So it gets only its own options.
_SCCACHE_SHIM = """#!/bin/sh
case ${{1:--}} in -*) exec {sccache} "$@";; esac
exec "$@"
"""


def _real_sccache(env: Mapping[str, str]) -> str | None:
    """Not the shim in a toolchain's folder."""
    entries = [name for name in path_entries(env) if not Path(name, "..", SETTINGS_FILE).exists()]
    return find_program(["sccache"], {"PATH": os.pathsep.join(entries)})


def _is_running() -> bool:
    """False where no launcher serves the build, as in a shell that was only activated."""
    return os.path.isdir(os.environ.get(BUILD_VARIABLE, ""))


def _patch_build_ext(module: Any) -> None:
    serial_build = module.build_ext.build_extensions

    def build_extensions(command: Any) -> None:
        if _is_running():
            from . import build_ext

            build_ext.build_extensions(command, serial_build)
        else:
            serial_build(command)

    module.build_ext.build_extensions = build_extensions


class Fast(Part):
    def fingerprint(self, env: Mapping[str, str]) -> object:
        return _real_sccache(env)

    def prepare(self, folder: Path, env: dict[str, str]) -> None:
        write_shim(folder / "rewrite", "fast.rewrite:main")
        if sccache := _real_sccache(env):
            script = _SCCACHE_SHIM.format(sccache=shlex.quote(sccache))
            write(folder / "bin" / "sccache", script, 0o755)

    @contextlib.contextmanager
    def running(self, env: dict[str, str]) -> Iterator[Callable[[], None]]:
        if sys.platform != "linux":
            yield lambda: None
            return
        from . import cache, monitor, scheduler

        with tempfile.TemporaryDirectory(prefix="fast-") as folder:
            env[BUILD_VARIABLE] = folder
            build = monitor.Monitor(Path(folder), scheduler.max_jobs(env), self.settings.archs)
            with cache.serving(_real_sccache(env), Path(folder), env) as cache_summary:
                yield build.poll
                print(build.summary(cache_summary()), file=sys.stderr)

    def import_hooks(self) -> Mapping[str, Callable[[Any], None]]:
        return dict.fromkeys(BUILD_EXT_MODULES, _patch_build_ext)

    def compile(self, compiler: RealCompiler, call: list[Option]) -> Result | None:
        if not _is_running() or not calls.sources(call) or calls.reads_stdin(call):
            return None
        from . import retries

        return retries.compile_file(compiler, call, self.settings)
