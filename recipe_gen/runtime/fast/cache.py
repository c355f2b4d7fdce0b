"""Runs sccache for one build. Where it stores and where it compiles are its own settings."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import pwd
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..toolchain.files import write
from ..toolchain.real_compiler import Result
from .system import build_folder, capture

_SOCKET_VARIABLE, _PORT_VARIABLE = "SCCACHE_SERVER_UDS", "SCCACHE_SERVER_PORT"
_CLIENT_FILE = "cache.json"  # in the build's folder: sccache's path, and its server's variables
_WAIT_SECONDS = 30  # for the server, which tries shared storage before it starts
_PR_SET_PDEATHSIG = 1  # see prctl(2)
_MAX_SOCKET_PATH = 107  # bytes; see unix(7)


class _Counts(NamedTuple):
    hits: int = 0
    misses: int = 0
    remote: int = 0


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _server_environment(env: Mapping[str, str]) -> dict[str, str]:
    server_env = {"SCCACHE_DIRECT": "false", **env}  # its input is preprocessed already
    server_env.update(SCCACHE_START_SERVER="1", SCCACHE_NO_DAEMON="1", SCCACHE_IDLE_TIMEOUT="0")
    if "SRC_DIR" in env:  # a conda builder may have moved the home into what it will delete
        try:
            server_env["HOME"] = pwd.getpwuid(os.getuid()).pw_dir
        except KeyError:
            server_env["HOME"] = "/tmp"
    return server_env


@contextlib.contextmanager
def _server(sccache: str, env: Mapping[str, str], log: Path) -> Iterator[bool]:
    """Gives whether it started. As our child, its compilers count against the build's limits."""
    with log.open("w") as file:
        server = subprocess.Popen(
            [sccache],
            env=_server_environment(env),
            stdout=file,
            stderr=file,
            preexec_fn=_end_with_parent,  # noqa: PLW1509 (the launcher has no threads)
        )
    try:
        socket, deadline = Path(env[_SOCKET_VARIABLE]), time.monotonic() + _WAIT_SECONDS
        while server.poll() is None and time.monotonic() < deadline and not os.path.exists(socket):
            time.sleep(0.02)
        yield os.path.exists(socket)
    finally:
        capture([sccache, "--stop-server"], env)
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(_WAIT_SECONDS)
        server.kill()
        server.wait()


def _counts(sccache: str, env: Mapping[str, str]) -> _Counts:
    output = capture([sccache, "--show-stats", "--stats-format=json"], env).messages
    try:
        stats = json.loads(output)["stats"]
        return _Counts(
            hits=sum(stats["cache_hits"]["counts"].values()),
            misses=sum(stats["cache_misses"]["counts"].values()),
            remote=sum(stats["dist_compiles"].values()),
        )
    except (ValueError, KeyError):
        return _Counts()


def _summary(before: _Counts, after: _Counts) -> str:
    hits, misses = after.hits - before.hits, after.misses - before.misses
    text = f"{hits} of {hits + misses} compiler passes came from sccache"
    if remote := after.remote - before.remote:
        text += f", and {remote} ran on other machines"
    return text


def _without_cache(reason: str) -> Callable[[], str]:
    print(f"Fast build: sccache {reason}, so nothing is cached.", file=sys.stderr)
    return lambda: "no cache"


@contextlib.contextmanager
def _socket_in(folder: Path) -> Iterator[str]:
    """A path for a socket in a private folder, however long that folder's own path is."""
    if len(os.fsencode(folder / "sccache")) <= _MAX_SOCKET_PATH:
        yield str(folder / "sccache")
        return
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}/sccache"
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def serving(
    sccache: str | None, folder: Path, env: Mapping[str, str]
) -> Iterator[Callable[[], str]]:
    """Makes the cache available to the build's jobs. Gives a function for the summary's line."""
    if sccache is None:
        yield _without_cache("is not on PATH")
        return
    with contextlib.ExitStack() as stack:
        address = {}
        if _SOCKET_VARIABLE not in env and _PORT_VARIABLE not in env:  # or the user has a server
            address[_SOCKET_VARIABLE] = stack.enter_context(_socket_in(folder))
            env, log = {**env, **address}, folder / "sccache.log"
            if not stack.enter_context(_server(sccache, env, log)):
                yield _without_cache(f"did not start ({log.read_text().strip()})")
                return
        write(folder / _CLIENT_FILE, json.dumps([sccache, address]))
        before = _counts(sccache, env)
        yield lambda: _summary(before, _counts(sccache, env))


def _sccache_failed(result: Result) -> bool:
    return b"sccache: error" in result.messages or b"sccache: encountered" in result.messages


def run_cached(words: Sequence[str], env: Mapping[str, str], cwd: str) -> Result:
    """Runs a compiler through sccache, or directly if there is none or it fails."""
    client_file = build_folder() / _CLIENT_FILE
    if client_file.exists():
        sccache, address = json.loads(client_file.read_text())
        result = capture([sccache, *words], {**env, **address}, cwd)
        if not _sccache_failed(result):
            return result
    return capture(words, env, cwd)
