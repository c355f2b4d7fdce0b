"""Stands in front of programs on Windows, which starts no script and may allow no link.

So the toolkit stays where it is, and Python's own calls of nvcc are sent to the wrapper.
"""

from __future__ import annotations

import importlib.util
import io
import os
import re
import sys
import zipfile
from pathlib import Path
from typing import Any

from .environment import FOLDER_VARIABLE, toolchain_folder
from .files import write

_FIRST_WORD = re.compile(r'\s*(?:"([^"]*)"|(\S+))')
_SHELL_COMMAND = re.compile(r'(?is)(.*\bcmd(?:\.exe)? /c ")(.*)"')


def write_program(path: Path, code: str) -> str:
    """Writes an .exe that runs Python code, as pip makes a package's commands. Returns its path."""
    pip = importlib.util.find_spec("pip")
    if not (pip and pip.origin):
        raise SystemExit("error: the forced toolchain needs pip in the build's Python on Windows")
    launcher = Path(pip.origin).with_name("_vendor") / "distlib" / "t64.exe"
    shebang = f'#!"{sys.executable}" -I -S\n'.encode()
    export = f"import os; os.environ[{FOLDER_VARIABLE!r}] = {str(toolchain_folder())!r}\n"
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr(zipfile.ZipInfo("__main__.py"), export + code)
    program = path.with_suffix(".exe")
    write(program, launcher.read_bytes() + shebang + archive.getvalue())
    return str(program)


def _with_shim(command: str) -> str:
    """The command line with our shim in the place of its program, if there is one."""
    first_word = _FIRST_WORD.match(command)
    if not first_word:
        return command
    name = Path(first_word[1] or first_word[2]).name.lower()
    if not name.endswith(".exe"):
        name += ".exe"
    shim = toolchain_folder() / "bin" / name
    return f'"{shim}"{command[first_word.end() :]}' if shim.is_file() else command


def redirect_to_shims(winapi: Any) -> None:
    """Patches the function through which `subprocess` starts every program."""
    create_process = winapi.CreateProcess

    def create_redirected_process(program: str | None, command: str, *rest: Any) -> Any:
        if shell := _SHELL_COMMAND.fullmatch(command):
            command = f'{shell[1]}{_with_shim(shell[2])}"'
        elif program is None:
            command = _with_shim(command)
        return create_process(program, command, *rest)

    winapi.CreateProcess = create_redirected_process


def hide_nvcc(env: dict[str, str]) -> None:
    entries = env.get("PATH", "").split(os.pathsep)
    env["PATH"] = os.pathsep.join(e for e in entries if not Path(e, "nvcc.exe").exists())
