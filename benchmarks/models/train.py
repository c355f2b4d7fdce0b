"""A step of the 1.2B model on 8 x 2048 tokens: forward, backward and torch's fused AdamW."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.models import shapes
from benchmarks.models.ways import WAYS

WARM_UP, STEPS = 3, 10


def stepper(way: str) -> Callable[[], float]:
    model, batch = shapes.llama("1.2B", "cuda").train(), shapes.tokens(8, 2048, "cuda")
    WAYS[way](model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> float:
        output = model(batch, labels=batch, use_cache=False)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(output.loss.item())

    return step


def measured(step: Callable[[], float]) -> list[str]:
    times, losses = [], [step() for _ in range(WARM_UP)]
    torch.cuda.reset_peak_memory_stats()
    for _ in range(STEPS):
        start = time.perf_counter()
        losses.append(step())
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 2**30
    return [f"{1000 * statistics.median(times):.1f}", f"{peak:.1f}", f"{losses[0]:.3f}, {losses[-1]:.3f}"]


def table(ways: list[str]) -> Iterator[list[Any]]:
    yield ["Training", "ms a step", "Peak GiB", "First and last loss"]
    for way in ways:
        yield [way, *measured(stepper(way))]
