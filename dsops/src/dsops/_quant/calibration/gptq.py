"""Rounds a weight so that the layer's outputs, and not its weights, stay close.

This is the method of GPTQ (Frantar et al., 2022). Columns are rounded in turn, those with the
largest inputs first, and each makes up for the errors of earlier ones as far as their inputs are
correlated. The scales are fixed beforehand, so the result has the usual layout.

With the inputs' covariance written as R @ R.T, where R is upper triangular, the outputs' error is
the norm of errors @ R. Column i of that product depends only on columns up to i, and is smallest if
column i is rounded from its value plus the sum of errors[j] * R[j, i] / R[i, i] over earlier j.
"""

import dataclasses

import torch
from torch import Tensor

from dsops._quant.calibration.inputs import Inputs
from dsops._quant.tensor import FORMATS, QuantizedTensor, pack_codes

_BLOCK = 64  # the columns whose errors are passed on in one matrix product
_MAX_ELEMENTS = 2**27  # of a matrix for several experts at once


def _feedback(covariance: Tensor) -> Tensor:
    """R[j, i] / R[i, i]. Cholesky's factor of the reversed matrix, reversed, is R."""
    reversed_covariance = covariance.flip(1, 2)
    factor, failures = torch.linalg.cholesky_ex(reversed_covariance)
    if failures.any():  # fp32 was not enough
        factor = torch.linalg.cholesky(reversed_covariance.double()).float()
    upper: Tensor = factor.flip(1, 2)
    return upper.div_(upper.diagonal(dim1=1, dim2=2)[:, None].clone())


def _round_in_turn(values: Tensor, scales: Tensor, feedback: Tensor, bits: int) -> Tensor:
    """The codes. Values and scales are [experts, columns, features]."""
    lowest = -(2 ** (bits - 1))
    targets, errors = values.clone(), values
    inverses = scales.reciprocal().masked_fill_(scales == 0, 0)
    for start in range(0, values.shape[1], _BLOCK):
        end = min(start + _BLOCK, values.shape[1])
        for i in range(start, end):
            codes = targets[:, i].mul_(inverses[:, i]).round_().clamp_(lowest, -lowest - 1)
            error = errors[:, i].addcmul_(codes, scales[:, i], value=-1)
            targets[:, i + 1 : end].addcmul_(feedback[:, i, i + 1 : end, None], error[:, None])
        targets[:, end:].baddbmm_(feedback[:, start:end, end:].mT, errors[:, start:end])
    return targets


def _codes(weight: Tensor, q: QuantizedTensor, covariance: Tensor) -> Tensor:
    """For a stack of experts."""
    experts = torch.arange(len(weight), device=weight.device)[:, None]
    order = covariance.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    groups = order.div(q.group_size, rounding_mode="floor")
    values = weight.mT[experts, order].float().contiguous()
    if q.offset is not None:
        values -= q.offset.mT[experts, groups]
    scales = q.scale.mT[experts, groups].float().contiguous()
    feedback = _feedback(covariance[experts[..., None], order[:, :, None], order[:, None]])
    codes = _round_in_turn(values, scales, feedback, FORMATS[q.format].bits).to(torch.int8)
    return codes[experts, order.argsort(dim=1)].mT


def round_for_outputs(weight: Tensor, q: QuantizedTensor, inputs: Inputs) -> QuantizedTensor:
    """q, which is the weight quantized, with the same scales and other codes."""
    weights, stack = (weight, q) if inputs.is_stack else (weight[None], q[None])
    count, features, width = weights.shape
    at_once = max(_MAX_ELEMENTS // (width * max(width, features)), 1)
    parts = []
    for start in range(0, count, at_once):
        end = min(start + at_once, count)
        codes = _codes(weights[start:end], stack[start:end], inputs.covariances(range(start, end)))
        parts.append(pack_codes(codes, q.format))
    return dataclasses.replace(q, data=torch.cat(parts).view(q.data.shape))
