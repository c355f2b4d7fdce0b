"""The pack-quantized format of compressed-tensors.

Codes are [features, width / n] and zero points [features / n, groups], with n fields in a word.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dsops._core.launch import ceil_div
from dsops._quant.tensor import FORMATS, QuantizedTensor, unpack_codes
from dsops._quant.transformers.packed.format import (
    PackedFormat,
    PackedLayer,
    PackedLayout,
    Unpacked,
    check_bits,
    unsupported,
)
from dsops._quant.transformers.packed.words import pack_words, to_unsigned, unpack_words

METHOD, PACKING = "compressed-tensors", "pack-quantized"
_OTHER_FEATURES = {
    "kv_cache_scheme": "a quantized KV cache",
    "transform_config": "transforms",
    "moe_sparsity_config": "sparsity among experts",
}


def _checked_weights(group: Any, default_packing: Any) -> dict[str, Any]:
    """How one of the config's groups quantizes weights."""
    if not isinstance(group, Mapping):
        raise unsupported("a config group that only names a preset")
    if group.get("input_activations") or group.get("output_activations"):
        raise unsupported("quantized activations")
    weights = {"type": "int", "num_bits": 8, "symmetric": True} | (group.get("weights") or {})
    if weights["type"] != "int":
        raise unsupported(f"weights of type {weights['type']!r}")
    check_bits(weights["num_bits"])
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    if strategy not in ("group", "channel"):
        raise unsupported(f"scales by the strategy {strategy!r}")
    packing = group.get("format") or default_packing
    if packing != PACKING:
        raise unsupported(f"weights in the packing {packing!r}")
    return weights


class CompressedTensors(PackedFormat):
    title = METHOD
    codes_part, scale_part = "weight_packed", "weight_scale"
    other_parts = ("weight_shape", "weight_zero_point", "weight_g_idx")

    def __init__(self, config: Mapping[str, Any]) -> None:
        for option, feature in _OTHER_FEATURES.items():
            if config.get(option):
                raise unsupported(f"{feature} ({option})")
        sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
        if sparsity != "dense":
            raise unsupported(f"sparsity in the packing {sparsity!r}")
        groups = (config.get("config_groups") or {}).values()
        self.schemes = [_checked_weights(group, config.get("format")) for group in groups]

    def layout(self, layer: PackedLayer) -> PackedLayout:
        """The shapes tell which scheme a layer has, so the config's patterns are not needed."""
        words, groups = (
            layer.matrix_shape("weight_packed")[1],
            layer.matrix_shape("weight_scale")[1],
        )
        features, width = layer.read("weight_shape").tolist()
        schemes = [s for s in self.schemes if ceil_div(width * s["num_bits"], 32) == words]
        all_bits = {scheme["num_bits"] for scheme in schemes}
        if len(all_bits) != 1 or layer.matrix_shape("weight_scale")[0] != features:
            raise ValueError(f"the tensors of {layer.name!r} fit none of the config's groups")
        bits = all_bits.pop()
        layer.check_words("weight_packed", features, words)
        named_sizes = [scheme.get("group_size") or -1 for scheme in schemes]
        if width % groups == 0 and width // groups in named_sizes:
            named_sizes = [width // groups]
        group_size = layer.group_size(width, groups, named_sizes)
        layer.check_groups_are_in_order("weight_g_idx", width, group_size)

        is_symmetric = any(s["symmetric"] for s in schemes) and not layer.has("weight_zero_point")
        if not is_symmetric:
            zero_points = layer.on_meta("weight_zero_point")
            if (zero_points.dtype, zero_points.shape) != (torch.int8, (features, groups)):
                layer.check_words("weight_zero_point", ceil_div(features * bits, 32), groups)
        scale_dtype = layer.scale_dtype("weight_scale")
        return PackedLayout(bits, features, width, group_size, scale_dtype, is_symmetric)

    def unpack(self, layer: PackedLayer, layout: PackedLayout, device: torch.device) -> Unpacked:
        fields = unpack_words(layer.read("weight_packed").to(device), layout.bits)
        zero_points = None
        if not layout.is_symmetric:
            stored = layer.read("weight_zero_point").to(device)
            if stored.dtype == torch.int8:  # as older releases of the library wrote them
                zero_points = to_unsigned(stored, layout.bits)
            else:
                zero_points = unpack_words(stored.T, layout.bits).T[: layout.features]
        scale = layer.read("weight_scale").to(device)
        return Unpacked(fields[:, : layout.width], scale, zero_points)


def zero_points_of(q: QuantizedTensor) -> Tensor | None:
    """As int8, or None if the offsets are no whole numbers of steps within the codes' range."""
    assert q.offset is not None
    scale, half_range = q.scale.float(), 2 ** (FORMATS[q.format].bits - 1)
    zero_points = (-q.offset / scale).nan_to_num(0).round().clamp(-half_range, half_range - 1)
    return zero_points.to(torch.int8) if torch.equal(-zero_points * scale, q.offset) else None


def packed_parts(q: QuantizedTensor) -> dict[str, Tensor]:
    """The tensors of a layer, on the CPU. Loaders expect scales in the weight's dtype."""
    bits = FORMATS[q.format].bits
    parts = {
        "weight_packed": pack_words(to_unsigned(unpack_codes(q), bits), bits),
        "weight_scale": q.scale.to(q.dtype),
        "weight_shape": torch.tensor(q.shape, device="cpu"),
    }
    if q.offset is not None:
        zero_points = zero_points_of(q)
        assert zero_points is not None
        parts["weight_zero_point"] = pack_words(to_unsigned(zero_points, bits).T, bits).T
    return {name: part.cpu().contiguous() for name, part in parts.items()}
