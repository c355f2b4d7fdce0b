"""QuantizedLinear and quantize_model."""

import copy
import pickle

import peft
import pytest
import safetensors.torch
import torch
from families import assert_same, batch_of, model_of, record_launches, results
from torch import nn

import dsops
from dsops._core import install
from dsops.nn import QuantizedLinear


def quantized(family, *args, **options):
    """A quantized model, and a plain one with the weights that it stands for."""
    twin = model_of(family, *args)
    model = dsops.quantize_model(copy.deepcopy(twin), group_size=32, progress=False, **options)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear):
            plain, weight = twin.get_submodule(name), dsops.dequantize(layer.weight)
            plain.weight.requires_grad_(False).copy_(
                weight if type(plain) is nn.Linear else weight.T
            )
    return model, twin


def layers_of(model):
    return [name for name, module in model.named_modules() if isinstance(module, QuantizedLinear)]


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "gpt2"])
def test_a_model_computes_with_its_quantized_weights(family, device):
    model, twin = quantized(family, device)
    assert len(layers_of(model)) == (8 if family in ("phi3", "gpt2") else 14)
    dsops.patch(model)
    assert_same(results(model, batch_of(device)), results(twin, batch_of(device)))
    prompt = batch_of(device)["input_ids"][:1]
    assert torch.equal(
        *(m.generate(prompt, max_new_tokens=4, do_sample=False) for m in (model, twin))
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["llama", "phi3", "gemma"])
@torch.no_grad()
def test_a_patched_mlp_decodes_with_one_launch_for_its_gate(family, monkeypatch):
    model, twin = quantized(family, "cuda", torch.bfloat16)
    dsops.patch(model)
    tokens, launched = torch.arange(3, 9, device="cuda")[:, None], record_launches(monkeypatch)
    assert_same([model(tokens).logits], [twin(tokens).logits], tolerance=0.03)
    assert launched.count("quantized_gated_linear") == 2 * install.uses_hopper_kernels(0)


@pytest.mark.parametrize("symmetric", [True, False])
def test_safetensors(symmetric, tmp_path):
    (model, _), path = quantized("qwen2", symmetric=symmetric, search=True), tmp_path / "model"
    safetensors.torch.save_model(model, path)
    other = dsops.quantize_model(model_of("qwen2"), "int4", 32, symmetric, progress=False)
    safetensors.torch.load_model(other, path)
    assert_same(results(other, batch_of()), results(model, batch_of()), tolerance=0)
    name = "model.layers.0.mlp.up_proj"
    stored = dsops.unflatten_state_dict(safetensors.torch.load_file(path))[f"{name}.weight"]
    assert torch.equal(stored.data, model.get_submodule(name).quantized_weight().data)


@pytest.mark.filterwarnings("ignore:for bias. copying from a non-meta")
def test_loading_needs_no_wide_weights():
    layer, x = QuantizedLinear(64, 8), torch.randn(2, 64)
    empty = QuantizedLinear(64, 8, device="meta")
    with pytest.raises(RuntimeError, match="assign=True"):
        empty.load_state_dict(layer.state_dict())
    empty.load_state_dict(layer.state_dict(), assign=True)
    assert torch.equal(empty(x), layer(x))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: QuantizedLinear(64, 8, format="fp8").state_dict(), "fp8.*expected.*int8"),
        (lambda: QuantizedLinear(64, 8, format="int8", group_size=32).state_dict(), "groups of 32"),
        (lambda: nn.Linear(64, 8).state_dict(), "not quantized"),
        (lambda: {"bias": torch.ones(8)}, "Missing key.*weight.data"),
    ],
)
def test_another_kind_of_checkpoint_is_refused(other, message, assign):
    with pytest.raises(RuntimeError, match=message):
        QuantizedLinear(64, 8, format="int8").load_state_dict(other(), assign=assign)


def test_casts_and_copies_keep_the_scales(device):
    layer = QuantizedLinear(64, 8, symmetric=False)
    before = layer.quantized_weight().clone()
    for moved in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        weight = moved.to(device, torch.bfloat16).weight
        assert (weight.dtype, weight.device.type) == (torch.bfloat16, device)
        assert torch.equal(weight.scale.cpu(), before.scale)
        assert torch.equal(weight.offset.cpu(), before.offset)


def test_a_cast_of_integers_too_keeps_the_codes():
    layer, x = QuantizedLinear(64, 8), torch.randn(2, 64)
    expected = layer(x)
    assert torch.equal(layer.type(torch.float32)(x), expected)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_trains_on_it_and_merges(family, device):
    outcomes = []
    for model in reversed(quantized(family, device, format="int8")):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        model.gradient_checkpointing_enable()
        dsops.patch(model)
        outcomes.append(results(model, batch_of(device)))
    assert_same(*outcomes)
    merged = model.merge_and_unload()(**batch_of(device)).logits
    assert_same(
        [merged[batch_of(device)["attention_mask"].bool()]], outcomes[0][1:2], tolerance=0.05
    )


def test_torch_compile(device):
    layer, x = (
        QuantizedLinear(64, 8, device=device),
        torch.randn(3, 64, device=device, requires_grad=True),
    )
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same(*([y := f(x), *torch.autograd.grad(y.sum(), x)] for f in (compiled, layer)))


def test_what_is_left():
    assert "lm_head" in layers_of(quantized("llama", skip=[])[0])
    assert "lm_head" not in layers_of(quantized("qwen2", skip=[])[0])  # it is tied
    names = layers_of(quantized("llama", skip=["self_attn", "layers.0", "*_head"])[0])
    assert names == [f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")]
    shared = nn.Linear(8, 8)
    model = dsops.quantize_model(nn.Sequential(shared, nn.ReLU(), shared))
    assert model[0] is model[2] and isinstance(model[2], QuantizedLinear)


@torch.no_grad()
def test_torchs_own_transformer_reads_no_codes():
    block, x = nn.TransformerEncoderLayer(32, 4, batch_first=True).eval(), torch.randn(2, 5, 32)
    expected = block(x)
    assert layers_of(dsops.quantize_model(block, "int8")) == ["linear1", "linear2"]
    assert_same([block(x)], [expected], tolerance=0.01)


def test_the_progress_bar(capsys):
    dsops.quantize_model(model_of("llama"))
    assert "14/14" in capsys.readouterr().err


def poisoned(model):
    model[1].weight.data[0, 0] = float("nan")


@pytest.mark.parametrize(
    ("name", "options", "change"),
    [
        ("format", {"format": "nf4"}, id),
        ("group_size", {"group_size": 9}, id),  # which suits the first layer
        ("search", {"format": "fp8", "search": True}, id),
        ("skip", {"skip": "lm_head"}, id),
        ("model", {"skip": ["0", "1"]}, id),
        ("model", {}, poisoned),
        ("model", {}, lambda model: model[1].double()),
        ("model", {}, lambda model: model[1].register_forward_hook(print)),
    ],
)
def test_bad_input_changes_nothing(name, options, change):
    change(model := nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8)))
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        dsops.quantize_model(model, **options)
    assert not layers_of(model)
