"""Chooses each group's range by trying several, from the weights alone.

Clipping a group's extremes gives its other values finer steps. An error counts by the size of its
value plus the group's RMS: with plain squares, models lose too much of their largest weights.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from dsops._quant.tensor import FORMATS, QuantizedTensor

_AT_ONCE = {True: 2**24, False: 2**18}  # elements on a GPU, and in a CPU's cache


def _trials(x: Tensor, lowest: int, symmetric: bool) -> Iterator[Tensor]:
    """x in steps, for each range."""
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    if symmetric:
        # There is one more code below 0 than above. The scale's sign gives it to the longer side.
        extreme = torch.where(high > -low, high, low)
        return (x * ((lowest + 1 - beyond / 2) / extreme) for beyond in range(11))
    share, ends = (x - low) / (high - low), itertools.product((0, 0.4, 0.8, 1.2), repeat=2)
    return (share * (-2 * lowest - 1 + below + above) + (lowest - below) for below, above in ends)


def _best(x: Tensor, exists: Tensor, lowest: int, symmetric: bool) -> list[Tensor]:
    """The codes, scale and offset of each group, which lies along the last dimension."""
    size = x.abs().amax(-1, keepdim=True)
    x = x / size  # so that no cube overflows
    weight = (x.abs() + x.square().mean(-1, keepdim=True).sqrt()) * exists
    weight /= weight.sum(-1, keepdim=True)

    def mean(values: Tensor) -> Tensor:
        return (weight * values).sum(-1, keepdim=True)

    centre, best = torch.zeros_like(size) if symmetric else mean(x), None
    for steps in _trials(x, lowest, symmetric):
        codes = steps.round_().clamp_(lowest, -lowest - 1)
        # The line of least squares through these codes.
        middle = centre if symmetric else mean(codes)
        spread = codes if symmetric else codes - middle
        scale = mean(spread * x) / mean(spread.square())
        offset = centre - scale * middle
        trial = [mean((x - torch.addcmul(offset, codes, scale)).square_()), codes, scale, offset]
        is_better = trial[0] < (best or trial)[0]
        best = [torch.where(is_better, *pair) for pair in zip(trial, best or trial, strict=True)]
    assert best
    return [best[1], best[2] * size, best[3] * size]


def improve(q: QuantizedTensor, x: Tensor) -> None:
    """Rewrites q, which is x quantized. Groups that are constant or not finite stay as they are."""
    bits, width = FORMATS[q.format][0], x.shape[-1]
    if x.is_meta or not x.numel():
        return
    size, groups = min(q.group_size, width), q.scale.shape[-1]
    # Repeating the last element fills a short group without changing its range.
    columns = torch.arange(groups * size, device=x.device).view(groups, size)
    exists, columns = columns < width, columns.clamp(max=width - 1)
    step = max(_AT_ONCE[x.is_cuda] // width, 1)
    parts = [part.reshape(-1, part.shape[-1]) for part in (x, *q._parts().values())]
    for start in range(0, len(parts[0]), step):
        rows, data, *tables = (part[start : start + step] for part in parts)
        codes, *found = _best(
            rows[:, columns].float(), exists, -(2 ** (bits - 1)), q.offset is None
        )
        is_kept = ~((tables[0][..., None] > 0) & found[0].isfinite() & found[1].isfinite())
        for table, values in zip(tables, found, strict=False):
            table.copy_(torch.where(is_kept[..., 0], table, values[..., 0]))
        codes, is_kept = (
            t.flatten(1)[:, :width] for t in (codes.to(torch.int8), is_kept.expand_as(codes))
        )
        if bits == 4:
            nibbles = functional.pad(codes, (0, width % 2)).view(torch.uint8) & 15
            codes, is_kept = nibbles[:, ::2] | nibbles[:, 1::2] << 4, is_kept[:, ::2]
        data.copy_(torch.where(is_kept, data, codes))
