"""The quantizers in plain torch."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dsops._core.launch import ceil_div
from dsops._ops.reference import random_words, rms_norm, swiglu
from dsops._quant.tensor import QuantizedTensor, pack_codes

_HIGHEST_CODE = {"int8": 127, "int4": 7, "fp8": 448}


def _fp8_value(code: int) -> float:
    exponent, mantissa = divmod(code, 8)
    if exponent == 0:  # subnormal
        return mantissa / 8 * 2.0**-6
    return (1 + mantissa / 8) * 2.0 ** (exponent - 7)


def _fp8_values(device: torch.device) -> Tensor:
    """What the codes 0 to 126 stand for. 127 is NaN, and the top bit is the sign."""
    return torch.tensor([_fp8_value(code) for code in range(127)], device=device)


def _fp8_codes(x: Tensor, noise: Tensor | None) -> Tensor:
    exponent_bits = x.abs().clamp(min=2**-6).view(torch.int32) & 0x7F800000
    spacing = exponent_bits.view(torch.float32) / 8  # between neighbouring fp8 values
    # With noise, adding 0.0 turns -0 into 0.
    steps = (x / spacing).round() if noise is None else (x / spacing + noise).round() + 0.0
    magnitude = (steps.abs() * spacing).clamp(max=448)
    is_negative = steps.view(torch.int32) < 0  # also for -0
    codes = torch.bucketize(magnitude, _fp8_values(x.device)) + 128 * is_negative
    return codes.to(torch.uint8)


def _as_groups(x: Tensor, group_size: int) -> Tensor:
    """[..., groups, group_size]. A short group is filled with copies of its last element."""
    width = x.shape[-1]
    padded_width = ceil_div(width, group_size) * group_size
    columns = torch.arange(padded_width, device=x.device).clamp(max=width - 1)
    groups: Tensor = x.float()[..., columns].unflatten(-1, (-1, group_size))
    return groups


def _scale_and_offset(
    groups: Tensor, lowest: int, highest: int, symmetric: bool
) -> tuple[Tensor, Tensor]:
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    half_range = torch.maximum(-low, high) if symmetric else 0.5 * high - 0.5 * low
    # The divisor is a tensor, because on a GPU torch divides by a number through its inverse.
    scale = half_range / torch.full_like(half_range, 0.5 * (highest - lowest))
    scale = scale.masked_fill(scale < torch.finfo(torch.float32).tiny, 0)
    offset = torch.zeros_like(low) if symmetric else low - lowest * scale
    return scale, offset


def _rounding_noise(groups: Tensor) -> Tensor:
    """Uniform in (-0.5, 0.5). An element takes 16 random bits, so a Philox block serves eight."""
    leading_dims, group_size = groups.shape[:-1], groups.shape[-1]
    words = random_words(leading_dims.numel() * ceil_div(group_size, 8), groups.device)
    halves = torch.stack([words & 0xFFFF, words >> 16], -1).view(*leading_dims, -1)
    return (halves[..., :group_size] | 1).float() / 65536 - 0.5


def quantize(
    x: Tensor,
    format: str = "int8",
    group_size: int = 128,
    symmetric: bool = True,
    stochastic: bool = False,
) -> QuantizedTensor:
    """For finite input, bit for bit what the kernel gives after the same torch.manual_seed."""
    width = x.shape[-1]
    highest = _HIGHEST_CODE[format]
    lowest = -highest if symmetric else -highest - 1
    groups = _as_groups(x, min(group_size, width))
    scale, offset = _scale_and_offset(groups, lowest, highest, symmetric)
    noise = _rounding_noise(groups) if stochastic else None
    if format == "fp8":
        codes = _fp8_codes(groups / scale.masked_fill(scale == 0, math.inf), noise)
    else:
        steps = (groups - offset) * scale.reciprocal().masked_fill(scale == 0, 0)
        if noise is not None:
            steps = steps + noise
        codes = steps.round().clamp(lowest, highest).to(torch.int8)
    data = codes.flatten(-2)[..., :width]
    if format == "int4":
        data = pack_codes(data, format)
    stored_offset = None if symmetric else offset[..., 0]
    return QuantizedTensor(data, scale[..., 0], stored_offset, format, group_size, x.shape, x.dtype)


def _search_grids(
    groups: Tensor, lowest: int, symmetric: bool, is_free: bool
) -> tuple[Tensor, Tensor]:
    """The step and the zero of each range that is tried, along a new first dimension."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    if not is_free:
        low, high = low.clamp(max=0), high.clamp(min=0)
    ranges = torch.arange(16.0, device=groups.device).view(16, *[1] * groups.dim())
    if symmetric:
        steps_clipped = torch.where(ranges <= 12, ranges / 4 - 1.5, ranges - 11)
        step = torch.where(high > -low, high, low) / (lowest - steps_clipped)
        return step, torch.zeros_like(step)
    below, above = 0.4 * (ranges / 4).floor(), 0.4 * (ranges % 4)
    step = (high - low) / (-2 * lowest - 1 + below + above)
    zero = lowest - below - low / step
    return step, zero if is_free else zero.round().clamp(lowest, -lowest - 1)


