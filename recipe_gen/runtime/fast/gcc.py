"""Asks gcc what it brings to a compile besides the command line: programs, specs and headers."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence

from .safe_flags import NotKnownSafe
from .system import capture

_GCC_NAME = re.compile(r"(?:g\+\+|gcc|c\+\+|-cc)(?:-[\d.]+)?$")
INCLUDE_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH")


def _real_binary(program: str, env: Mapping[str, str]) -> str:
    """A program's real path. A script could do anything, so it is refused."""
    path = os.path.realpath(shutil.which(program, path=env.get("PATH")) or "")
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if file.read(4) == b"\x7fELF":
                return path
    raise NotKnownSafe(f"{program} is not a compiled program")


def fingerprint(program: str, flags: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """What gcc would run on a preprocessed file, for the cache's key.

    sccache knows only the driver, and not its specs file, cc1plus or the assembler.
    """
    real = _real_binary(program, env)
    if not _GCC_NAME.search(real) or "clang" in real:
        raise NotKnownSafe(f"{os.path.basename(real)} is not gcc")
    query = ["-###", "-pipe", "-x", "c++-cpp-output", "-c", "-", "-o", "out.o"]
    answer = os.fsdecode(capture([program, *flags, *query], env, stdin=b"").messages)
    commands = [shlex.split(line) for line in answer.splitlines() if line.startswith(" ")]
    if len(commands) != 2 or os.path.basename(commands[0][0]) != "cc1plus":
        raise NotKnownSafe(f"{program} would run more than cc1plus and the assembler")
    words = []
    for tool, *arguments in commands:
        if paths := [argument for argument in arguments if "/" in argument]:
            raise NotKnownSafe(f"gcc's specs add {paths[0]}")
        words += [str(os.path.getsize(_real_binary(tool, env))), *arguments]
    return words


def system_include_roots(program: str, sysroot: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """The folders that gcc searches unasked."""
    env = {name: value for name, value in env.items() if name not in INCLUDE_VARIABLES}
    query = [program, *sysroot, "-x", "c++", "-E", "-v", "-"]
    answer = os.fsdecode(capture(query, {**env, "LC_ALL": "C"}, stdin=b"").messages)
    listed = answer.partition("<...> search starts here:")[2].partition("End of search list")[0]
    return [line.strip() for line in listed.splitlines() if line.strip()]
