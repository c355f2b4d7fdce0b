"""Decoding one sequence. Contenders take turns, so that a drifting machine affects them alike."""

import copy
import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers

import dsops
from benchmarks.models import shapes, ways

PROMPT = 32


def _rates(runs: Mapping[str, Callable[[], Any]], tokens: int, rounds: int = 5) -> dict[str, float]:
    """Tokens a second. A run returns when its work is done."""

    def seconds(run: Callable[[], Any]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    times = [{name: seconds(run) for name, run in runs.items()} for _ in range(rounds + 1)]
    return {name: tokens / statistics.median(each[name] for each in times[1:]) for name in runs}


def _generating(model: Any, count: int, prompt: int = PROMPT) -> Callable[[], Any]:
    start = shapes.tokens(1, prompt, model.device)
    options = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    return lambda: model.eval().generate(start, **options).tolist()


def _table(
    title: str, models: Mapping[str, Any], rates: Mapping[str, float]
) -> Iterator[list[Any]]:
    yield [title, "Tokens a second", "Against the first", "GiB of weights"]
    for name, rate in rates.items():
        first = next(iter(rates.values()))
        yield [name, f"{rate:.1f}", f"{rate / first:.2f}", f"{shapes.gibibytes(models[name]):.2f}"]


def generate(chosen: list[str]) -> Iterator[list[Any]]:
    """The 1.2B model through `generate`, with no graphs."""
    models = {way: shapes.llama("1.2B", "cuda") for way in chosen if way in ("eager", "dsops")}
    for way, model in models.items():
        ways.WAYS[way](model)
    runs = {way: _generating(model, 64) for way, model in models.items()}
    return _table("generate", models, _rates(runs, 64))


@torch.no_grad()
def replaying(model: Any, count: int, batch: int = 1) -> Callable[[], Any]:
    cache = transformers.StaticCache(model.eval().config, max_cache_len=256 if batch == 1 else 64)
    prompt = shapes.tokens(batch, PROMPT, "cuda") % model.config.vocab_size
    token, graph = prompt[:, :1].clone(), torch.cuda.CUDAGraph()

    def step(given: torch.Tensor = token) -> None:
        token.copy_(model(given, past_key_values=cache, logits_to_keep=1).logits.argmax(-1))

    step(prompt)
    step()
    with torch.cuda.graph(graph):
        step()

    def run() -> Any:
        cache.reset()
        for _ in range(count):
            graph.replay()
        return token.tolist()

    return run


def in_a_graph(_: list[str]) -> Iterator[list[Any]]:
    """The 8B model, patched, with a static cache of 256 tokens, or 64 for each of a batch."""
    plain = shapes.llama("8B", "cuda")
    dsops.patch(plain)
    models = {"bf16": plain}
    schemes: dict[str, dict[str, Any]] = {
        "int4": {},
        "int4, groups of 128": {"group_size": 128},
        "int4, output layer too": {"skip": ()},
    }
    for name, options in schemes.items():
        models[name] = copy.deepcopy(plain)
        ways.int4(models[name], **options)
    yield ["Tokens a second in a CUDA graph", *models]
    yield ["GiB of weights", *(f"{shapes.gibibytes(model):.1f}" for model in models.values())]
    for batch in (1, 16, 64, 256):
        steps = 32 if batch == 1 else 4
        runs = {name: replaying(model, steps, batch) for name, model in models.items()}
        rates = _rates(runs, steps * batch, rounds=3)
        cells = (f"{rate:.0f} ({rate / rates['bf16']:.2f})" for rate in rates.values())
        yield [f"Batch of {batch}", *cells]
        del runs
        torch.cuda.empty_cache()


def experts_in_a_graph(_: list[str]) -> Iterator[list[Any]]:
    """One sequence. `eager` waits for the host, so a graph cannot hold it."""
    implementations = ("grouped_mm", "batched_mm")
    yield ["Tokens a second", *implementations, "The faster, patched", "int4, patched"]
    for name in shapes.MIXTURES:
        wide, runs = shapes.mixture(name), {}
        for implementation in implementations:
            wide.set_experts_implementation(implementation)
            runs[implementation] = replaying(wide, 32)
        rates = _rates(runs, 32, rounds=1)
        wide.set_experts_implementation(max(rates, key=rates.__getitem__))
        dsops.patch(wide)
        runs["patched"] = replaying(wide, 32)
        quantized = copy.deepcopy(wide)
        ways.int4(quantized)
        runs["int4"] = replaying(quantized, 32)
        rates = _rates(runs, 32, rounds=3)
        fastest = max(rates[implementation] for implementation in implementations)
        yield [name, *(f"{rate:.0f} ({rate / fastest:.2f})" for rate in rates.values())]
        del wide, quantized, runs
        gc.collect()
        torch.cuda.empty_cache()


def on_the_cpu(_: list[str]) -> Iterator[list[Any]]:
    """The 1.2B model through `generate`. Its tied output layer is a fifth of the weights."""
    half = shapes.llama("1.2B", "cpu")
    models = {
        "bf16": half,
        "fp32": copy.deepcopy(half).float(),
        "int4, patched": copy.deepcopy(half),
    }
    ways.int4(models["int4, patched"])
    runs = {name: _generating(model, 16, prompt=1) for name, model in models.items()}
    return _table(f"{torch.get_num_threads()} threads", models, _rates(runs, 16, rounds=3))


@torch.no_grad()
def host_time(_: list[str]) -> Iterator[list[Any]]:
    """What a decoding step costs the host, with the checks that a patched module makes."""
    models = {"eager": shapes.tiny_llama(), "dsops": shapes.tiny_llama()}
    dsops.patch(models["dsops"])
    token = torch.ones(1, 1, dtype=torch.int64)
    times: dict[str, list[float]] = {name: [] for name in models}
    for name in list(models) * 200:
        cache = models[name](token).past_key_values
        start = time.thread_time()
        models[name](token, past_key_values=cache)
        times[name].append(time.thread_time() - start)
    yield ["A tiny Llama of 8 layers", "CPU ms a token"]
    for name, seconds in times.items():
        yield [name, f"{1000 * statistics.median(seconds):.2f}"]
