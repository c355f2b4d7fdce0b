"""Runs the steps of one compile as jobs, and stops at the first that fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..toolchain.real_compiler import Result
from . import scheduler

T = TypeVar("T")
R = TypeVar("R")


class StepFailed(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


class StepRunner:
    def __init__(self, jobs: scheduler.Jobs) -> None:
        self._jobs = jobs
        self._messages: list[bytes] = []

    def run(self, step: Callable[[], Result]) -> None:
        result = self._jobs.run(step)
        if result.returncode:
            raise StepFailed(result)
        self._messages.append(result.messages)

    def warnings(self) -> bytes:
        """What the steps printed. The passes for several archs often print the same."""
        return b"".join(dict.fromkeys(self._messages))


def map_in_threads(function: Callable[[T], R], arguments: Sequence[T]) -> list[R]:
    """After a failure, the calls that have not begun never do."""
    with ThreadPoolExecutor(scheduler.read_limits().jobs) as pool:
        return list(pool.map(function, arguments))
