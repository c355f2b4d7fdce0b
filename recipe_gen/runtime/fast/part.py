"""Makes the same build cheaper: lean headers, sccache, and as many jobs as there is room for."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..toolchain.context import BUILD_VARIABLE, script, write


def identity(env: Mapping[str, str]) -> str | None:
    """The real sccache."""
    folders = env.get("PATH", os.defpath).split(os.pathsep)
    others = [name for name in folders if not Path(name, "../settings.json").exists()]
    found = shutil.which("sccache", path=os.pathsep.join(others))
    return found and os.path.abspath(found)


def prepare(folder: Path, target: Mapping[str, Any], env: dict[str, str]) -> None:
    script(folder / "rewrite", "fast.paths")
    # meson and many CMake projects put any sccache that they find in front of the compiler. There
    # it would take nvcc apart itself, and go around the wrapper.
    if real := identity(env):
        text = f'#!/bin/sh\ncase ${{1:--}} in -*) exec {shlex.quote(real)} "$@";; esac\nexec "$@"\n'
        write(folder / "bin" / "sccache", text, 0o755)


@contextlib.contextmanager
def running(target: Mapping[str, Any], env: dict[str, str]) -> Iterator[Callable[[], None]]:
    """For as long as the command runs. Gives a function to call every so often."""
    if sys.platform != "linux":
        yield lambda: None
        return
    from . import cache, cgroups, cost  # not at the top, which each Python of the build runs

    asked = env.get("MAX_JOBS", "").strip()
    count = min(int(asked), 1024) if asked.isdecimal() and int(asked) else cgroups.cores()
    with tempfile.TemporaryDirectory(prefix="fast-") as name:
        env[BUILD_VARIABLE] = name
        meter = cost.Meter(Path(name), count, target)
        with cache.serving(identity(env), Path(name), env) as cache_summary:
            yield meter.look
            print(*meter.summary(cache_summary()), sep="\n", file=sys.stderr)


def _patch(module: Any) -> None:
    from . import extensions

    extensions.patch(module)


HOOKS = {"distutils.command.build_ext": _patch, "setuptools._distutils.command.build_ext": _patch}
