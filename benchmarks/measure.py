"""Checks each contender's result for a case, and times it."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import dsops
from benchmarks import contenders
from benchmarks.cases import Case
from dsops._selftest.compare import is_float

ROTATION_BYTES = 2**31  # inputs take turns, so that a large one is never still in a cache
CALLS, ROUNDS = 20, 9

Calls = Iterator[Callable[[], Any]]
Clock = Callable[[Calls], float]  # microseconds for one call


def _batch(calls: Calls) -> float:
    start = time.perf_counter()
    for call in itertools.islice(calls, CALLS):
        call()
    return (time.perf_counter() - start) * 1e6 / CALLS


def cpu_clock(calls: Calls) -> float:
    start, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < 0.05:
        next(calls)()
        count += 1
    return spent * 1e6 / count


def host_clock(calls: Calls) -> float:
    torch.cuda.synchronize()
    return statistics.median(_batch(calls) for _ in range(25))


def gpu_clock(calls: Calls) -> float:
    """The batch is queued behind a spin kernel that outlasts the host's work, which hides that."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    cycles = 4_000_000
    while True:
        torch.cuda._sleep(cycles)
        start.record()
        _batch(calls)
        hidden = not start.query()
        end.record()
        end.synchronize()
        if hidden or cycles > 10**8:  # an op that waits for the GPU can never be hidden
            return float(start.elapsed_time(end)) * 1000 / CALLS
        cycles *= 8


def _bytes(value: Any) -> int:
    if isinstance(value, dsops.QuantizedTensor):
        value = list(vars(value).values())
    if isinstance(value, (tuple, list)):
        return sum(map(_bytes, value))
    return value.nbytes if isinstance(value, Tensor) else 0


def _check(name: str, case: Case, got: list[Tensor], expected: list[Tensor]) -> None:
    # Libraries place their codes differently, so two right answers may be a step apart.
    limit = 0.01 if "quantize" not in case.op else 0.2 if "int4" in case.label else 0.04
    for ours, exact in zip(got, expected, strict=True):
        error = (ours.flatten().float() - exact.flatten()).norm() / exact.float().norm()
        if not error < limit:
            raise SystemExit(f"{name}'s {case.op}, {case.label} is wrong by {error:.1%}")


def measure(case: Case, field: dict[str, contenders.Entries], clock: Clock) -> dict[str, float]:
    """Median microseconds for each contender and, on the GPU's clock, for a copy of the bytes."""
    torch.compiler.reset()
    first = case.arguments()
    copies = min(ROTATION_BYTES // _bytes(first), CALLS) if clock is gpu_clock else 0
    inputs = [first, *(case.arguments() for _ in range(copies))]
    exact = contenders.eager()[case.op](*(a.float() if is_float(a) else a for a in first))
    assert exact
    expected = exact.result(exact.call())

    turns: dict[str, Calls] = {}
    for name, entries in field.items():
        runs = [run for args in inputs if case.op in entries and (run := entries[case.op](*args))]
        if not runs:
            continue
        output = runs[0].call()
        _check(name, case, runs[0].result(output), expected)
        turns[name] = itertools.cycle([run.call for run in runs])
        if name == "dsops" and clock is gpu_clock:
            # AdamW reads four arrays and writes three. A copy reads half its bytes.
            moved = _bytes(first) * 7 // 2 if case.op == "AdamW" else _bytes((first, output))
            blanks = [torch.randn(moved // 8 + 1, device="cuda") for _ in inputs]
            turns["copy"] = itertools.cycle([blank.clone for blank in blanks])

    # Contenders alternate, so that a drifting clock affects them alike. The first round warms up.
    rounds = [{name: clock(calls) for name, calls in turns.items()} for _ in range(ROUNDS + 1)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in turns}
