"""Runs tasks in forked processes.

The standard library's pools pickle their tasks and reuse their workers. These tasks hold
setuptools' objects, and each must start from an unchanged copy of them.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
from typing import Any, Callable, NamedTuple, Sequence  # noqa: UP035

# A task's argument is a function that waits until all the tasks before it have ended.
Task = Callable[[Callable[[], None]], object]


class _Outcome(NamedTuple):
    result: object
    error: BaseException | None


def _run_task(task: Task, earlier_sentinels: Sequence[int], pipe: Any) -> None:
    def wait_for_earlier_tasks() -> None:
        for sentinel in earlier_sentinels:
            multiprocessing.connection.wait([sentinel])

    try:
        pipe.send(_Outcome(task(wait_for_earlier_tasks), None))
    except (Exception, SystemExit) as error:
        pipe.send(_Outcome(None, error))


class _Pool:
    def __init__(self) -> None:
        self.processes: list[Any] = []
        self.running: dict[Any, int] = {}  # the number of each task, by the pipe from its process
        self.outcomes: dict[int, _Outcome] = {}

    def start(self, task: Task) -> None:
        fork = multiprocessing.get_context("fork")
        reader, writer = fork.Pipe(duplex=False)
        sentinels = [process.sentinel for process in self.processes]
        process = fork.Process(target=_run_task, args=(task, sentinels, writer))
        process.start()
        writer.close()
        self.running[reader] = len(self.processes)
        self.processes.append(process)

    def wait_until_fewer_than(self, count: int) -> None:
        reader: Any
        while len(self.running) >= count:
            for reader in multiprocessing.connection.wait(list(self.running)):
                try:
                    outcome = reader.recv()
                except EOFError:
                    outcome = _Outcome(None, SystemExit("error: a process of the build was killed"))
                self.outcomes[self.running.pop(reader)] = outcome


def run_forked(tasks: Sequence[Task], limit: int) -> list[Any]:
    """Runs up to `limit` tasks at a time, and returns their results.

    After a failure no more are started. The first task's exception is raised here, where setup.py
    may expect to catch it.
    """
    pool = _Pool()
    for task in tasks:
        pool.wait_until_fewer_than(limit)
        if any(outcome.error for outcome in pool.outcomes.values()):
            break
        pool.start(task)
    pool.wait_until_fewer_than(1)
    for process in pool.processes:
        process.join()
    outcomes = [pool.outcomes[number] for number in sorted(pool.outcomes)]
    for outcome in outcomes:
        if outcome.error:
            raise outcome.error
    return [outcome.result for outcome in outcomes]
