"""Admits compilers by the cores and the memory that are free.

There is no server. Each running job holds the lock on one slot file, and the launcher keeps the
limits up to date in another file.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

from ..toolchain.files import write
from ..toolchain.real_compiler import Result
from ..toolchain.summary import note
from . import cgroups
from .system import build_folder, locked

FIRST_JOB_MEMORY = 3 * 2**30  # assumed until a file is done: a .cu file with all of torch's headers
_HEADROOM = 1.15
_MOST_JOBS = 1024
_RETRY_SECONDS = 0.05
_KILLED = re.compile(rb"died due to signal 9|Killed|(?i:out of memory|memory allocation)")


class Limits(NamedTuple):
    jobs: int
    memory: int  # bytes, as were free when the build began
    memory_per_job: int


def max_jobs(env: Mapping[str, str]) -> int:
    requested = env.get("MAX_JOBS", "").strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), _MOST_JOBS)
    return cgroups.cores()


def write_limits(folder: Path, limits: Limits) -> None:
    write(folder / "limits.json", json.dumps(limits))


def read_limits() -> Limits:
    return Limits(*json.loads((build_folder() / "limits.json").read_text()))


def _lock_free_slots(count: int) -> list[IO[str]]:
    slots: list[IO[str]] = []
    for number in range(count):
        slot = (build_folder() / f"job-{number}").open("a")
        try:
            fcntl.flock(slot, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            slot.close()
        else:
            slots.append(slot)
    return slots


def _has_memory_for_another(running: int, limits: Limits) -> bool:
    """Those that run may be far from their peak, and other programs may have taken memory since."""
    needed = limits.memory_per_job * _HEADROOM
    return (running + 1) * needed <= limits.memory and needed <= cgroups.free_memory()


def _try_to_take_slots(alone: bool) -> list[IO[str]]:
    """One slot, or all of them for a job that runs alone. None if the job must wait."""
    limits = read_limits()
    free = _lock_free_slots(limits.jobs)
    running = limits.jobs - len(free)
    if alone:
        wanted = 0 if running else len(free)
    else:
        wanted = 1 if not running or _has_memory_for_another(running, limits) else 0
    for slot in free[wanted:]:
        slot.close()
    return free[:wanted]


@contextlib.contextmanager
def _admission(alone: bool) -> Iterator[None]:
    with locked(build_folder() / "queue"):
        while not (slots := _try_to_take_slots(alone)):
            time.sleep(_RETRY_SECONDS)
    try:
        yield
    finally:
        for slot in slots:
            slot.close()


def was_killed(result: Result) -> bool:
    if result.returncode in (-9, 137):
        return True
    return result.returncode != 0 and bool(_KILLED.search(result.messages))


class Jobs:
    """Runs the jobs for one source file, and keeps their times."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def run(self, job: Callable[[], Result]) -> Result:
        """Waits until there is room. A job that is killed runs once more, alone."""
        result = self._run_admitted(job, alone=False)
        if was_killed(result):
            note("ran a compiler again, alone, after it was killed or out of memory")
            result = self._run_admitted(job, alone=True)
        return result

    def _run_admitted(self, job: Callable[[], Result], alone: bool) -> Result:
        with _admission(alone):
            start = time.monotonic()
            result = job()
            self.seconds.append(time.monotonic() - start)
        return result
