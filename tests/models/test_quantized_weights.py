"""Code that reads or writes a quantized layer's `weight`, as models and PEFT do."""

import copy

import peft
import pytest
import torch
from families import assert_same, batch_of, model_of, record_launches
from torch import nn
from torch.nn import functional

import dsops
from dsops.nn import QuantizedLinear

pytestmark = pytest.mark.filterwarnings("ignore:a changed int4 weight")
X = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))

READS = {
    "linear": lambda w: functional.linear(X, w),
    "linear by keyword": lambda w: functional.linear(X, weight=w, bias=None),
    "right factor": lambda w: X @ w.T,
    "left factor": lambda w: w @ X.T,
    "einsum": lambda w: torch.einsum("rc,fc->rf", X, w),
    "data": lambda w: w.data * 2,
    "view": lambda w: w.view(4, 10, 64).transpose(1, 2)[1].clone(),
    "rows": lambda w: w[3:9] + w[0],
    "cat": lambda w: torch.cat([w, w.detach()]),
    "cast": lambda w: w.to(torch.float64).norm(dim=1),
    "embedding": lambda w: functional.embedding(torch.tensor([1, 7]), w),
    "numpy": lambda w: torch.from_numpy(w.detach().cpu().numpy()),
    "copy": lambda w: copy.deepcopy(w.detach()),
    "facts": lambda w: w.new_zeros(w.size(0), len(w), w.shape[1] // w.dim(), dtype=w.dtype),
}
WRITES = {
    "add to data": lambda layer: setattr(layer.weight, "data", layer.weight.data.add_(0.003)),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data.flip(0)),
    "copy_": lambda layer: layer.weight.copy_(torch.linspace(-1, 1, 64)),
    "one row": lambda layer: layer.weight.__setitem__(2, 0.1),
    "init": lambda layer: nn.init.constant_(layer.weight, 0.3),
    "out": lambda layer: torch.neg(layer.weight, out=layer.weight),
    "halve": lambda layer: layer.weight.div_(2),
    "assign": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight * 3, False)),
}


@pytest.fixture
def layers():
    torch.manual_seed(0)
    layer, plain = QuantizedLinear(64, 40, bias=False, group_size=32), nn.Linear(64, 40, bias=False)
    plain.weight = nn.Parameter(dsops.dequantize(layer.weight), requires_grad=False)
    return layer, plain


@pytest.mark.parametrize("name", READS)
def test_a_read_gives_the_dequantized_values(name, layers):
    torch.testing.assert_close(*(READS[name](layer.weight) for layer in layers))


@pytest.mark.parametrize("name", ["linear", "right factor"])
def test_a_product_runs_on_the_codes(name, layers, monkeypatch):
    launched = record_launches(monkeypatch)
    READS[name](layers[0].weight)
    assert launched == ["linear"]


@pytest.mark.parametrize("name", WRITES)
def test_a_write_takes_effect(name, layers):
    before = layers[1](X)
    for layer in layers:
        WRITES[name](layer)
    actual, expected = (layer(X) for layer in layers)
    assert (actual - expected).norm() < 0.01 * expected.norm() < (before - expected).norm()


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w[0].zero_(),
        lambda w: w.view(-1)[:3].mul_(3),
        lambda w: w.data[:2].__setitem__(0, 1.0),
        lambda w: w.chunk(2)[1].T.add_(1),
        lambda w: torch._foreach_zero_([w]),
        lambda w: w.data_ptr(),
    ],
)
def test_a_write_that_would_be_lost_is_refused(write, layers):
    with pytest.raises(TypeError, match="quantized weight"):
        write(layers[0].weight)


def test_the_change_to_int8_is_told_and_can_be_undone(layers):
    model = nn.Sequential(layers[0], QuantizedLinear(40, 8, format="int8"))
    with pytest.warns(UserWarning, match="stored in int8") as said:
        model[0].weight.data += 0.001
    assert said[0].filename == __file__ and model[0].format == "int8"
    dsops.quantize_model(model, progress=False)
    assert [layer.format for layer in model] == ["int4", "int8"]


@torch.no_grad()
def logits(model):
    batch = batch_of()
    return model(**batch).logits[batch["attention_mask"].bool()]


def base_model(format="int4"):
    return dsops.quantize_model(model_of("llama").eval(), format, progress=False)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_keeps_an_adapter_that_is_far_smaller_than_a_step(use_dora, safe_merge):
    model = base_model()
    before = logits(model)
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules="all-linear", use_dora=use_dora)
    model = peft.get_peft_model(model, config).eval()
    assert_same([logits(model)], [before])
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.03)  # the change is a tenth of a step
    expected = logits(model)
    merged = logits(model.merge_and_unload(safe_merge=safe_merge))
    assert (merged - expected).norm() < 0.3 * (before - expected).norm()


def test_unmerging():
    model = base_model()
    before = logits(model)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    model.merge_adapter()
    model.unmerge_adapter()
    with model.disable_adapter():
        assert_same([logits(model)], [before], tolerance=0.05)


@pytest.mark.parametrize("init", ["gaussian", "pissa", "olora", "orthogonal"])
def test_an_initialization_starts_from_the_same_model_and_trains(init):
    model = base_model()
    before = logits(model)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=init)
    model = peft.get_peft_model(model, config).eval()
    assert_same([logits(model)], [before], tolerance=0.03)
    model(**batch_of()).loss.backward()
    assert any(p.grad.norm() > 0 for p in model.parameters() if p.requires_grad)


def test_an_adapter_on_quantized_experts_is_refused():
    model = model_of("mixtral", num_local_experts=4)
    dsops.quantize_model(model, progress=False)
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    with pytest.raises(RuntimeError, match="quantized"):
        peft.get_peft_model(model, config)


def test_quantizing_again_does_not_warn_that_the_model_stayed_wide(recwarn):
    dsops.quantize_model(base_model(), progress=False)
    assert not recwarn


def test_a_model_that_was_quantized_in_inference_mode_can_train():
    model = model_of("llama")
    with torch.inference_mode():
        dsops.quantize_model(model, progress=False)
    model(**batch_of()).loss.backward()
    assert model.model.embed_tokens.weight.grad.norm() > 0


def test_a_parametrized_layer_does_not_keep_its_neighbours_wide():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    nn.utils.parametrizations.weight_norm(model[0])
    dsops.quantize_model(model, progress=False)
    assert [isinstance(layer, QuantizedLinear) for layer in model] == [False, True, True]
