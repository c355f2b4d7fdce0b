"""Writes the small programs that stand in for compilers and for tools such as nvidia-smi."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from .environment import FOLDER_VARIABLE, ON_WINDOWS, PACKAGE, toolchain_folder
from .files import write


def write_shim(path: Path, entry_point: str, *arguments: str) -> str:
    """Writes a program that calls "module:function" with `arguments` and then its own.

    Returns the program's path.
    """
    module, function = entry_point.split(":")
    folder = str(toolchain_folder())
    imports = f"import sys; sys.path.insert(0, {folder!r}); "
    imports += f"from {PACKAGE}.{module} import {function}; "
    if ON_WINDOWS:
        from . import windows  # which only a recipe for Windows carries

        code = imports + f"sys.exit({function}(*{arguments!r}, *sys.argv[1:]))"
        return windows.write_program(path, code)
    code = imports + f"sys.exit({function}(*sys.argv[1:]))"
    command = shlex.join([sys.executable, "-I", "-S", "-c", code, *arguments])
    export = f"export {FOLDER_VARIABLE}={shlex.quote(folder)}"
    write(path, f'#!/bin/sh\n{export}\nexec {command} "$@"\n', 0o755)
    return str(path)


def write_compiler_shim(path: Path, kind: str, real_command: Sequence[str]) -> str:
    """`kind` is "nvcc", "hipcc" or "host"."""
    return write_shim(path, "forcing:wrap_compiler", kind, json.dumps(list(real_command)))
