"""Finds the quantized weights in a checkpoint's files, without reading their codes."""

from collections.abc import Iterable
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from dsops._quant.quantize import quantize
from dsops._quant.state_dict import LAYOUT_SUFFIX, unflatten_state_dict
from dsops._quant.tensor import QuantizedTensor


def _keys_and_layouts(path: str) -> tuple[list[str], dict[str, Tensor]]:
    """Also gives a tensor with no elements for each scale, for its dtype."""
    if path.endswith(".safetensors"):
        file: Any = safe_open(path, framework="pt")  # type: ignore[no-untyped-call]
        keys, read, read_part = list(file.keys()), file.get_tensor, file.get_slice
    else:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        keys, read, read_part = list(state), state.get, state.get
    scales = {key: read_part(key)[:0] for key in keys if key.endswith(".weight.scale")}
    return keys, scales | {key: read(key) for key in keys if key.endswith(LAYOUT_SUFFIX)}


def quantized_weights(paths: Iterable[str]) -> dict[str, QuantizedTensor]:
    """Empty weights on the meta device, by the names that the wide weights would have."""
    keys: set[str] = set()
    layouts: dict[str, Tensor] = {}
    with torch.device("cpu"):  # from_pretrained has made meta the default
        for path in paths:
            file_keys, file_layouts = _keys_and_layouts(str(path))
            keys.update(file_keys)
            layouts.update(file_layouts)
    for key in keys:
        layout_key = key.removesuffix(".data") + LAYOUT_SUFFIX
        if key.endswith(".weight.data") and layout_key not in keys:
            raise ValueError(f"state lacks {layout_key!r}")

    # Unflattening checks the layouts and that every part is there. It reads no other tensor.
    unread = torch.empty(0, device="meta")
    state = unflatten_state_dict(dict.fromkeys(keys, unread) | layouts)
    weights = {}
    for name, q in state.items():
        if isinstance(q, QuantizedTensor):
            wide = torch.empty(q.shape, dtype=q.dtype, device="meta")
            empty = quantize(wide, q.format, q.group_size, symmetric=q.offset is None)
            weights[name] = empty._on_meta_with(q.group_size, q.scale.dtype)
    return weights
