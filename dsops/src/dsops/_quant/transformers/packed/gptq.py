"""GPTQ's format: codes as [width / n, features] and zero points as [groups, features / n].

n is the number of fields in a word. Version 1 stores each zero point less 1.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from dsops._core.launch import ceil_div
from dsops._quant.transformers.packed.format import (
    PackedFormat,
    PackedLayer,
    PackedLayout,
    Unpacked,
    check_bits,
    unsupported,
)
from dsops._quant.transformers.packed.words import unpack_words


class Gptq(PackedFormat):
    title = "GPTQ"
    codes_part, scale_part, other_parts = "qweight", "scales", ("qzeros", "g_idx")

    def __init__(self, config: Mapping[str, Any]) -> None:
        check_bits(config.get("bits"))
        packing = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
        if config.get("is_marlin_format"):
            packing = "marlin"
        if packing not in ("gptq", "gptq_v2"):
            raise unsupported(f"GPTQ weights in the packing {packing!r}")
        for option in ("adapter", "rotation"):
            if config.get(option):
                raise unsupported(f"GPTQ's option {option!r}")
        self.is_version_1 = packing == "gptq"
        self.bits, self.group_size = config["bits"], config.get("group_size") or -1
        self.is_symmetric = bool(config.get("sym", True))
        self.has_overrides = bool(config.get("dynamic"))
        self.is_reordered = bool(config.get("desc_act"))

    def layout(self, layer: PackedLayer) -> PackedLayout:
        groups, features = layer.matrix_shape("scales")
        bits = self.bits
        if self.has_overrides:  # a layer may have other bits than the config's
            bits = 32 * layer.matrix_shape("qzeros")[1] // features
            check_bits(bits)
        word_rows = layer.matrix_shape("qweight")[0]
        layer.check_words("qweight", word_rows, features)
        layer.check_words("qzeros", groups, ceil_div(features * bits, 32))
        width = word_rows * 32 // bits
        group_size = layer.group_size(width, groups, [self.group_size])
        if self.is_reordered and groups > 1:
            layer.on_meta("g_idx")  # raises an error if it is missing
        layer.check_groups_are_in_order("g_idx", width, group_size)
        scale_dtype = layer.scale_dtype("scales")
        return PackedLayout(bits, features, width, group_size, scale_dtype, self.is_symmetric)

    def unpack(self, layer: PackedLayer, layout: PackedLayout, device: torch.device) -> Unpacked:
        fields = unpack_words(layer.read("qweight").to(device).T, layout.bits)
        zero_points = unpack_words(layer.read("qzeros").to(device), layout.bits)
        zero_points = zero_points[:, : layout.features].T
        if self.is_version_1:
            zero_points = (zero_points + 1) & (2**layout.bits - 1)
            if not zero_points.all():
                warnings.warn(
                    "the checkpoint has zero points that overflow in version 1 of GPTQ's format, "
                    "and programs differ on what those groups mean. dsops takes them for 0.",
                    stacklevel=1,
                )
        return Unpacked(fields, layer.read("scales").to(device).T, zero_points)
