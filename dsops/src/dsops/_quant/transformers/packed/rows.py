"""Finds out what a converter of transformers does to the rows of weights.

It is run on narrow tensors whose elements are numbered. If whole rows come out, however they are
stacked, joined or reordered, then the same can be done to quantized rows.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
)

_WIDTH = 8


class Rows(NamedTuple):
    numbers: Tensor
    is_transposed: bool


def numbered_rows(leading_shape: Sequence[int], first: int = 0) -> Tensor:
    end = first + math.prod(leading_shape)
    return torch.arange(first * _WIDTH, end * _WIDTH, device="cpu").view(*leading_shape, _WIDTH)


def rows_in(converted: Tensor) -> Rows | None:
    """None if the rows did not stay whole."""
    for is_transposed in (False, True):
        if converted.dim() >= 2 and converted.shape[-2 if is_transposed else -1] == _WIDTH:
            rows = converted.mT if is_transposed else converted
            numbers = rows[..., 0].long() // _WIDTH
            if (rows == numbers[..., None] * _WIDTH + numbered_rows(())).all():
                return Rows(numbers, is_transposed)
    return None


def llama4_rules(model: Any) -> list[Any]:
    """Packed checkpoints have Llama 4's experts one by one, for which transformers has no rule."""
    if not any(type(module).__name__ == "Llama4TextExperts" for module in model.modules()):
        return []
    experts = "feed_forward.experts"
    gate_and_up = [f"{experts}.*.gate_proj.weight", f"{experts}.*.up_proj.weight"]
    join = [MergeModulelist(0), Concatenate(1), Transpose(1, 2)]
    stack = [MergeModulelist(0), Transpose(1, 2)]
    return [
        WeightConverter(gate_and_up, f"{experts}.gate_up_proj", join),
        WeightConverter(f"{experts}.*.down_proj.weight", f"{experts}.down_proj", stack),
    ]
