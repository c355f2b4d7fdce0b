"""Records the packages and headers that a script looks for and does not find."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import state
from .protocol import OptionalDependency

_HEADER = re.compile(r".*/include/(.+\.(?:h|hpp|cuh))")
_IMPORT_MACHINERY = re.compile(rf"_?(frozen_)?importlib|{__package__}")


def provided(kind: str) -> dict[str, str]:
    """Those that this run pretends to have, by name. A version of "" means any."""
    return {item.name: item.version for item in state.request.provided if item.kind == kind}


def _record(dependency: OptionalDependency, script: str) -> None:
    if state.is_in_project(script):
        state.add_once(state.report.failed_lookups, (dependency, os.path.abspath(script)))


class _FailedImportRecorder:
    """It comes last in sys.meta_path, so it sees only what no other finder has."""

    def find_spec(self, name: str, path: Any = None, *_: Any) -> None:
        if path is not None:  # a submodule
            return
        caller: Any = sys._getframe(1)
        while _IMPORT_MACHINERY.match(caller.f_globals.get("__name__", "")):
            caller = caller.f_back
        _record(OptionalDependency("import", name), caller.f_code.co_filename)


def _recording_headers(real_exists: Callable[..., bool]) -> Callable[..., bool]:
    def exists(path: Any, *rest: Any, **options: Any) -> bool:
        if real_exists(path, *rest, **options):
            return True
        header = _HEADER.fullmatch(str(path))
        if not header or state.is_in_project(path):
            return False
        _record(OptionalDependency("include", header[1]), sys._getframe(1).f_code.co_filename)
        return header[1] in provided("include")

    return exists


def install() -> None:
    sys.meta_path.append(_FailedImportRecorder())
    functions = [(os.path, "isfile"), (os.path, "exists"), (Path, "is_file"), (Path, "exists")]
    for owner, name in functions:
        setattr(owner, name, _recording_headers(getattr(owner, name)))
