"""Starts the worker, serves it until it has a result, and kills all that it has started."""

import contextlib
import fcntl
import json
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import recipe_gen
from recipe_gen.discovery.sandbox import consent, paths, supervisor, worker
from recipe_gen.errors import InputError

_EXIT_WAIT = 2000  # milliseconds, for the killed processes to be gone


class _Unavailable(Exception):
    """The worker could not confine itself, and has run nothing."""


@contextlib.contextmanager
def _killed_with_this_process(group: int) -> Iterator[None]:
    """Has the kernel kill a process group when this process ends, even by SIGKILL.

    When one end of a pipe is closed, the kernel signals the owner of the other end. This process
    holds both, and either may be closed first.
    """
    ends = os.pipe()
    try:
        if sys.platform == "linux":
            for end in ends:
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # all have ended
            os.killpg(group, signal.SIGKILL)
        for end in ends:
            os.close(end)


def _close_when_unused(listener: int) -> None:
    """The kernel hangs up once the last sandboxed process is gone, and no longer writes."""
    poll = select.poll()
    poll.register(listener, select.POLLHUP)
    poll.poll(_EXIT_WAIT)
    os.close(listener)


def _serve(connection: socket.socket, group: int, scratch: Path, listeners: list[int]) -> bytes:
    """All that the worker sends. Adds the seccomp listener to `listeners` when that arrives."""
    poll, output = select.poll(), b""
    poll.register(connection, select.POLLIN)
    while True:
        for descriptor, events in poll.poll():
            if descriptor == connection.fileno():
                data, received, _, _ = socket.recv_fds(connection, 2**16, 1)
                if not data:
                    return output
                output += data
                listeners += received
                for listener in received:
                    poll.register(listener, select.POLLIN)
            elif events & select.POLLIN:
                supervisor.answer(descriptor, group, scratch)
            else:
                poll.unregister(descriptor)


def _worker_command() -> list[str]:
    """Python with the same packages as this process, and this very copy of recipe-gen."""
    search_path, checkout = paths.package_folders(), str(Path(recipe_gen.__file__).parents[1])
    if checkout not in search_path:
        search_path.insert(0, checkout)
    code = f"import sys; sys.path += sys.argv[1:]; from {worker.__name__} import main; main()"
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", code, *search_path]


def _run_worker(request: worker.Request, env: dict[str, str], pass_fds: Sequence[int]) -> bytes:
    connection, worker_end = socket.socketpair()
    listeners: list[int] = []
    with connection:
        with worker_end:
            process = subprocess.Popen(
                _worker_command(),
                env=env,
                cwd=request.scratch,
                stdin=worker_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        try:
            with process, _killed_with_this_process(process.pid):
                connection.sendall(pickle.dumps(request))  # it does nothing before this
                return _serve(connection, process.pid, request.scratch, listeners)
        except ConnectionError:
            return b""
        finally:
            for listener in listeners:
                _close_when_unused(listener)


def _run(
    function: Callable[[], str], scratch: Path, pass_fds: Sequence[int], is_confined: bool
) -> str:
    env, grants = paths.toolchain_variables(), None
    if is_confined:
        grants = paths.grants(scratch, env)
        env["PATH"] = paths.usable_search_path(env, grants)
    env["HOME"] = env["TMPDIR"] = str(scratch / "tmp")
    (scratch / "tmp").mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix="recipe-gen-") as canary:
        request = worker.Request(function, scratch, grants, Path(canary.name))
        lines = _run_worker(request, env, pass_fds).split(b"\n")[:-1]
    if not lines and is_confined:
        raise _Unavailable("the process that sets it up ended early")
    if lines and (reason := json.loads(lines[0]).get("unavailable")):
        raise _Unavailable(reason)
    if len(lines) < 2:
        raise InputError("the build ended the process that reads it. Write the manifest by hand.")
    result = json.loads(lines[1])
    if "error" in result:
        raise InputError(result["error"])
    if "crash" in result:
        raise RuntimeError(f"the process that reads the build failed:\n{result['crash']}")
    return str(result["text"])


def call(
    function: Callable[[], str],
    scratch: Path,
    *,
    no_sandbox: bool = False,
    pass_fds: Sequence[int] = (),
) -> str:
    """Calls a function that can be pickled, in a process that can write only under `scratch`.

    Afterwards, anything under `scratch` may be a link to a user's file. Only delete it.
    """
    scratch = scratch.resolve()
    if not no_sandbox:
        try:
            return _run(function, scratch, pass_fds, is_confined=True)
        except _Unavailable as reason:
            consent.require(str(reason))
    return _run(function, scratch, pass_fds, is_confined=False)
