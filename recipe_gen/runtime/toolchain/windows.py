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

from .context import FOLDER_VARIABLE, folder, write


def program(path: Path, code: str) -> str:
    """An .exe that runs Python code, made as pip makes a package's commands."""
    if not ((pip := importlib.util.find_spec("pip")) and pip.origin):
        raise SystemExit("error: the forced toolchain needs pip in the build's Python on Windows")
    launcher = Path(pip.origin).with_name("_vendor") / "distlib" / "t64.exe"
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        setting = f"import os; os.environ[{FOLDER_VARIABLE!r}] = {str(folder())!r}\n"
        packed.writestr(zipfile.ZipInfo("__main__.py"), setting + code)
    python = f'#!"{sys.executable}" -I -S\n'.encode()
    write(path := path.with_suffix(".exe"), launcher.read_bytes() + python + archive.getvalue())
    return str(path)


def _redirected(command: str) -> str:
    """A command line that starts a program for which we have a stand-in."""
    first = re.match(r'\s*(?:"([^"]*)"|(\S+))', command)
    name = first and Path(first[1] or first[2]).name.lower()
    ours = folder() / "bin" / re.sub(r"(\.exe)?$", ".exe", name or "", count=1)
    return f'"{ours}"{command[first.end() :]}' if first and ours.is_file() else command


def redirect(winapi: Any) -> None:
    create = winapi.CreateProcess

    def redirecting(program: str | None, command: str, *rest: Any) -> Any:
        shell = re.fullmatch(r'(?is)(.*\bcmd(?:\.exe)? /c ")(.*)"', command)
        if shell:
            command = f'{shell[1]}{_redirected(shell[2])}"'
        elif program is None:
            command = _redirected(command)
        return create(program, command, *rest)

    winapi.CreateProcess = redirecting


def hide_nvcc(env: dict[str, str]) -> None:
    entries = env.get("PATH", "").split(os.pathsep)
    env["PATH"] = os.pathsep.join(e for e in entries if not Path(e, "nvcc.exe").exists())
