"""A training step on 8 x 2048 tokens: forward, backward and torch's fused AdamW."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.models import shapes
from benchmarks.models.ways import ALL_WAYS

ROUNDS, STEPS = 4, 5


def stepper(size: str, way: str) -> Callable[[], float]:
    model = shapes.llama(size, "cuda").train()
    batch = shapes.tokens(8, 2048, "cuda") % model.config.vocab_size
    ALL_WAYS[way](model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> float:
        output = model(batch, labels=batch, use_cache=False)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(output.loss.item())

    return step


def whole_model(ways: list[str]) -> Iterator[list[Any]]:
    return _table("1.2B", ways)


def wide_layers(ways: list[str]) -> Iterator[list[Any]]:
    return _table(shapes.LAYERS_OF_8B, ways)


def _table(size: str, ways: list[str]) -> Iterator[list[Any]]:
    """Eager goes alone, as it needs most of an 80 GB GPU."""
    yield [f"Training {size}", "ms a step", "Peak GiB", "Loss at steps 1 and 10"]
    yield from _in_turns(size, [way for way in ways if way == "eager"])
    yield from _in_turns(size, [way for way in ways if way != "eager"])


def _in_turns(size: str, ways: list[str]) -> Iterator[list[Any]]:
    """A GPU at its power limit slows as it warms, which must affect all alike."""
    gc.collect()
    steps, losses, peaks = {}, {}, {}
    for way in ways:
        others = torch.cuda.memory_allocated()
        steps[way] = stepper(size, way)
        losses[way] = [steps[way]()]
        torch.cuda.reset_peak_memory_stats()
        losses[way].append(steps[way]())
        peaks[way] = (torch.cuda.max_memory_allocated() - others) / 2**30
        torch.cuda.empty_cache()
    times: dict[str, list[float]] = {way: [] for way in ways}
    for way in ways * ROUNDS:
        for _ in range(STEPS):
            start = time.perf_counter()
            losses[way].append(steps[way]())
            times[way].append(time.perf_counter() - start)
    for way in ways:
        median, (first, tenth) = statistics.median(times[way]), losses[way][0:10:9]
        yield [way, f"{1000 * median:.1f}", f"{peaks[way]:.1f}", f"{first:.3f}, {tenth:.3f}"]
