"""AWQ's GEMM format: codes as [width, features / 8] and zero points as [groups, features / 8]."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dsops._quant.transformers.packed.format import (
    PackedFormat,
    PackedLayer,
    PackedLayout,
    Unpacked,
    unsupported,
)
from dsops._quant.transformers.packed.words import unpack_words


def _unpack_features(words: Tensor) -> Tensor:
    """With features first. A word has four even features and then the four odd ones."""
    return unpack_words(words, 4).view(len(words), -1, 2, 4).mT.flatten(1).T


class Awq(PackedFormat):
    title = "AWQ"
    codes_part, scale_part, other_parts = "qweight", "scales", ("qzeros",)

    def __init__(self, config: Mapping[str, Any]) -> None:
        bits = config.get("bits", config.get("w_bit"))
        if bits != 4:
            raise unsupported(f"AWQ weights of {bits} bits")
        for option in ("version", "format", "checkpoint_format"):
            packing = str(config.get(option) or "gemm").lower()
            if packing != "gemm":
                raise unsupported(f"AWQ weights in the packing {packing!r}")
        if config.get("backend") == "llm-awq":
            raise unsupported("AWQ weights in the packing 'llm-awq'")
        self.group_size = config.get("group_size", config.get("q_group_size")) or -1

    def layout(self, layer: PackedLayer) -> PackedLayout:
        groups, features = layer.matrix_shape("scales")
        width = layer.matrix_shape("qweight")[0]
        layer.check_words("qweight", width, features // 8)
        layer.check_words("qzeros", groups, features // 8)
        group_size = layer.group_size(width, groups, [self.group_size])
        return PackedLayout(4, features, width, group_size, layer.scale_dtype("scales"), False)

    def unpack(self, layer: PackedLayer, layout: PackedLayout, device: torch.device) -> Unpacked:
        codes, zeros, scale = (layer.read(p).to(device) for p in ("qweight", "qzeros", "scales"))
        return Unpacked(_unpack_features(codes), scale.T, _unpack_features(zeros))
