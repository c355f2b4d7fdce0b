"""Loads the quantized weights of a checkpoint that `save_pretrained` wrote."""

import dataclasses
from typing import Any

import torch

from dsops._core.checks import list_dtypes
from dsops._core.launch import DTYPES
from dsops._quant.module import stored_name
from dsops._quant.quantize import quantize
from dsops._quant.state_dict import LAYOUT_SUFFIX, unflatten_state_dict
from dsops._quant.tensor import QuantizedTensor, check_same_layout
from dsops._quant.transformers.checkpoint import Checkpoint
from dsops._quant.transformers.conversions import Rules
from dsops._quant.transformers.loader import StoredLoader, StoredWeight
from dsops._quant.transformers.saving import without_converters_of


def _empty_weights(checkpoint: Checkpoint) -> dict[str, QuantizedTensor]:
    """On the meta device, by their names in the checkpoint."""
    state = {
        key: checkpoint[key] if key.endswith(LAYOUT_SUFFIX) else checkpoint.on_meta(key)
        for key in checkpoint
    }
    weights = {}
    for name, q in unflatten_state_dict(state).items():
        if isinstance(q, QuantizedTensor):
            _check_parts(name, q)
            weights[name] = q
        elif name.endswith(".data") and name.removesuffix(".data") + ".scale" in checkpoint:
            raise ValueError(f"state lacks {name.removesuffix('.data') + LAYOUT_SUFFIX!r}")
    return weights


def _check_parts(name: str, q: QuantizedTensor) -> None:
    if q.scale.dtype not in DTYPES:
        raise ValueError(f"{name}.scale is {q.scale.dtype}; expected {list_dtypes(DTYPES)}")
    wide = torch.empty(q.shape, dtype=q.dtype, device="meta")
    expected = quantize(wide, q.format, q.group_size, symmetric=q.offset is None)
    try:
        check_same_layout(q, expected._on_meta_with(q.group_size, q.scale.dtype))
    except ValueError as error:
        raise ValueError(f"the checkpoint has a damaged {name!r}: {error}") from None


def _stored_weight(
    checkpoint: Checkpoint, key: str, empty: QuantizedTensor, is_transposed: bool
) -> StoredWeight:
    def read(device: torch.device) -> QuantizedTensor:
        parts: dict[str, Any] = {part: checkpoint[f"{key}.{part}"] for part in empty._parts()}
        return dataclasses.replace(empty, **parts).to(device)

    return StoredWeight(empty, is_transposed, read)


class OwnLoader(StoredLoader):
    def __init__(self, model: Any, checkpoint: Checkpoint, rules: Rules) -> None:
        # By the key that its codes would have, each weight that the model could hold quantized.
        places = {
            f"{stored_name(name, is_transposed)}.data": (name, is_transposed)
            for name, parameter in model.named_parameters(remove_duplicate=False)
            for is_transposed in (False, True)
            if parameter.dim() >= 2
        }
        known = dict.fromkeys(places, True)
        weights, used_places, unused = {}, [], []
        self.keys = set()
        for key, empty in _empty_weights(checkpoint).items():
            place = rules.rename(f"{key}.data", known)
            if place is None:
                unused.append(key)
                continue
            name, is_transposed = places[place]
            weights[name] = _stored_weight(checkpoint, key, empty, is_transposed)
            used_places.append(place)
            self.keys |= {key + LAYOUT_SUFFIX, *(f"{key}.{part}" for part in empty._parts())}

        super().__init__(model, weights)
        self.rules = without_converters_of(used_places, rules.all)
        wide_names = Rules(model, self.rules).conversions(checkpoint.keys() - self.keys)
        self.provided = {*weights, *wide_names}
        self.check_unused(unused)
