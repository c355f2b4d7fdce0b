"""The quantizers in plain torch."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dsops._ops.reference import random_words, rms_norm, swiglu
from dsops._quant.tensor import QuantizedTensor


def _fp8_values(device: torch.device) -> Tensor:
    """What the codes 0 to 126 stand for. 127 is NaN, and the top bit is the sign."""
    values = [(c / 8 if c < 8 else (1 + c % 8 / 8) * 2 ** (c // 8 - 1)) / 64 for c in range(127)]
    return torch.tensor(values, device=device)


def _fp8_codes(x: Tensor, noise: Tensor | None) -> Tensor:
    step = (x.abs().clamp(min=2**-6).view(torch.int32) & 0x7F800000).view(torch.float32) / 8
    steps = (x / step).round() if noise is None else (x / step + noise).round() + 0.0
    size = (steps.abs() * step).clamp(max=448)
    return torch.bucketize(size, _fp8_values(x.device)) + 128 * (steps.view(torch.int32) < 0)


def quantize(
    x: Tensor,
    format: str = "int8",
    group_size: int = 128,
    symmetric: bool = True,
    stochastic: bool = False,
) -> QuantizedTensor:
    """For finite input, bit for bit what the kernel gives after the same torch.manual_seed."""
    width, highest = x.shape[-1], {"int8": 127, "int4": 7, "fp8": 448}[format]
    size, lowest = min(group_size, width), -highest if symmetric else -highest - 1
    # Repeating the last element fills a short group without changing its range.
    columns = torch.arange(-(-width // size) * size, device=x.device).clamp(max=width - 1)
    groups = x.float()[..., columns].unflatten(-1, (-1, size))
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    reach = torch.maximum(-low, high) if symmetric else 0.5 * high - 0.5 * low
    # A tensor, because on a GPU torch divides by a number by multiplying with its inverse.
    scale = reach / torch.full_like(reach, 0.5 * (highest - lowest))
    scale = scale.masked_fill(scale < torch.finfo(torch.float32).tiny, 0)
    offset = torch.zeros_like(low) if symmetric else low - lowest * scale
    noise = None
    if stochastic:
        words = random_words(scale.numel() * -(-size // 8), x.device)
        halves = torch.stack([words & 0xFFFF, words >> 16], -1).view(*scale.shape[:-1], -1)
        noise = (halves[..., :size] | 1).float() / 65536 - 0.5
    if format == "fp8":
        codes = _fp8_codes(groups / scale.masked_fill(scale == 0, math.inf), noise).to(torch.uint8)
    else:
        steps = (groups - offset) * scale.reciprocal().masked_fill(scale == 0, 0)
        steps = steps if noise is None else steps + noise
        codes = steps.round().clamp(lowest, highest).to(torch.int8)
    data = codes.flatten(-2)[..., :width]
    if format == "int4":
        nibbles = functional.pad(data, (0, width % 2)).to(torch.uint8) & 15
        data = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    stored_offset = None if symmetric else offset[..., 0]
    return QuantizedTensor(data, scale[..., 0], stored_offset, format, group_size, x.shape, x.dtype)


def dequantize(q: QuantizedTensor) -> Tensor:
    codes, width = q.data.int(), q.shape[-1]
    if q.format == "int4":
        codes = (torch.stack([codes & 15, codes >> 4], -1).flatten(-2)[..., :width] ^ 8) - 8
    elif q.format == "fp8":
        values = functional.pad(_fp8_values(codes.device), (0, 1), value=math.nan)
        codes = torch.cat([values, -values])[codes.long()]
    group = torch.arange(width, device=codes.device).div(q.group_size, rounding_mode="floor")
    x = codes.float() * q.scale[..., group]
    return (x if q.offset is None else x + q.offset[..., group]).to(q.dtype)


def linear(x: Tensor, q: QuantizedTensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, dequantize(q.float()).to(x.dtype), bias)


def swiglu_quantize(gate: Tensor, up: Tensor, *options: Any) -> QuantizedTensor:
    return quantize(swiglu(gate.double(), up.double()).to(gate.dtype), *options)


def add_rms_norm_quantize(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float = 1e-6, *options: Any
) -> tuple[QuantizedTensor, Tensor]:
    total = (x.float() + residual.float()).to(x.dtype)
    return quantize(rms_norm(total.double(), weight, eps).to(x.dtype), *options), total
