"""What the tests of saving and loading share."""

import json

import safetensors.torch
import torch
import transformers
from families import COMMON, FAMILIES

import dsops
from dsops._quant.module import QuantizedModule

TOKENS = torch.arange(3, 9)[None]
_ROUTING = {"num_local_experts": 4, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": _ROUTING,
    "qwen3_moe": {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": _ROUTING,
    "granitemoe": _ROUTING,
    "llama4_text": _ROUTING | {"intermediate_size_mlp": 96},
}


def tiny(family, dtype=torch.float32, **changed):
    """In eval mode, and with fp32 wherever from_pretrained keeps it."""
    options = COMMON | (FAMILIES | MIXTURES).get(family, {}) | changed
    if family == "falcon":
        del options["head_dim"]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        for p in model.parameters():
            p.add_(torch.randn_like(p) * 0.1)
    return model.eval()


def quantized(model, *args, **options):
    return dsops.quantize_model(model, *args, progress=False, **options)


def quantized_modules(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, QuantizedModule)}


@torch.no_grad()
def output(model):
    return model(TOKENS.to(model.device))[0]


def assert_identical(loaded, model):
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert list(map(type, loaded.modules())) == list(map(type, model.modules()))
    assert not any(module.training for module in loaded.modules())
    assert torch.equal(output(loaded), output(model))


def edit_tensors(folder, changes):
    """A tensor that is given as None is removed."""
    path = folder / "model.safetensors"
    state = safetensors.torch.load_file(path) | changes
    state = {key: value.clone().contiguous() for key, value in state.items() if value is not None}
    path.unlink()
    safetensors.torch.save_file(state, path, {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
