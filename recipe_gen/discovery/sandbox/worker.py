"""The process that confines itself and calls the function. Its stdin is a socket to runner.py.

It gets a pickled Request, and sends lines of JSON. The first, before any of the project's code has
run, says whether it is confined. The second holds the function's result.
"""

import json
import os
import pickle
import platform
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from recipe_gen.discovery.sandbox import kernel, landlock, seccomp
from recipe_gen.discovery.sandbox.paths import Grants
from recipe_gen.errors import InputError


@dataclass(frozen=True)
class Request:
    function: Callable[[], str]
    scratch: Path
    grants: Grants | None  # None runs it unconfined
    canary: Path  # a file that has to be out of reach


class _NotConfined(Exception):
    """Says why."""


def _confine(grants: Grants, runner: socket.socket) -> None:
    if sys.platform != "linux" or platform.machine() not in seccomp.MACHINES:
        raise _NotConfined(f"it needs Linux on {' or '.join(seccomp.MACHINES)}")
    try:
        kernel.forbid_new_privileges()
        landlock.restrict(grants)
    except OSError as error:
        raise _NotConfined(
            f"Landlock, of Linux 5.13 and later, is absent or turned off ({error.strerror})"
        ) from None
    try:
        listener = seccomp.restrict()
    except OSError as error:
        raise _NotConfined(f"the kernel refused a seccomp filter ({error.strerror})") from None
    socket.send_fds(runner, [b" "], [listener])
    os.close(listener)


def _succeeds(action: Callable[[], object]) -> bool:
    try:
        action()
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


def _check(request: Request) -> None:
    """Some kernels and container runtimes accept the rules, and then do not enforce them."""
    canary = request.canary
    forbidden: dict[str, Callable[[], object]] = {
        "read a file outside it": canary.read_bytes,
        "write a file outside it": lambda: canary.write_bytes(b""),
        "change a file's mode outside it": lambda: canary.chmod(0o600),
        "open a socket": lambda: socket.socket(socket.AF_UNIX).close(),
        "signal a process outside it": lambda: os.kill(os.getppid(), 0),
    }
    for what, action in forbidden.items():
        if _succeeds(action):
            raise _NotConfined(f"in a test of the sandbox, a process could {what}")
    python = [sys.executable, "-I", "-S", "-c", "import zlib"]
    needed: dict[str, Callable[[], object]] = {
        "change a file's mode inside it": lambda: request.scratch.chmod(0o700),
        f"start {sys.executable}": lambda: subprocess.run(python, check=True),
    }
    for what, action in needed.items():
        if not _succeeds(action):
            raise _NotConfined(f"in a test of the sandbox, a process could not {what}")


def _result(request: Request) -> dict[str, str]:
    try:
        return {"text": request.function()}
    except InputError as error:
        return {"error": str(error)}
    except OSError as error:
        name = str(error.filename or "a file")
        if isinstance(error, PermissionError) and request.grants:
            return {
                "error": f"the build leads to {os.path.realpath(name)}, which the sandbox keeps "
                "out of reach. Copy it into the project, or pass --no-sandbox if you trust the "
                "project."
            }
        return {"error": f"cannot use {name}: {error.strerror}."}
    except Exception:
        return {"crash": traceback.format_exc()}


def main() -> None:
    runner = socket.socket(fileno=os.dup(0))  # which no child inherits
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def send(message: dict[str, str]) -> None:
        runner.sendall(json.dumps(message).encode() + b"\n")

    with runner.makefile("rb") as stream:
        request: Request = pickle.load(stream)
    if request.grants:
        try:
            _confine(request.grants, runner)
            _check(request)
        except _NotConfined as reason:
            send({"unavailable": str(reason)})
            return
    send({})
    send(_result(request))
