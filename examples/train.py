"""Trains one small transformer twice from the same start: on torch's ops, and on dsops's.

    python examples/train.py [--steps N] [--width N] [--length N]

Exits 1 unless the mean losses over each tenth of the run agree within 1%.
"""

import argparse
import functools
import statistics
import time
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import dsops

LAYERS, HEAD_WIDTH, BATCH = 4, 64, 16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return functional.rms_norm(total, weight.shape, weight, 1e-6), total


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]  # the same for every head
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def _softmax(x: Tensor, scale: float, causal: bool) -> Tensor:
    future = torch.full(x.shape[-2:], causal, device=x.device).triu(1)
    return (x * scale).masked_fill(future, -torch.inf).softmax(-1)


TORCH = SimpleNamespace(
    add_rms_norm=_add_rms_norm,
    rotary=_rotary,
    softmax=_softmax,
    swiglu=lambda gate, up: functional.silu(gate) * up,
    optim=SimpleNamespace(AdamW=functools.partial(torch.optim.AdamW, fused=True)),
)


class Block(nn.Module):
    """Attention and an MLP. Each residual addition is fused into the norm that follows it."""

    def __init__(self, ops: Any, width: int) -> None:
        super().__init__()
        self.ops = ops
        self.attention_gain = nn.Parameter(torch.ones(width))
        self.q = nn.Linear(width, width, bias=False)
        self.k = nn.Linear(width, width, bias=False)
        self.v = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp_gain = nn.Parameter(torch.ones(width))
        self.gate = nn.Linear(width, 3 * width, bias=False)
        self.up = nn.Linear(width, 3 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD_WIDTH)) for layer in (self.q, self.k, self.v))
        q = self.ops.rotary(q, cos, sin).transpose(1, 2)
        k = self.ops.rotary(k, cos, sin).transpose(1, 2)
        attention = self.ops.softmax(q @ k.mT, HEAD_WIDTH**-0.5, causal=True)
        return self.out((attention @ v.transpose(1, 2)).transpose(1, 2).flatten(2))

    def forward(self, update: Tensor, total: Tensor, cos: Tensor, sin: Tensor) -> Any:
        """`total` is the residual stream, and `update` is what has yet to be added to it."""
        x, total = self.ops.add_rms_norm(update, total, self.attention_gain)
        x, total = self.ops.add_rms_norm(self.attend(x, cos, sin), total, self.mlp_gain)
        return self.down(self.ops.swiglu(self.gate(x), self.up(x))), total


class Model(nn.Module):
    """Predicts the next byte. `ops` is dsops, or TORCH."""

    def __init__(self, ops: Any, width: int) -> None:
        super().__init__()
        self.ops = ops
        self.embed = nn.Embedding(256, width)
        self.head = nn.Linear(width, 256)
        self.blocks = nn.ModuleList(Block(ops, width) for _ in range(LAYERS))
        self.final_gain = nn.Parameter(torch.ones(width))

    def forward(self, tokens: Tensor) -> Any:
        frequencies = 1e4 ** -torch.linspace(0, 1, HEAD_WIDTH // 2, device=DEVICE)
        angles = torch.arange(tokens.shape[1], device=DEVICE)[:, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        update = self.embed(tokens)
        total = torch.zeros_like(update)
        for block in self.blocks:
            update, total = block(update, total, cos, sin)
        x, _ = self.ops.add_rms_norm(update, total, self.final_gain)
        return self.head(x)


def train(ops: Any, steps: int, width: int, length: int) -> tuple[list[float], float]:
    """The losses, and the median milliseconds of a step."""
    torch.manual_seed(0)
    text = " ".join(topics.values()).encode()
    windows = torch.tensor(list(text)).unfold(0, length + 1, 1)
    model = Model(ops, width).to(DEVICE)
    optimizer = ops.optim.AdamW(model.parameters(), lr=5e-4)
    losses, times = [], []
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,))].to(DEVICE)
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    return losses, 1000 * statistics.median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 200, "width": 512, "length": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    if args.steps < 10 or args.length < 1 or args.width < HEAD_WIDTH or args.width % HEAD_WIDTH:
        parser.error(f"expected 10 steps or more, and a width that is a multiple of {HEAD_WIDTH}")
    torch.set_float32_matmul_precision("high")
    torch_losses, torch_ms = train(TORCH, args.steps, args.width, args.length)
    dsops_losses, dsops_ms = train(dsops, args.steps, args.width, args.length)

    print("| Steps | Loss, torch | Loss, dsops |\n|---|--:|--:|")
    tenth = args.steps // 10
    losses_agree = True
    for start in range(0, args.steps, tenth):
        end = min(start + tenth, args.steps)
        torch_loss = statistics.mean(torch_losses[start:end])
        dsops_loss = statistics.mean(dsops_losses[start:end])
        print(f"| {start + 1} to {end} | {torch_loss:.4f} | {dsops_loss:.4f} |")
        if not abs(dsops_loss / torch_loss - 1) <= 0.01:  # a NaN fails too
            losses_agree = False
    print(f"\nOne step on {DEVICE}: torch {torch_ms:.1f} ms, dsops {dsops_ms:.1f} ms")
    return 0 if losses_agree else 1


if __name__ == "__main__":
    raise SystemExit(main())
