"""State dicts of plain tensors, for formats such as safetensors that hold nothing else."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dsops._core.launch import DTYPES
from dsops._quant.tensor import FORMATS, QuantizedTensor

_VERSION = 1
# Holds as int64 the version, format, dtype, whether asymmetric, group size and shape.
LAYOUT_SUFFIX = ".dsops_layout"


def flatten_state_dict(state: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each quantized tensor NAME with NAME.data, NAME.scale and the like."""
    flat = dict(state)
    for name, q in state.items():
        if not isinstance(q, QuantizedTensor):
            continue
        kinds = (list(FORMATS).index(q.format), list(DTYPES).index(q.dtype), q.offset is not None)
        parts = {f"{name}.{part}": tensor.contiguous() for part, tensor in q._parts().items()}
        parts[name + LAYOUT_SUFFIX] = torch.tensor(
            [_VERSION, *kinds, q.group_size, *q.shape], device="cpu"
        )
        if taken := state.keys() & parts:
            raise ValueError(f"state has {min(taken)!r}, which a part of {name!r} would replace")
        del flat[name]
        flat.update(parts)
    return flat


def _restored(name: str, flat: dict[str, Any]) -> QuantizedTensor:
    layout: Tensor = flat.pop(name + LAYOUT_SUFFIX)
    if layout.dtype != torch.int64 or layout.dim() != 1 or len(layout) < 6:
        raise ValueError(
            f"state has a damaged {name + LAYOUT_SUFFIX!r}; expected six or more int64 numbers"
        )
    version, format, dtype, has_offset, group_size, *shape = layout.tolist()
    if version != _VERSION or format not in range(len(FORMATS)) or dtype not in range(len(DTYPES)):
        raise ValueError(
            f"state has {name!r} in a version or format that this dsops cannot read. Upgrade dsops."
        )
    keys = [f"{name}.{part}" for part in ("data", "scale", "offset")[: 3 if has_offset else 2]]
    if missing := [key for key in keys if key not in flat]:
        raise ValueError(f"state lacks {missing[0]!r}")
    data, scale, offset = (
        flat.pop(keys[0]),
        flat.pop(keys[1]),
        flat.pop(keys[2]) if has_offset else None,
    )
    return QuantizedTensor(
        data,
        scale,
        offset,
        list(FORMATS)[format],
        group_size,
        torch.Size(shape),
        list(DTYPES)[dtype],
    )


def unflatten_state_dict(state: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten_state_dict`."""
    flat = dict(state)
    for name in [key.removesuffix(LAYOUT_SUFFIX) for key in state if key.endswith(LAYOUT_SUFFIX)]:
        flat[name] = _restored(name, flat)
    return flat
