"""The transformer ops in plain torch. They compute in the dtype they are given: pass float64."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dsops._core.launch import ceil_div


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
    logits = x * scale
    if mask is not None and mask.dtype == torch.bool:
        logits = logits.masked_fill(~mask, -math.inf)
    elif mask is not None:
        logits = logits + mask
    if causal:
        cached_keys = x.shape[-1] - x.shape[-2] if align == "last" else 0
        future = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1 + cached_keys)
        logits = logits.masked_fill(future, -math.inf)
    is_fully_masked = (logits == -math.inf).all(-1, keepdim=True)
    return logits.masked_fill(is_fully_masked, 0).softmax(-1).masked_fill(is_fully_masked, 0)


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
    heads_dim = -3 if heads_first else -2
    cos, sin = cos.unsqueeze(heads_dim), sin.unsqueeze(heads_dim)
    pair_count = cos.shape[-1]
    to_rotate, rest = x[..., : 2 * pair_count], x[..., 2 * pair_count :]
    if interleaved:
        u, v = to_rotate[..., ::2], to_rotate[..., 1::2]
    else:
        u, v = to_rotate[..., :pair_count], to_rotate[..., pair_count:]
    rotated = torch.stack([u * cos - v * sin, u * sin + v * cos], -1 if interleaved else -2)
    return torch.cat([rotated.flatten(-2), rest], -1)


def rotary_qk(q: Tensor, k: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return rotary(q, *rest), rotary(k, *rest)


def rotary_per_column(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_first: bool, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    heads_dim = -3 if heads_first else -2
    cos, sin = cos.unsqueeze(heads_dim), sin.unsqueeze(heads_dim)
    width = cos.shape[-1]

    def rotate(x: Tensor) -> Tensor:
        to_rotate, rest = x[..., :width], x[..., width:]
        u, v = (
            (to_rotate[..., ::2], to_rotate[..., 1::2]) if interleaved else to_rotate.chunk(2, -1)
        )
        turned = torch.stack([-v, u], -1 if interleaved else -2).flatten(-2)
        return torch.cat([to_rotate * cos + turned * sin, rest], -1)

    return rotate(q), rotate(k)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    softcap: float | None = None,
    **options: Any,
) -> Tensor:
    if softcap is not None:
        logits = softcap * (logits / softcap).tanh()
    rows = logits.reshape(-1, logits.shape[-1])
    loss = functional.cross_entropy(rows, target.flatten(), weight, **options)
    return loss.view(target.shape) if loss.dim() else loss


def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    return cross_entropy(functional.linear(x, weight, bias), target, **options)


def philox(seed: Tensor, counter: Tensor) -> Tensor:
    """Philox4x32-10: four 32-bit words for each counter, along a new last dimension."""
    low_half = 0xFFFFFFFF
    a, b = counter & low_half, counter >> 32
    c, d = seed & low_half, seed >> 32
    for round_number in range(10):
        key0 = round_number * 0x9E3779B9
        key1 = round_number * 0xBB67AE85
        # These products wrap, which keeps their low 64 bits.
        product0 = a * 0xD2511F53
        product1 = c * 0xCD9E8D57
        a = ((product1 >> 32) ^ b ^ key0) & low_half
        b = product1 & low_half
        c = ((product0 >> 32) ^ d ^ key1) & low_half
        d = product0 & low_half
    return torch.stack([a, b, c, d], -1)


def random_words(blocks: int, device: torch.device) -> Tensor:
    """The [blocks, 4] random words that a kernel would draw at this point."""
    seed = torch.randint(2**63 - 1, (1,), device=device)
    return philox(seed, torch.arange(blocks, device=device))


def bias_dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor, p: float, training: bool = True
) -> Tensor:
    """Drops the same elements as the kernel does after the same torch.manual_seed."""
    y = x if bias is None else x + bias
    if training and p > 0:
        words = random_words(ceil_div(x.numel(), 4), x.device).flatten()[: x.numel()]
        is_kept = (words.view(x.shape) >> 8) >= round(p * 2**24)
        gain = 1 / (1 - p) if p < 1 else 0
        y = y * is_kept * gain
    return y + residual
