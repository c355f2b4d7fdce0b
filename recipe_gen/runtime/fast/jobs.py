"""Admits compilers by the cores and the memory that are free. Locked files stand for the jobs."""

from __future__ import annotations

import contextlib
import fcntl
import json
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from ..toolchain.context import build_folder, note, write
from . import cgroups

Done = subprocess.CompletedProcess  # of bytes, with all that it said as its stderr
UNKNOWN_NEED = 3 * 2**30  # bytes, until a file is done: a .cu file with all of torch's headers
_HEADROOM = 1.15
_KILLED = re.compile(rb"died due to signal 9|Killed|(?i:out of memory|memory allocation)")


def set_limits(folder: Path, jobs: int, memory: int, need: int) -> None:
    write(folder / "limits.json", json.dumps({"jobs": jobs, "memory": memory, "need": need}))


def limits() -> dict[str, int]:
    return dict(json.loads((build_folder() / "limits.json").read_text()))


@contextlib.contextmanager
def locked(path: Path) -> Iterator[IO[str]]:
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        yield file


def _free_slots(count: int) -> Iterator[IO[str]]:
    for number in range(count):
        file = (build_folder() / f"job-{number}").open("a")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
        else:
            yield file


@contextlib.contextmanager
def _admitted(is_alone: bool) -> Iterator[None]:
    with locked(build_folder() / "queue"):
        while True:
            known = limits()
            free = list(_free_slots(known["jobs"]))
            running, need = known["jobs"] - len(free), known["need"] * _HEADROOM
            # Those that run may be far from their peak, and others may have taken memory since.
            fits = (running + 1) * need <= known["memory"] and need <= cgroups.free_memory()
            is_turn = not running or (fits and not is_alone)
            taken = free[: len(free) if is_alone else 1] if is_turn else []
            for file in free[len(taken) :]:
                file.close()
            if taken:
                break
            time.sleep(0.05)
    try:
        yield
    finally:
        for file in taken:
            file.close()


def was_killed(done: Done[bytes]) -> bool:
    return done.returncode in (-9, 137) or bool(done.returncode and _KILLED.search(done.stderr))


def run(job: Callable[[], Done[bytes]], seconds: list[float]) -> Done[bytes]:
    """Waits for room, and adds the time that the job then took to `seconds`."""
    for is_alone in (False, True):
        with _admitted(is_alone):
            start = time.monotonic()
            done = job()
            seconds.append(time.monotonic() - start)
        if is_alone or not was_killed(done):
            break
        note("ran a compiler again, alone, after it was killed or out of memory")
    return done


def call(words: Sequence[str], **options: Any) -> Done[bytes]:
    done = subprocess.run(words, capture_output=True, check=False, **options)
    return Done(words, done.returncode, b"", done.stdout + done.stderr)
