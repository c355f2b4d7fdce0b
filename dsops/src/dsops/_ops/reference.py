"""The transformer ops in plain torch. They compute in the dtype they are given: pass float64."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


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


def random_words(blocks: int, device: torch.device) -> Tensor:
    seed = torch.randint(2**63 - 1, (1,), device=device)
    return _philox(seed, torch.arange(blocks, device=device))


def bias_dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor, p: float, training: bool = True
) -> Tensor:
    """Drops the same elements as the kernel does after the same torch.manual_seed."""
    y = x if bias is None else x + bias
    if training and p > 0:
        words = random_words(-(-x.numel() // 4), x.device).flatten()[: x.numel()].view(x.shape)
        y = y * (words >> 8 >= round(p * 2**24)) * (1 / (1 - p) if p < 1 else 0)
    return y + residual
