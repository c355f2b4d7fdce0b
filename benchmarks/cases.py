"""What is measured."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dsops
from dsops._quant.scheme import Scheme


class Case(NamedTuple):
    op: str
    label: str
    arguments: Callable[[], tuple[Any, ...]]


def rand(*shape: int, dtype: torch.dtype = torch.bfloat16, device: str = "cuda") -> Tensor:
    return torch.randn(shape, device=device, dtype=dtype)


def _quantizers(label: str, x: Callable[[], Tensor], format: str, group: int) -> Iterator[Case]:
    label = f"{label}, {format}, group {group}"
    yield Case("quantize", label, lambda: (x(), format, group))
    yield Case("dequantize", label, lambda: (dsops.quantize(x(), format, group),))


def _rows(rows: int, width: int, *ops: str, new: Callable[..., Tensor] = rand) -> Iterator[Case]:
    x, w = functools.partial(new, rows, width), functools.partial(new, width)
    arguments: dict[str, Callable[[], tuple[Any, ...]]] = {
        "layer_norm": lambda: (x(), w(), w()),
        "rms_norm": lambda: (x(), w()),
        "add_rms_norm": lambda: (x(), x(), w()),
        "softmax": lambda: (x(),),
        "layer_norm backward": lambda: (x(), w(), x()),
        "bias_gelu": lambda: (x(), w()),
        "swiglu": lambda: (x(), x()),
        "quantize": lambda: (x(), "int8", 128),
        "dequantize": lambda: (dsops.quantize(x()),),
    }
    others: dict[str, Callable[[], tuple[Any, ...]]] = {
        "add_layer_norm": lambda: (x(), x(), w(), w()),
        "geglu": lambda: (x(), x()),
        "bias_dropout_add": lambda: (x(), w(), x(), 0.1),
        "rms_norm with gradient": lambda: (x(), w(), x()),
    }
    dtype = "fp32" if w().dtype == torch.float32 else "bf16"
    return (
        Case(op, f"{dtype} {rows} x {width}", (arguments | others)[op]) for op in ops or arguments
    )


def _fused(format: str, width: int) -> Case:
    x = functools.partial(rand, 16384, width)
    label = f"bf16 16384 x {width}, {format}"
    return Case("add_rms_norm_quantize", label, lambda: (x(), x(), rand(width), 1e-6, format, 128))


def _adamw(count: int, device: str) -> Case:
    x = functools.partial(rand, 640_000, dtype=torch.float32, device=device)
    return Case("AdamW", f"fp32 {count} x 640000", lambda: tuple(x() for _ in range(2 * count)))


def gpu() -> Iterator[Case]:
    """Large tensors of common shapes."""
    flat = functools.partial(rand, 2**27, dtype=torch.float16)
    for format, group in [*itertools.product(("int8", "int4"), (128, 2048)), ("fp8", 128)]:
        yield from _quantizers("fp16 2^27", flat, format, group)
    for op in ("layer_norm", "rms_norm", "add_rms_norm", "layer_norm backward", "softmax"):
        for width in (1024, 4096) if op == "softmax" else (1024, 4096, 8192):
            yield from _rows(16384, width, op)
    scores = functools.partial(rand, 64, 2048, 2048)
    yield Case("causal softmax", "bf16 64 x 2048 x 2048", lambda: (scores(), 0.125))
    yield from _rows(16384, 8192, "bias_gelu", "swiglu", "geglu", "bias_dropout_add")
    yield from _rows(16384, 4096, "add_layer_norm")
    heads, angles = functools.partial(rand, 8, 2048, 32, 128), functools.partial(rand, 2, 2048, 64)
    yield Case("rotary", "bf16 8 x 2048 x 32 x 128", lambda: (heads(), *angles()))
    keys = functools.partial(rand, 8, 2048, 8, 128)
    yield Case("rotary_qk", "bf16 8 x 2048 x (32, 8) x 128", lambda: (heads(), keys(), *angles()))
    yield from (_fused("int8", 4096), _fused("int8", 8192), _fused("fp8", 8192))
    x = functools.partial(rand, 16384, 8192)
    yield Case("swiglu_quantize", "bf16 16384 x 8192, int8", lambda: (x(), x(), "int8", 128))
    logits = functools.partial(rand, 1024, 128256)
    target = functools.partial(torch.randint, 128256, (1024,), device="cuda")
    yield Case("cross_entropy", "bf16 1024 x 128256", lambda: (logits(), target()))
    yield _adamw(200, "cuda")


def shapes() -> Iterator[Case]:
    """Awkward widths, and few rows."""
    for width in (768, 769, 5120, 50257):
        for rows in (1, 64, 2**26 // width // 8 * 8):
            yield from _rows(rows, width)


def views() -> Iterator[Case]:
    """As models slice and transpose them."""

    def halves() -> tuple[Tensor, ...]:
        return rand(16384, 2 * 8192).chunk(2, -1)

    def qk() -> tuple[Any, ...]:
        q, k, _ = rand(8, 2048, 48, 128).split([32, 8, 8], 2)
        return q, k, *rand(2, 2048, 64)

    def transposed() -> Tensor:
        return rand(8, 32, 2048, 128).transpose(1, 2)

    yield Case("swiglu", "halves of bf16 16384 x 16384", halves)
    yield Case("swiglu_quantize", "halves of bf16 16384 x 16384", lambda: (*halves(), "int8", 128))
    yield Case("rms_norm", "half of bf16 16384 x 16384", lambda: (halves()[1], rand(8192)))
    yield Case("softmax", "half of bf16 16384 x 16384", lambda: halves()[:1])
    yield Case("rotary_qk", "q and k of bf16 8 x 2048 x 48 x 128", qk)
    yield Case("rms_norm", "q of bf16 8 x 2048 x 48 x 128", lambda: (qk()[0], rand(128)))
    label = "transposed bf16 8 x 32 x 2048 x 128"
    yield Case("rotary", label, lambda: (transposed(), *rand(2, 2048, 64)))
    yield Case("rms_norm", label, lambda: (transposed(), rand(128)))


def _linear_case(rows: int, width: int, features: int, format: str, group_size: int) -> Case:
    """The weight is as quantize_model would make it."""

    def arguments() -> tuple[Any, ...]:
        scheme = Scheme.from_options(format, group_size, symmetric=True, search=None)
        return rand(rows, width), scheme.quantize(rand(features, width))

    label = f"bf16 {rows} x {width} -> {features}, {format}, group {group_size}"
    return Case("linear", label, arguments)


def linear() -> Iterator[Case]:
    """A Llama's widest layer."""
    for format, group_size in (("int4", 32), ("int4", 128), ("int8", 128), ("fp8", 128)):
        for rows in (1, 16, 32, 64, 128, 256, 4096):
            yield _linear_case(rows, 4096, 14336, format, group_size)


