"""What the processes of a fast build have in common: a folder, file locks, and running a tool."""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from ..toolchain.environment import BUILD_VARIABLE
from ..toolchain.real_compiler import Result


def build_folder() -> Path:
    return Path(os.environ[BUILD_VARIABLE])


@contextlib.contextmanager
def locked(path: Path) -> Iterator[IO[str]]:
    """Opens a file for reading and appending, once no other job has it."""
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        yield file


def capture(
    words: Sequence[str], env: Mapping[str, str], cwd: str | None = None, stdin: bytes | None = None
) -> Result:
    """Runs a program. The result has its stdout and then its stderr."""
    process = subprocess.run(words, env=env, cwd=cwd, input=stdin, capture_output=True, check=False)
    return Result(process.returncode, process.stdout + process.stderr)
