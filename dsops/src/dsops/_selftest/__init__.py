"""Checks every op, and its gradients, against its plain-torch reference."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import dsops
from dsops._core.launch import DTYPES
from dsops._ops import reference as _reference
from dsops._ops.pointwise import ELEMENTWISE
from dsops._quant import reference as quant_reference
from dsops._quant.tensor import FORMATS
from dsops._selftest import models
from dsops._selftest.compare import TOLERANCE, is_float, outputs_and_gradients, within

Case = tuple[str, tuple[Any, ...]]  # a function of dsops, and its arguments


def cases(shape: tuple[int, int, int, int], dtype: torch.dtype, device: str) -> dict[str, Case]:
    """Each way to call each transformer op, on random input of this shape."""

    def rand(*size: int) -> Tensor:
        return torch.randn(size, device=device).to(dtype)

    batch, seq, heads, width = shape
    x, other, weight, bias = rand(*shape), rand(*shape), rand(width), rand(width)
    pairs, table = width // 2, rand(2, seq + 3, width // 2)
    positions = torch.randint(seq + 3, (batch, seq), device=device)
    # As from a fused projection, and then with the heads first.
    q, k = (
        rand(batch, seq, 2 * heads + 1, width).transpose(1, 2)[:, 1:].tensor_split([heads + 1], 1)
    )
    left, right = rand(batch, seq, heads, 2 * width).tensor_split(2, -1)
    return {
        **{name: (name, (x, other)[:count]) for name, count in ELEMENTWISE.items()},
        "layer_norm": ("layer_norm", (x, weight, bias)),
        "layer_norm, bare": ("layer_norm", (x, None, None, 0.1)),
        "rms_norm": ("rms_norm", (x, weight)),
        "add_layer_norm": ("add_layer_norm", (x, other, weight, bias)),
        "add_rms_norm": ("add_rms_norm", (x, other, weight)),
        "rms_norm, 1 + w": ("rms_norm", (x, weight, 1e-6, 1.0)),
        "add_layer_norm, fp32 weights, views": (
            "add_layer_norm",
            (
                left,
                right.transpose(0, 1).contiguous().transpose(0, 1),
                *torch.randn(2, width, device=device),
            ),
        ),
        "softmax": ("softmax", (x,)),
        "softmax, causal": ("softmax", (x, 0.5, None, True)),
        "softmax, causal from the last key": ("softmax", (left, 0.5, None, True, "last")),
        "softmax, boolean mask": ("softmax", (x, 2.0, rand(batch, 1, 1, width) > -0.5)),
        "softmax, added mask": ("softmax", (x, 0.5, rand(heads, width))),
        "bias_gelu, tanh": ("bias_gelu", (x, bias)),
        "bias_gelu, exact": ("bias_gelu", (x, bias, "none")),
        "bias_gelu, fp32 bias, a view": ("bias_gelu", (right, torch.randn(width, device=device))),
        "geglu, exact, views": ("geglu", (left, right, "none")),
        "rotary": ("rotary", (x, rand(seq, pairs), rand(seq, pairs))),
        "rotary, interleaved": ("rotary", (x, rand(seq, width // 4), rand(seq, width // 4), True)),
        "rotary, by sequence": ("rotary", (left, *rand(2, batch, seq, pairs))),
        "rotary_qk, positions, heads first": ("rotary_qk", (q, k, *table, False, positions, True)),
        "bias_dropout_add": ("bias_dropout_add", (x, bias, other, 0.3)),
        "bias_dropout_add, eval": ("bias_dropout_add", (x, bias, other, 0.3, False)),
    }


def _slacks(name: str, args: tuple[Any, ...], expected: list[Tensor]) -> Iterator[Any]:
    """For each result, the size of what may cancel in a value and still leave its error."""
    x, sizes = args[0], [exact.abs().max().item() if exact.numel() else 0.0 for exact in expected]
    smallest = max(torch.finfo(x.dtype).tiny, 1e-30)  # below it, bits are lost or flushed
    for index, (exact, size) in enumerate(zip(expected, sizes, strict=True)):
        if exact.dim() != x.dim() or (
            exact.shape != x.shape and name != "rotary_qk"
        ):  # a parameter's gradient is a sum over rows
            yield max(sizes)
        elif name != "softmax":  # the sums are in fp32
            yield size * TOLERANCE[torch.float32] / TOLERANCE[x.dtype]
        elif index == 0:
            yield smallest
        else:  # its gradient is y * (dy - the mean of dy), from a rounded y
            scale = max(map(abs, [*args[1:2], 1.0]))
            reach = (expected[0].detach() + smallest) * scale
            # Where y is near 1 the gradient is small, but the error from rounding y is not.
            yield torch.maximum((4 * reach).clamp(max=size), 0.4 * reach)


def check_op(name: str, args: tuple[Any, ...]) -> None:
    """Raises AssertionError unless an op's outputs and gradients match the float64 reference."""
    exact_args = [a.double() if is_float(a) else a for a in args]
    if name.startswith("add_"):  # what is normalized is the rounded sum
        exact_args[0] = (args[0].float() + args[1].float()).to(args[0].dtype) - exact_args[1]
    actual = outputs_and_gradients(getattr(dsops, name), args)
    expected = outputs_and_gradients(getattr(_reference, name), tuple(exact_args))
    slacks = _slacks(name, args, expected)
    for index, (got, exact, slack) in enumerate(zip(actual, expected, slacks, strict=True)):
        within(index, got, exact, TOLERANCE[args[0].dtype] * exact.abs().clamp(min=slack))


