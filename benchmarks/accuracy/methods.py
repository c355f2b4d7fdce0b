"""Ways to quantize a model in place. Each returns the bits that it stores for a weight.

A peer's own library quantizes and dequantizes the weights that dsops would choose.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import dsops
from dsops._quant.layer_choice import choose_weights
from dsops._quant.module import QuantizedModule
from dsops._quant.replace import wide_weights

Method = Callable[[Any, list[Tensor]], float]  # takes the model and the calibration batches


def _nf4(weight: Tensor, block: int) -> Tensor:
    from bitsandbytes import functional

    codes, state = functional.quantize_4bit(weight, blocksize=block, quant_type="nf4")
    return functional.dequantize_4bit(codes, state)  # type: ignore[no-any-return]


def _hqq(weight: Tensor, group: int) -> Tensor:
    from hqq.core.quantize import BaseQuantizeConfig, Quantizer

    options = BaseQuantizeConfig(nbits=4, group_size=group)["weight_quant_params"]
    codes, meta = Quantizer.quantize(weight, device=str(weight.device), **options)
    meta |= {key: meta[key].half().float() for key in ("scale", "zero")}
    meta["compute_dtype"] = torch.float32
    return Quantizer.dequantize(codes, meta)  # type: ignore[no-any-return]


def _llama_cpp(weight: Tensor, name: str) -> Tensor:
    import gguf

    kind = gguf.GGMLQuantizationType[name]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.cpu().numpy(), kind), kind))


def _peer(round_trip: Callable[[Tensor, Any], Tensor], option: Any, bits: float) -> Method:
    def quantize(model: Any, _: list[Tensor]) -> float:
        for target in choose_weights(model, skip=None).targets:
            for weight in wide_weights(model, target).values():
                for matrix in weight if weight.dim() == 3 else [weight]:
                    matrix.copy_(round_trip(matrix.contiguous(), option).view(matrix.shape))
        return bits

    return quantize


def _ours(model: Any, batches: list[Tensor], is_calibrated: bool = False, **options: Any) -> float:
    calibration = batches if is_calibrated else None
    dsops.quantize_model(model, calibration=calibration, progress=False, **options)
    modules = [module for module in model.modules() if isinstance(module, QuantizedModule)]
    weights = [module.quantized_weight(name) for module in modules for name in module._layouts]
    size = sum(part.nbytes for q in weights for part in q._parts().values())
    return 8 * size / sum(q.shape.numel() for q in weights)


def _with(**options: Any) -> Method:
    return functools.partial(_ours, **options)


# By family. The first of each takes 4.5 bits, and the others are for the plot.
METHODS: dict[str, list[Method]] = {
    "NF4": [_peer(_nf4, 64, 4.5), _peer(_nf4, 128, 4.25), _peer(_nf4, 32, 5.0)],
    "HQQ": [_peer(_hqq, 64, 4.5), _peer(_hqq, 128, 4.25), _peer(_hqq, 32, 5.0)],
    "llama.cpp": [_peer(_llama_cpp, "Q4_0", 4.5), _peer(_llama_cpp, "Q4_1", 5.0)],
    "dsops": [_with(), *(_with(group_size=size) for size in (128, 64, 16))],
    "dsops, calibrated": [
        _with(is_calibrated=True),
        *(_with(is_calibrated=True, group_size=size) for size in (128, 64, 16)),
    ],
}
