"""Writes the quantization_config of a compressed-tensors checkpoint."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dsops._quant.tensor import FORMATS, QuantizedTensor
from dsops._quant.transformers.packed.compressed_tensors import METHOD, PACKING

# vLLM and transformers both look up a stack of experts under such a name.
EXPERTS = r"re:.*\.experts\.\d+\."
VLLM_GROUP_SIZES = (32, 64, 128)


class WeightScheme(NamedTuple):
    bits: int
    group_size: int | None  # None for one scale in each row
    symmetric: bool

    @classmethod
    def from_weight(cls, q: QuantizedTensor) -> "WeightScheme":
        width = q.shape[-1]
        is_usual_group = q.group_size == width and width in VLLM_GROUP_SIZES
        group_size = q.group_size if q.group_size < width or is_usual_group else None
        return cls(FORMATS[q.format].bits, group_size, q.offset is None)


def _group(scheme: WeightScheme, targets: list[str]) -> dict[str, Any]:
    weights = {
        "type": "int",
        "num_bits": scheme.bits,
        "symmetric": scheme.symmetric,
        "strategy": "channel" if scheme.group_size is None else "group",
        "group_size": scheme.group_size,
        "dynamic": False,
    }
    return {"targets": targets, "weights": weights, "format": PACKING}


def quantization_config(
    schemes: Mapping[str, WeightScheme], wide_layers: Iterable[str]
) -> dict[str, Any]:
    """`schemes` are by layer, or by EXPERTS.

    If they differ, no group targets "Linear", which vLLM would prefer for the layers that it joins.
    """
    layers_by_scheme: dict[WeightScheme, list[str]] = defaultdict(list)
    for name, scheme in schemes.items():
        layers_by_scheme[scheme].append(name)
    if len(layers_by_scheme) == 1:
        groups = [_group(scheme, ["Linear"]) for scheme in layers_by_scheme]
    else:
        groups = [_group(scheme, names) for scheme, names in layers_by_scheme.items()]
    return {
        "quant_method": METHOD,
        "format": PACKING,
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": list(dict.fromkeys(wide_layers)),
    }