def check_quantizer(x: Tensor, *options: Any) -> None:
    """Raises AssertionError unless quantize and dequantize match the reference bit for bit."""
    torch.manual_seed(0)
    q = dsops.quantize(x, *options)
    torch.manual_seed(0)
    exact = quant_reference.quantize(x, *options)
    for part in ("data", "scale", "offset"):
        torch.testing.assert_close(getattr(q, part), getattr(exact, part), rtol=0, atol=0)
    torch.testing.assert_close(
        dsops.dequantize(q), quant_reference.dequantize(exact), rtol=0, atol=0
    )


def check_fused(name: str, *args: Any) -> None:
    """As above, but the producer's last bit may differ, and move a few codes by one step."""
    q, exact = getattr(dsops, name)(*args), getattr(quant_reference, name)(*args)
    if isinstance(q, tuple):
        (q, total), (exact, exact_total) = q, exact
        torch.testing.assert_close(total, exact_total, rtol=0, atol=0)
    torch.testing.assert_close(q.scale, exact.scale, rtol=TOLERANCE[q.dtype] / 2, atol=0)
    got, expected = dsops.dequantize(q).double(), quant_reference.dequantize(exact).double()
    step = {"int8": 1 / 127, "int4": 1 / 7, "fp8": 1 / 14}[q.format] + TOLERANCE[q.dtype]
    torch.testing.assert_close(got, expected, rtol=0, atol=step * expected.abs().max().item())
    if (moved := int((q.data != exact.data).sum())) > 2 + q.data.numel() // 200:
        raise AssertionError(f"{moved} of {q.data.numel()} bytes of codes differ")


def check_adamw(
    parameters: list[Tensor],
    steps: int = 3,
    extra_options: dict[str, bool] | None = None,
    **options: Any,
) -> None:
    """Raises AssertionError unless parameters and moments follow torch's AdamW in float64."""
    exact = [p.detach().to("cpu", torch.float64) for p in parameters]
    ours = dsops.optim.AdamW(parameters, **(extra_options or {}), **options)
    theirs = torch.optim.AdamW(exact, **options)
    for _ in range(steps):
        for p, twin in zip(parameters, exact, strict=True):
            # Away from 0, where a rounding could change the sign of the update.
            p.grad = (torch.randn(p.shape).sign() * (torch.rand(p.shape) + 0.5)).to(p)
            twin.grad = p.grad.to(twin)
        ours.step()
        theirs.step()
    for p, twin in zip(parameters, exact, strict=True):
        got, expected = {"value": p, **ours.state[p]}, {"value": twin, **theirs.state[twin]}
        for name, value in expected.items():
            size = value.abs().max().item() if value.numel() else 0.0
            limit = TOLERANCE[got[name].dtype] * max(size, 0.0 if "sq" in name else 0.5)
            torch.testing.assert_close(got[name].to(value), value, rtol=0, atol=limit)


def checks(device: str) -> Iterator[tuple[str, Callable[[], None]]]:
    """Named checks, at one width that takes the aligned kernels and one that takes the general."""
    for dtype, dtype_name in DTYPES.items():
        torch.manual_seed(0)
        logits = torch.randn(2, 50257, device=device).to(dtype)
        check = functools.partial(check_op, "softmax", (logits,))
        yield f"softmax, {dtype_name}, a vocabulary's width", check
        target = torch.tensor([50256, 3], device=device)
        check = functools.partial(models.check_cross_entropy, logits, target, reduction="sum")
        yield f"cross_entropy, {dtype_name}, a vocabulary's width", check
    for (dtype, dtype_name), width in itertools.product(DTYPES.items(), (256, 77)):
        where = f"{dtype_name}, width {width}"
        torch.manual_seed(width)
        for label, case in cases((2, 3, 5, width), dtype, device).items():
            yield f"{label}, {where}", functools.partial(check_op, *case)
        for label, check_of_models in models.checks(width, dtype, device):
            yield f"{label}, {where}", check_of_models
        x = torch.randn(9, width, device=device).to(dtype)
        for format, symmetric, stochastic in itertools.product(FORMATS, *[(True, False)] * 2):
            if symmetric or format != "fp8":
                options = (format, 32, symmetric, stochastic)
                yield f"quantize{options}, {where}", functools.partial(check_quantizer, x, *options)
        fused: dict[str, tuple[Any, ...]] = {
            "swiglu_quantize": (x, x.flip(0)),
            "add_rms_norm_quantize": (x, x.flip(0), x[0], 1e-6),
        }
        for format, name in itertools.product(FORMATS, fused):
            check = functools.partial(check_fused, name, *fused[name], format, 32)
            yield f"{name}, {format}, {where}", check
        adamw_options = [{}, {"stochastic_rounding": False}]
        if dtype == torch.bfloat16:
            adamw_options.append({"fp32_moments": True})
        for option in adamw_options:
            parameters = [x.clone(), x[0].clone()]
            check = functools.partial(check_adamw, parameters, 3, option, lr=0.3, weight_decay=0.5)
            settings = [f"{name}={value}" for name, value in option.items()]
            yield ", ".join(["AdamW", *settings, where]), check
