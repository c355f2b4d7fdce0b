"""Checks of quantize, dequantize, and the ops that quantize their result."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close

import dsops
from dsops._quant import reference
from dsops._quant.quantize import search_quantize
from dsops._quant.tensor import FORMATS
from dsops._selftest.compare import TOLERANCE, Check

# The widest gap between two codes, as a fraction of a group's largest value.
_LARGEST_STEP = {"int8": 1 / 127, "int4": 1 / 7, "fp8": 1 / 14}


def check_quantizer(x: Tensor, *options: Any) -> None:
    """Raises AssertionError unless quantize and dequantize match the reference bit for bit."""
    torch.manual_seed(0)
    q = dsops.quantize(x, *options)
    torch.manual_seed(0)
    exact = reference.quantize(x, *options)
    for part in ("data", "scale", "offset"):
        assert_close(getattr(q, part), getattr(exact, part), rtol=0, atol=0)
    assert_close(dsops.dequantize(q), reference.dequantize(exact), rtol=0, atol=0)


def check_fused(name: str, *args: Any) -> None:
    """A value's last bit may differ before it is quantized, which moves a few codes by one step."""
    q = getattr(dsops, name)(*args)
    exact = getattr(reference, name)(*args)
    if isinstance(q, tuple):
        q, total = q
        exact, exact_total = exact
        assert_close(total, exact_total, rtol=0, atol=0)
    assert_close(q.scale, exact.scale, rtol=TOLERANCE[q.dtype] / 2, atol=0)
    values = dsops.dequantize(q).double()
    exact_values = reference.dequantize(exact).double()
    limit = (_LARGEST_STEP[q.format] + TOLERANCE[q.dtype]) * exact_values.abs().max().item()
    assert_close(values, exact_values, rtol=0, atol=limit)
    differing = int((q.data != exact.data).sum())
    if differing > 2 + q.data.numel() // 200:
        raise AssertionError(f"{differing} of {q.data.numel()} bytes of codes differ")


def check_search(x: Tensor, importance: Tensor, *options: Any) -> None:
    """Ranges may nearly tie, so it is the errors that must agree, and not the codes."""
    values = dsops.dequantize(search_quantize(x, importance, *options).float())
    exact_values = reference.searched_values(x, importance, *options)
    error, exact_error = (
        ((v - x.double()) ** 2 * importance).sum() for v in (values, exact_values)
    )
    assert_close(error, exact_error, rtol=0.05, atol=0)


def checks(x: Tensor) -> Iterator[Check]:
    for format, symmetric, stochastic in itertools.product(FORMATS, (True, False), (True, False)):
        if symmetric or format != "fp8":
            options = (format, 32, symmetric, stochastic)
            yield f"quantize{options}", partial(check_quantizer, x, *options)
    whole_groups = x[..., : x.shape[-1] // 32 * 32]
    importance = torch.rand(whole_groups.shape[-1], device=x.device)
    for format, symmetric in itertools.product(("int4", "int8"), (True, False)):
        scheme = (format, 32, symmetric, torch.bfloat16)
        yield f"search{scheme}", partial(check_search, whole_groups, importance, *scheme)
    fused_ops: dict[str, tuple[Any, ...]] = {
        "swiglu_quantize": (x, x.flip(0)),
        "add_rms_norm_quantize": (x, x.flip(0), x[0], 1e-6),
    }
    for format in FORMATS:
        for name, args in fused_ops.items():
            yield f"{name}, {format}", partial(check_fused, name, *args, format, 32)
