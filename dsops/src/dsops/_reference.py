"""Every op in plain torch. Transformer ops compute in the dtype they are given: pass float64."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dsops._quantized import QuantizedTensor


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, weight_offset: float = 0.0
) -> Tensor:
    y = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return y if weight is None else y * (weight + weight_offset)


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
) -> Tensor:
    y = rms_norm(x - x.mean(-1, keepdim=True), weight, eps, weight_offset)
    return y if bias is None else y + bias


def add_layer_norm(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return layer_norm(x + residual, *rest), x + residual


def add_rms_norm(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return rms_norm(x + residual, *rest), x + residual


def softmax(
    x: Tensor,
    scale: float = 1.0,
    mask: Tensor | None = None,
    causal: bool = False,
    align: str = "first",
) -> Tensor:
    z = x * scale
    if mask is not None:
        z = z.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else z + mask
    if causal:
        cached = x.shape[-1] - x.shape[-2] if align == "last" else 0
        future = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1 + cached)
        z = z.masked_fill(future, -math.inf)
    hidden = (z == -math.inf).all(-1, keepdim=True)
    return z.masked_fill(hidden, 0).softmax(-1).masked_fill(hidden, 0)


def bias_gelu(x: Tensor, bias: Tensor | None, approximate: str = "tanh") -> Tensor:
    return functional.gelu(x if bias is None else x + bias, approximate=approximate)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def geglu(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Tensor:
    return functional.gelu(gate, approximate=approximate) * up


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    positions: Tensor | None = None,
    heads_first: bool = False,
) -> Tensor:
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    pairs, heads = cos.shape[-1], -3 if heads_first else -2
    cos, sin = cos.unsqueeze(heads), sin.unsqueeze(heads)
    head, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    a, b = (
        (head[..., ::2], head[..., 1::2]) if interleaved else (head[..., :pairs], head[..., pairs:])
    )
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), rest], -1)


def rotary_qk(q: Tensor, k: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return rotary(q, *rest), rotary(k, *rest)


def rotary_per_column(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_first: bool
) -> tuple[Tensor, Tensor]:
    width, heads = cos.shape[-1], -3 if heads_first else -2
    cos, sin = cos.unsqueeze(heads), sin.unsqueeze(heads)

    def turned(x: Tensor) -> Tensor:
        a, b = x[..., :width].chunk(2, -1)
        return torch.cat([x[..., :width] * cos + torch.cat([-b, a], -1) * sin, x[..., width:]], -1)

    return turned(q), turned(k)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    softcap: float | None = None,
    **options: Any,
) -> Tensor:
    z = logits if softcap is None else softcap * (logits / softcap).tanh()
    loss = functional.cross_entropy(z.reshape(-1, z.shape[-1]), target.flatten(), weight, **options)
    return loss.view(target.shape) if loss.dim() else loss


def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    return cross_entropy(functional.linear(x, weight, bias), target, **options)


def _philox(seed: Tensor, counter: Tensor) -> Tensor:
    """Philox4x32-10: four 32-bit words for each counter, along a new last dimension."""
    low = 0xFFFFFFFF
    a, b, c, d = counter & low, counter >> 32, seed & low, seed >> 32
    for step in range(10):
        key0, key1 = step * 0x9E3779B9, step * 0xBB67AE85
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # these wrap, which keeps the low 64 bits
        a, b, c, d = second >> 32 ^ b ^ key0, second, first >> 32 ^ d ^ key1, first
        a, b, c, d = a & low, b & low, c & low, d & low
    return torch.stack([a, b, c, d], -1)


def _words(blocks: int, device: torch.device) -> Tensor:
    seed = torch.randint(2**63 - 1, (1,), device=device)
    return _philox(seed, torch.arange(blocks, device=device))


def bias_dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor, p: float, training: bool = True
) -> Tensor:
    """Drops the same elements as the kernel does after the same torch.manual_seed."""
    y = x if bias is None else x + bias
    if training and p > 0:
        words = _words(-(-x.numel() // 4), x.device).flatten()[: x.numel()].view(x.shape)
        y = y * (words >> 8 >= round(p * 2**24)) * (1 / (1 - p) if p < 1 else 0)
    return y + residual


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
        words = _words(scale.numel() * -(-size // 8), x.device)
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
