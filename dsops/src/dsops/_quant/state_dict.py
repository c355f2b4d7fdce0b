"""State dicts of plain tensors, for formats such as safetensors that hold nothing else."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dsops._core.launch import DTYPES
from dsops._quant.tensor import FORMATS, READABLE_VERSIONS, QuantizedTensor, stored_version

# The key with this suffix holds as int64 the version, the format, the dtype, whether there is an
# offset, the group size and the shape. Formats and dtypes are stored by their position.
LAYOUT_SUFFIX = ".dsops_layout"
_FORMAT_ORDER = tuple(FORMATS)
_DTYPE_ORDER = tuple(DTYPES)


def _flat_entries(name: str, q: QuantizedTensor) -> dict[str, Tensor]:
    entries = {f"{name}.{field}": part.contiguous() for field, part in q._parts().items()}
    layout = [
        stored_version(q),
        _FORMAT_ORDER.index(q.format),
        _DTYPE_ORDER.index(q.dtype),
        q.offset is not None,
        q.group_size,
        *q.shape,
    ]
    entries[name + LAYOUT_SUFFIX] = torch.tensor(layout, device="cpu")
    return entries


def flatten_state_dict(state: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each quantized tensor NAME with NAME.data, NAME.scale and the like."""
    flat = dict(state)
    for name, value in state.items():
        if not isinstance(value, QuantizedTensor):
            continue
        entries = _flat_entries(name, value)
        if clashes := state.keys() & entries:
            raise ValueError(f"state has {min(clashes)!r}, which a part of {name!r} would replace")
        del flat[name]
        flat.update(entries)
    return flat


def _pop_part(state: dict[str, Any], key: str) -> Any:
    if key not in state:
        raise ValueError(f"state lacks {key!r}")
    return state.pop(key)


def _pop_quantized_tensor(state: dict[str, Any], name: str) -> QuantizedTensor:
    layout: Tensor = state.pop(name + LAYOUT_SUFFIX)
    if layout.dtype != torch.int64 or layout.dim() != 1 or len(layout) < 6:
        raise ValueError(
            f"state has a damaged {name + LAYOUT_SUFFIX!r}; expected six or more int64 numbers"
        )
    version, format_index, dtype_index, has_offset, group_size, *shape = layout.tolist()
    is_known = 0 <= format_index < len(_FORMAT_ORDER) and 0 <= dtype_index < len(_DTYPE_ORDER)
    if version not in READABLE_VERSIONS or not is_known:
        raise ValueError(
            f"state has {name!r} in a version or format that this dsops cannot read. Upgrade dsops."
        )
    return QuantizedTensor(
        data=_pop_part(state, f"{name}.data"),
        scale=_pop_part(state, f"{name}.scale"),
        offset=_pop_part(state, f"{name}.offset") if has_offset else None,
        format=_FORMAT_ORDER[format_index],
        group_size=group_size,
        shape=torch.Size(shape),
        dtype=_DTYPE_ORDER[dtype_index],
    )


def unflatten_state_dict(state: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten_state_dict`."""
    result = dict(state)
    for key in state:
        if key.endswith(LAYOUT_SUFFIX):
            name = key.removesuffix(LAYOUT_SUFFIX)
            result[name] = _pop_quantized_tensor(result, name)
    return result


def pop_weight(state: dict[str, Any], name: str) -> Any:
    """Takes a weight out of a state dict, be it flattened or whole. Gives None if it is absent."""
    keys = [key for key in state if key == name or key.startswith(name + ".")]
    return unflatten_state_dict({key: state.pop(key) for key in keys}).get(name)
