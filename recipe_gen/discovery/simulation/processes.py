"""Sends each way of starting a process to the stand-ins in programs.py."""

import contextlib
import io
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import programs


@contextlib.contextmanager
def _working_directory(folder: str | Path | None) -> Iterator[None]:
    previous = os.getcwd()
    os.chdir(folder or previous)
    try:
        yield
    finally:
        os.chdir(previous)


class Popen:
    """The simulated program has finished by the time that the constructor returns."""

    def __init__(self, args: Any, *_: Any, **options: Any) -> None:
        self.args = args
        command = [str(args)] if isinstance(args, (str, os.PathLike)) else list(map(str, args))
        env = options.get("env") or os.environ
        if not options.get("shell") and not programs.is_installed(Path(command[0]).name):
            raise FileNotFoundError(2, "No such file or directory", command[0])
        with _working_directory(options.get("cwd")):
            if options.get("shell"):
                self.returncode, output = programs.run_shell(command[0], env)
            else:
                self.returncode, output = programs.run(command, env)
        is_text = any(options.get(key) for key in ("text", "universal_newlines", "encoding"))
        self.stdout = io.StringIO(output) if is_text else io.BytesIO(output.encode())
        self.stderr = io.StringIO() if is_text else io.BytesIO()

    def communicate(self, *_: Any, **__: Any) -> tuple[Any, Any]:
        return self.stdout.read(), self.stderr.read()

    def wait(self, *_: Any, **__: Any) -> int:
        return self.returncode

    poll = kill = wait

    def __enter__(self) -> "Popen":
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    def __class_getitem__(cls, _: Any) -> type:
        return cls


def install() -> None:
    vars(subprocess)["Popen"] = Popen
    vars(shutil)["which"] = programs.which
    vars(os)["system"] = lambda command: subprocess.call(command, shell=True)
    vars(os)["popen"] = lambda command, *_: Popen(command, shell=True, text=True).stdout
