"""The time and the GPU memory that quantizing the 8B model takes."""

import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import dsops
from benchmarks.models import shapes


def _row(name: str, quantize: Callable[[], Any], wide_size: float) -> list[Any]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    quantize()
    torch.cuda.synchronize()
    seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**30
    return [name, f"{seconds:.1f}", f"{peak:.2f}", f"{peak / wide_size:.1%}"]


def table(_: list[str]) -> Iterator[list[Any]]:
    yield ["The 8B model", "Seconds", "Peak GiB on the GPU", "Of the bf16 size"]
    model = shapes.llama("8B", "cuda")
    size = shapes.gibibytes(model)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        yield _row("quantize_model", lambda: dsops.quantize_model(model, progress=False), size)
        model.to("meta")
        yield _row(
            "load_quantized",
            lambda: dsops.load_quantized(folder, device_map="cuda", progress=False),
            size,
        )
    on_cpu = shapes.llama("8B", "cuda").cpu()
    batches = list(shapes.tokens(16, 512, "cpu").split(4))
    yield _row(
        "Calibrated on 8192 tokens, from the CPU",
        lambda: dsops.quantize_model(on_cpu, calibration=batches, progress=False),
        size,
    )