def searched_values(
    x: Tensor,
    importance: Tensor,
    format: str,
    group_size: int,
    symmetric: bool,
    scale_dtype: torch.dtype,
) -> Tensor:
    """The search's result, dequantized to float64, for whole groups that are not constant."""
    groups = x.double().unflatten(-1, (-1, group_size))
    weights = importance.double().expand_as(x).unflatten(-1, (-1, group_size))
    lowest = -_HIGHEST_CODE[format] - 1
    is_free = not symmetric and scale_dtype == torch.float32
    origin = (groups.amin(-1, True) + groups.amax(-1, True)) / 2 if is_free else 0
    groups = groups - origin
    step, zero = _search_grids(groups, lowest, symmetric, is_free)

    def total(values: Tensor) -> Any:
        return (weights * values).sum(-1, keepdim=True)

    def steps() -> Any:
        return (groups / step + zero).round().clamp(lowest, -lowest - 1) - zero

    if is_free:
        zero = zero + total(steps() - groups / step) / weights.sum(-1, keepdim=True)
    step = (total(steps() * groups) / total(steps().square())).to(scale_dtype).double()
    candidates = steps() * step
    best = total((candidates - groups).square()).argmin(0, keepdim=True)
    values: Tensor = candidates.take_along_dim(best, 0)[0] + origin
    return values.flatten(-2)


def dequantize(q: QuantizedTensor) -> Tensor:
    codes, width = q.data.int(), q.shape[-1]
    if q.format == "int4":
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)[..., :width]
        codes = (nibbles ^ 8) - 8  # extends the sign
    elif q.format == "fp8":
        positive = functional.pad(_fp8_values(codes.device), (0, 1), value=math.nan)
        codes = torch.cat([positive, -positive])[codes.long()]
    group = torch.arange(width, device=codes.device).div(q.group_size, rounding_mode="floor")
    x = codes.float() * q.scale[..., group].float()
    if q.offset is not None:
        x = x + q.offset[..., group]
    return x.to(q.dtype)


def linear(x: Tensor, q: QuantizedTensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, dequantize(q.float()).to(x.dtype), bias)


def expert_linear(x: Tensor, q: QuantizedTensor, experts: Tensor) -> Tensor:
    weights = dequantize(q.float()).to(x.dtype)
    is_chosen = experts[:, None] == torch.arange(len(weights), device=x.device)
    return (torch.einsum("rc,efc->ref", x, weights) * is_chosen[..., None]).sum(1)


def swiglu_quantize(gate: Tensor, up: Tensor, *options: Any) -> QuantizedTensor:
    return quantize(swiglu(gate.double(), up.double()).to(gate.dtype), *options)


def add_rms_norm_quantize(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float = 1e-6, *options: Any
) -> tuple[QuantizedTensor, Tensor]:
    total = (x.float() + residual.float()).to(x.dtype)
    return quantize(rms_norm(total.double(), weight, eps).to(x.dtype), *options), total
