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
from typing import Any

from ..toolchain.context import build_folder, write
from . import jobs

_SOCKET, _PORT = "SCCACHE_SERVER_UDS", "SCCACHE_SERVER_PORT"
_START_SECONDS = 30  # shared storage is tried first
_SET_PARENT_DEATH_SIGNAL = 1
_MAX_SOCKET_PATH = 107  # bytes; see unix(7)


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)


@contextlib.contextmanager
def _server(program: str, env: Mapping[str, str], log: Path) -> Iterator[bool]:
    """As our child, so that the compilers count against the build's own limits and times."""
    own = {"SCCACHE_START_SERVER": "1", "SCCACHE_NO_DAEMON": "1", "SCCACHE_IDLE_TIMEOUT": "0"}
    if "SRC_DIR" in env:  # a conda builder may have moved the home into what it will delete
        own["HOME"] = next((u.pw_dir for u in pwd.getpwall() if u.pw_uid == os.getuid()), "/tmp")
    settings = {"SCCACHE_DIRECT": "false", **env, **own}  # its input is preprocessed already
    with log.open("w") as file:
        tied: dict[str, Any] = {"preexec_fn": _end_with_parent}  # the launcher has no threads
        server = subprocess.Popen([program], env=settings, stdout=file, stderr=file, **tied)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            if os.path.exists(env[_SOCKET]):
                break
            time.sleep(0.02)
        yield os.path.exists(env[_SOCKET])
    finally:
        jobs.call([program, "--stop-server"], env=env)
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(_START_SECONDS)
        server.kill()
        server.wait()


def _counts(program: str, env: Mapping[str, str]) -> list[int]:
    """Hits, misses and remote compiles."""
    said = jobs.call([program, "--show-stats", "--stats-format=json"], env=env).stderr
    with contextlib.suppress(ValueError, KeyError):
        stats = json.loads(said)["stats"]
        kinds = stats["cache_hits"]["counts"], stats["cache_misses"]["counts"]
        return [sum(kind.values()) for kind in (*kinds, stats["dist_compiles"])]
    return [0, 0, 0]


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
    program: str | None, folder: Path, env: Mapping[str, str]
) -> Iterator[Callable[[], str]]:
    """Gives a function for the summary's line."""
    log = folder / "sccache.log"
    with contextlib.ExitStack() as stack:
        address, is_up = {}, True
        if program and _SOCKET not in env and _PORT not in env:  # or the user has a server
            address = {_SOCKET: stack.enter_context(_socket_in(folder))}
            env = {**env, **address}
            is_up = stack.enter_context(_server(program, env, log))
        if not (program and is_up):
            why = f"did not start ({log.read_text().strip()})" if program else "is not on PATH"
            print(f"Fast build: sccache {why}, so nothing is cached.", file=sys.stderr)
            yield lambda: "no cache"
            return
        write(folder / "cache.json", json.dumps([program, address]))
        before = _counts(program, env)

        def summary() -> str:
            hits, misses, remote = map(int.__sub__, _counts(program, env), before)
            spread = f", and {remote} ran on other machines" if remote else ""
            return f"{hits} of {hits + misses} compiler passes came from sccache{spread}"

        yield summary


def call(words: Sequence[str], env: Mapping[str, str], cwd: str) -> jobs.Done[bytes]:
    if (path := build_folder() / "cache.json").exists():
        program, address = json.loads(path.read_text())
        done = jobs.call([program, *words], env={**env, **address}, cwd=cwd)
        if b"sccache: error" not in done.stderr and b"sccache: encountered" not in done.stderr:
            return done
    return jobs.call(words, env=env, cwd=cwd)
