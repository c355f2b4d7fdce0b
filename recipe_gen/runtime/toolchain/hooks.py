"""Patches modules just after they are imported, in each Python process of the build."""

from __future__ import annotations

import importlib
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from .context import FOLDER_VARIABLE, ON_WINDOWS, PART_MODULES, settings


class _Finder:
    def __init__(self, hooks: dict[str, list[Callable[[Any], None]]]) -> None:
        self.hooks = hooks

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.hooks:
            return None
        hooks = self.hooks.pop(name)  # or the search below would come back here
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.hooks[name] = hooks
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                for hook in hooks:
                    hook(module)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec


def install() -> None:
    hooks: dict[str, list[Callable[[Any], None]]] = {}
    for part in settings()["parts"]:
        own = getattr(importlib.import_module(PART_MODULES[part], __package__), "HOOKS", {})
        for name, hook in own.items():
            hooks.setdefault(name, []).append(hook)
    sys.meta_path.insert(0, _Finder(hooks))
    if ON_WINDOWS:
        from . import windows

        windows.redirect(importlib.import_module("_winapi"))
    # Our sitecustomize hides the one that this Python may have of its own.
    elsewhere = [entry for entry in sys.path if entry != os.environ[FOLDER_VARIABLE]]
    hidden = PathFinder.find_spec("sitecustomize", elsewhere)
    if hidden and hidden.origin:
        runpy.run_path(hidden.origin, run_name="sitecustomize")