def layers() -> Iterator[Case]:
    """Each layer of an 8B and a 70B Llama. 330, 520 and 1300 rows fit the tiles badly."""
    for width, wide in ((4096, 14336), (8192, 28672)):
        for columns, features in ((width, wide), (wide, width), (width, width), (width, 1024)):
            for rows in (1, 16, 64, 100, 200, 300, 330, 512, 520, 1000, 1300, 2048, 8192):
                yield _linear_case(rows, columns, features, "int4", 32)


def host() -> Iterator[Case]:
    """So little work that the call itself is the cost."""
    return _rows(1, 4096, "rms_norm", "rms_norm with gradient")


def cpu() -> Iterator[Case]:
    """The first rows come from memory, and the rest fit a server's cache."""
    new = functools.partial(rand, device="cpu")
    yield from _quantizers("fp16 2^27", lambda: new(2**27, dtype=torch.float16), "int8", 128)
    yield from _rows(16384, 1024, "layer_norm", "rms_norm", "softmax", new=new)
    yield from _rows(2048, 4096, "layer_norm", new=functools.partial(new, dtype=torch.float32))
    yield _adamw(200, "cpu")
    for dtype in (torch.float32, torch.bfloat16):
        small = functools.partial(new, dtype=dtype)
        yield from _rows(512, 768, "quantize", "layer_norm", "rms_norm", "softmax", new=small)
