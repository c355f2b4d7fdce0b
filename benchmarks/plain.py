"""The ops as a torch user would write them for speed: what `eager` runs and `compile` compiles."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dsops import QuantizedTensor

ADAMW = {"lr": 0.5, "weight_decay": 0.5}  # large, so that one wrong step shows


def quantize(x: Tensor, format: str, group_size: int) -> QuantizedTensor:
    width, top = x.shape[-1], {"int8": 127, "int4": 7, "fp8": 448}[format]
    padded = functional.pad(x, (0, -width % group_size)) if width % group_size else x
    groups = padded.float().unflatten(-1, (-1, group_size))
    scale = groups.abs().amax(-1, keepdim=True) / top
    steps = (groups / scale).flatten(-2)[..., :width]
    if format == "fp8":
        data = steps.to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        data = steps.round().to(torch.int8)
    if format == "int4":
        data = (data[..., ::2] & 15 | data[..., 1::2] << 4).view(torch.uint8)
    return QuantizedTensor(data, scale[..., 0], None, format, group_size, x.shape, x.dtype)


def dequantize(q: QuantizedTensor) -> Tensor:
    width, codes = (
        q.shape[-1],
        q.data.view(torch.float8_e4m3fn if q.format == "fp8" else torch.int8),
    )
    if q.format == "int4":
        codes = torch.stack([codes << 4 >> 4, codes >> 4], -1).flatten(-2)
    if width % q.group_size:
        codes = functional.pad(codes, (0, -width % q.group_size))
    x: Tensor = codes.unflatten(-1, (-1, q.group_size)).float() * q.scale[..., None]
    return x.flatten(-2)[..., :width].to(q.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> Any:
    total = x + residual
    return functional.rms_norm(total, weight.shape, weight, eps), total


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Any:
    total = x + residual
    return functional.layer_norm(total, weight.shape, weight, bias), total


def bias_dropout_add(x: Tensor, bias: Tensor, residual: Tensor, p: float) -> Tensor:
    return functional.dropout(x + bias, p) + residual


def add_rms_norm_quantize(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, *how: Any
) -> Any:
    y, total = add_rms_norm(x, residual, weight, eps)
    return quantize(y, *how), total


def layer_norm_backward(x: Tensor, weight: Tensor, dy: Tensor, mean: Tensor, rstd: Tensor) -> Any:
    backward = torch.ops.aten.native_layer_norm_backward
    return backward(dy, x, weight.shape, mean, rstd, weight, weight, [True] * 3)


def causal_softmax(x: Tensor, scale: float) -> Tensor:
    position = torch.arange(x.shape[-1], device=x.device)
    return (x * scale).masked_fill(position > position[:, None], -torch.inf).softmax(-1)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


OPS: dict[str, Callable[..., Any]] = {
    "quantize": quantize,
    "dequantize": dequantize,
    "layer_norm": lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
    "rms_norm": lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
    "add_rms_norm": add_rms_norm,
    "add_layer_norm": add_layer_norm,
    "softmax": lambda x: x.softmax(-1),
    "causal softmax": causal_softmax,
    "bias_gelu": lambda x, bias: functional.gelu(x + bias, approximate="tanh"),
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "geglu": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "rotary": rotary,
    "rotary_qk": lambda q, k, *tables: (rotary(q, *tables), rotary(k, *tables)),
    "add_rms_norm_quantize": add_rms_norm_quantize,
    "cross_entropy": lambda z, target: functional.cross_entropy(
        z.float(), target, reduction="none"
    ),
    "swiglu_quantize": lambda gate, up, *how: quantize(functional.silu(gate) * up, *how),
}
