"""Packs layers with AutoGPTQ's and AutoAWQ's own code, and asks that code for their values.

The libraries need only be on the path, as from `pip install --no-deps auto-gptq autoawq`. Running
this file writes data/packed_layers.safetensors.
"""

import importlib
import importlib.util
import sys
import types
from pathlib import Path

import safetensors.torch
import torch
import transformers.pytorch_utils  # noqa: F401  (AutoGPTQ uses it without importing it)

CASES = {
    "gptq-int4": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True},
    "gptq-int4-zero-points": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False},
    "gptq-int8-rows": {"quant_method": "gptq", "bits": 8, "group_size": -1, "sym": False},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
}
LIBRARIES = {"gptq": "auto_gptq", "awq": "awq"}
FIXTURE = Path(__file__).parent / "data/packed_layers.safetensors"


def _import_alone(name):
    """Without the packages around it, which need an old transformers."""
    parts = name.split(".")
    if parts[0] not in sys.modules:
        root = Path(importlib.util.find_spec(parts[0]).origin).parent
        for end in range(1, len(parts)):
            package = types.ModuleType(".".join(parts[:end]))
            package.__path__ = [str(root.joinpath(*parts[1:end]))]
            sys.modules[package.__name__] = package
    return importlib.import_module(name)


def is_installed(config):
    library = LIBRARIES[config["quant_method"]]
    return library in sys.modules or importlib.util.find_spec(library) is not None


def packed_layer(config, features, width):
    """The library's tensors for random weights on a random grid, and the values that it reads."""
    bits = config["bits"]
    group_size = width if config["group_size"] == -1 else config["group_size"]
    groups = (features, width // group_size)
    scales = ((1 + torch.rand(groups)) / 2**bits / 4).half().float()
    zeros = torch.randint(1, 2**bits, groups).float()
    if config.get("sym"):
        zeros.fill_(2 ** (bits - 1))
    fields = torch.randint(2**bits, (*groups, group_size))
    linear = torch.nn.Linear(width, features, bias=False)
    linear.weight.data = ((fields - zeros[..., None]) * scales[..., None]).flatten(1)

    if config["quant_method"] == "awq":
        gemm = _import_alone("awq.modules.linear.gemm")
        gemm.get_best_device = lambda: "cpu"
        layer = gemm.WQLinear_GEMM.from_linear(
            linear, bits, group_size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )
        # This release's forward fails on the CPU, so this is the function that it calls there.
        weight = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, bits, group_size)
        return layer.state_dict(), weight.T.contiguous()
    module = _import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda_old")
    layer = module.QuantLinear(bits, config["group_size"], width, features, bias=False)
    layer.pack(linear, scales, zeros, None)
    layer.half()
    return layer.state_dict(), layer(torch.eye(width).half()).T.contiguous()


def packed_layers(config):
    """Two layers of 32 by 64 and one of 64 by 32, as NUMBER.PART, with their values as a part."""
    torch.manual_seed(0)
    tensors = {}
    for number, shape in enumerate([(32, 64), (32, 64), (64, 32)]):
        parts, weight = packed_layer(config, *shape)
        tensors |= {f"{number}.{part}": t for part, t in (parts | {"weight": weight}).items()}
    return tensors


if __name__ == "__main__":
    everything = {
        f"{case}/{key}": tensor.contiguous()
        for case, config in CASES.items()
        for key, tensor in packed_layers(config).items()
    }
    safetensors.torch.save_file(everything, FIXTURE)
