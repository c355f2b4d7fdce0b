"""Watches a fast build from the launcher: tells the scheduler what a job takes, and reports."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..archs import ArchList
from ..toolchain import watch
from . import cgroups, report, scheduler
from .costs import CostLog

_POLL_SECONDS = 0.3
_PROGRESS_SECONDS = 10
_PEAK_WINDOW_SECONDS = 120  # how long a compiler's peak memory counts for the next jobs
_COMPILERS = ("cc1", "cc1plus", "cicc", "cudafe++", "ptxas", "clang", "clang++", "lto1")


class _Memory(NamedTuple):
    current: int  # bytes
    peak: int


def _compiler_memory(process: Path) -> Iterator[_Memory]:
    """Of each compiler from this process down."""
    with contextlib.suppress(OSError, KeyError):  # it may end at any moment
        status = dict(re.findall(r"(Name|VmRSS|VmHWM):\s*(\S+)", (process / "status").read_text()))
        if status["Name"] in _COMPILERS:
            yield _Memory(int(status["VmRSS"]) * 1024, int(status["VmHWM"]) * 1024)
        for child in watch.children(process):
            yield from _compiler_memory(child)


class Monitor:
    def __init__(self, folder: Path, jobs: int, archs: ArchList) -> None:
        self.folder = folder
        self.archs = archs
        self.log = CostLog(folder)
        self.limits = scheduler.Limits(jobs, cgroups.free_memory(), scheduler.FIRST_JOB_MEMORY)
        scheduler.write_limits(folder, self.limits)

        window = int(_PEAK_WINDOW_SECONDS / _POLL_SECONDS)
        self.recent_peaks: collections.deque[int] = collections.deque(maxlen=window)
        self.peak_of_one = 0
        self.peak_of_all = 0

        self.first_compile_time = 0.0
        self.last_poll_time = 0.0
        self.last_progress_time = 0.0
        self.last_progress_count = 0

    def poll(self) -> None:
        now = time.monotonic()
        if now < self.last_poll_time + _POLL_SECONDS:
            return
        self.last_poll_time = now
        self._measure_memory()
        self.log.update()
        self._update_limits()
        self._show_progress(now)

    def _measure_memory(self) -> None:
        compilers = list(_compiler_memory(Path("/proc", str(os.getpid()))))
        peak = max((memory.peak for memory in compilers), default=0)
        self.recent_peaks.append(peak)
        self.peak_of_one = max(self.peak_of_one, peak)
        self.peak_of_all = max(self.peak_of_all, sum(memory.current for memory in compilers))

    def _update_limits(self) -> None:
        memory_per_job = max(self.recent_peaks)
        if not self.log.done:
            memory_per_job = max(memory_per_job, scheduler.FIRST_JOB_MEMORY)
        scheduler.write_limits(self.folder, self.limits._replace(memory_per_job=memory_per_job))

    def _show_progress(self, now: float) -> None:
        done = [cost.source for cost in self.log.done]
        if not self.first_compile_time and (self.peak_of_one or done):
            self.first_compile_time = now
        is_due = now > self.last_progress_time + _PROGRESS_SECONDS
        if is_due and len(done) > self.last_progress_count:
            self.last_progress_time, self.last_progress_count = now, len(done)
            elapsed = now - self.first_compile_time
            line = report.progress(done, self.log.planned_sources, elapsed, self.archs)
            print(line, file=sys.stderr, flush=True)

    def summary(self, cache_summary: str) -> str:
        self.log.update()
        lines = report.times(self.log.files, self.limits.jobs)
        lines.append(report.peak_memory(self.peak_of_one, self.peak_of_all))
        lines.append(report.savings(self.log.done, cache_summary))
        lines += report.arch_advice(self.log.files, self.archs)
        return "\n".join(lines)
