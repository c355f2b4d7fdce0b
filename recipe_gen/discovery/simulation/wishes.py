"""Records the packages and headers that a script looks for in vain, and grants some of them."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import is_own, seen, world

_HEADER = re.compile(r".*/include/(.+\.(?:h|hpp|cuh))")


def granted(kind: str) -> dict[str, str]:
    """By name, with the version if that was asked for."""
    return {name: version for own, name, version in world["granted"] if own == kind}


def _wish(kind: str, name: str, file: str) -> None:
    if is_own(file):
        files = seen.setdefault("wishes", {}).setdefault(f"{kind} {name}", [])
        files += {os.path.abspath(file)} - set(files)


class _LastFinder:
    def find_spec(self, name: str, path: Any = None, *_: Any) -> None:
        caller: Any = sys._getframe(1)
        while re.match(r"_?(frozen_)?importlib|_rehearsal", caller.f_globals.get("__name__", "")):
            caller = caller.f_back
        if path is None:
            _wish("import", name, caller.f_code.co_filename)


def _noting(exists: Callable[..., bool]) -> Callable[..., bool]:
    def noting(path: Any, *rest: Any, **options: Any) -> bool:
        if exists(path, *rest, **options):
            return True
        if is_own(path) or not (header := _HEADER.fullmatch(str(path))):
            return False
        _wish("include", header[1], sys._getframe(1).f_code.co_filename)
        return header[1] in granted("include")

    return noting


def install() -> None:
    sys.meta_path.append(_LastFinder())
    for owner, names in ((os.path, ("isfile", "exists")), (Path, ("is_file", "exists"))):
        for name in names:
            setattr(owner, name, _noting(getattr(owner, name)))
