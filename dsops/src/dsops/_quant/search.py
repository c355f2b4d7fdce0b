"""Chooses each group's range by trying several, from the weights alone.

Clipping a group's extremes gives its other values finer steps. An error counts by the size of its
value plus the group's RMS: with plain squares, models lose too much of their largest weights.
In this module, a group lies along the last dimension.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dsops._quant.tensor import FORMATS, QuantizedTensor

# How many elements are searched at a time. On a CPU they should stay in the cache.
_GPU_CHUNK = 2**24
_CPU_CHUNK = 2**18


class _Fit(NamedTuple):
    codes: Tensor
    scale: Tensor
    offset: Tensor
    error: Tensor


def _symmetric_candidates(groups: Tensor, lowest_code: int) -> Iterator[Tensor]:
    """Unrounded codes, for each of several ranges that clip more and more."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    # There is one more code below 0 than above. The scale's sign gives it to the longer side.
    extreme = torch.where(high > -low, high, low)
    for half_steps in range(11):
        code_of_extreme = lowest_code + 1 - half_steps / 2
        yield groups * (code_of_extreme / extreme)


def _asymmetric_candidates(groups: Tensor, lowest_code: int) -> Iterator[Tensor]:
    """Unrounded codes, for ranges that clip each end by up to 1.2 steps."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    fraction = (groups - low) / (high - low)
    steps = -2 * lowest_code - 1
    for below, above in itertools.product((0, 0.4, 0.8, 1.2), repeat=2):
        yield fraction * (steps + below + above) + (lowest_code - below)


def _fit_line(groups: Tensor, codes: Tensor, importance: Tensor, mean_value: Tensor | None) -> _Fit:
    """The scale and offset for these codes, by weighted least squares.

    `mean_value` is each group's weighted mean, or None for a symmetric fit, which has no offset.
    """

    def mean(values: Tensor) -> Tensor:
        return (importance * values).sum(-1, keepdim=True)

    if mean_value is None:
        scale = mean(codes * groups) / mean(codes.square())
        offset = torch.zeros_like(scale)
    else:
        mean_code = mean(codes)
        centred_codes = codes - mean_code
        scale = mean(centred_codes * groups) / mean(centred_codes.square())
        offset = mean_value - scale * mean_code
    error = mean((groups - torch.addcmul(offset, codes, scale)).square_())
    return _Fit(codes, scale, offset, error)


def _better_of(best: _Fit, trial: _Fit) -> _Fit:
    """Chooses for each group by itself."""
    is_better = trial.error < best.error
    return _Fit(*(torch.where(is_better, new, old) for new, old in zip(trial, best, strict=True)))


def _best_fit(groups: Tensor, is_real: Tensor, bits: int, symmetric: bool) -> _Fit:
    """`is_real` is false for the elements that only pad a short group."""
    magnitude = groups.abs().amax(-1, keepdim=True)
    groups = groups / magnitude  # so that no cube overflows
    rms = groups.square().mean(-1, keepdim=True).sqrt()
    importance = (groups.abs() + rms) * is_real
    importance /= importance.sum(-1, keepdim=True)

    lowest_code = -(2 ** (bits - 1))
    highest_code = -lowest_code - 1
    candidates = _symmetric_candidates if symmetric else _asymmetric_candidates
    mean_value = None if symmetric else (importance * groups).sum(-1, keepdim=True)
    fits = (
        _fit_line(groups, codes.round_().clamp_(lowest_code, highest_code), importance, mean_value)
        for codes in candidates(groups, lowest_code)
    )
    best = functools.reduce(_better_of, fits)
    return best._replace(scale=best.scale * magnitude, offset=best.offset * magnitude)


def _store(fit: _Fit, q: QuantizedTensor) -> None:
    """Writes the fit into q's rows, except for groups that are constant or not finite."""
    width = q.shape[-1]
    is_usable = (q.scale[..., None] > 0) & fit.scale.isfinite() & fit.offset.isfinite()
    q.scale.copy_(torch.where(is_usable, fit.scale, q.scale[..., None])[..., 0])
    if q.offset is not None:
        q.offset.copy_(torch.where(is_usable, fit.offset, q.offset[..., None])[..., 0])

    data = fit.codes.to(torch.int8).flatten(1)[:, :width]
    is_usable = is_usable.expand_as(fit.codes).flatten(1)[:, :width]
    if q.format == "int4":
        nibbles = functional.pad(data, (0, width % 2)).view(torch.uint8) & 15
        data = nibbles[:, ::2] | (nibbles[:, 1::2] << 4)
        is_usable = is_usable[:, ::2]
    q.data.copy_(torch.where(is_usable, data, q.data))


def improve(q: QuantizedTensor, x: Tensor) -> None:
    """Rewrites q, which is x quantized, in place."""
    if x.is_meta or x.numel() == 0:
        return
    width = x.shape[-1]
    group_size, group_count = min(q.group_size, width), q.scale.shape[-1]
    columns = torch.arange(group_count * group_size, device=x.device).view(group_count, group_size)
    is_real = columns < width
    # Repeating the last element fills a short group without changing its range.
    columns = columns.clamp(max=width - 1)

    x_rows = x.reshape(-1, width)
    q_rows = q._map_parts(lambda part: part.view(-1, part.shape[-1]))
    chunk = _GPU_CHUNK if x.is_cuda else _CPU_CHUNK
    rows_per_chunk = max(chunk // width, 1)
    for start in range(0, len(x_rows), rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        groups = x_rows[rows][:, columns].float()
        fit = _best_fit(groups, is_real, FORMATS[q.format].bits, symmetric=q.offset is None)
        _store(fit, q_rows[rows])
