"""Mixtures of experts, and other modules whose own code holds their weights."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from families import assert_same, batch_of, dequantized_twin, model_of, record_launches, results
from torch import nn

import dsops
from dsops._quant.module import QuantizedModule

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    "mixtral": EXPERTS,
    "gpt_oss": EXPERTS,  # transposed, with biases and its own gate
    "granitemoe": EXPERTS,  # sorted by the model in transformers 5.9
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 96},  # every token goes through each
}


def wide_model(family, *args):
    return model_of(family, *args, **CONFIGS[family])


def quantized(model, *args, **options):
    return dsops.quantize_model(copy.deepcopy(model), *args, progress=False, **options)


@pytest.mark.parametrize("family", CONFIGS)
def test_the_results_and_gradients_are_those_of_the_dequantized_model(family, device):
    wide = wide_model(family, device)
    model = quantized(wide)
    twin = dequantized_twin(model, wide)
    assert [p.dim() for p in model.parameters()].count(3) == 0
    assert_same(results(model, batch_of(device)), results(twin, batch_of(device)))


@pytest.mark.parametrize("family", CONFIGS)
@torch.no_grad()
def test_decoding_takes_two_launches_for_all_of_a_layers_experts(family, device, monkeypatch):
    wide = wide_model(family, device).eval()
    model, token = quantized(wide), torch.tensor([[5]], device=device)
    expected = dequantized_twin(model, wide)(token).logits
    launched = record_launches(monkeypatch)
    assert_same([model(token).logits], [expected])
    assert launched.count("expert_linear") == 4 and "dequantize" not in launched


@pytest.mark.parametrize("family", CONFIGS)
def test_routers_stay_wide(family, capsys):
    model = dsops.quantize_model(wide_model(family), skip=())
    routers = [p for n, p in model.named_parameters() if p.shape == (4, 64) and "bias" not in n]
    assert len(routers) == 2
    assert capsys.readouterr().err.count("(2): a router") == 1


@pytest.mark.parametrize("patch_first", [False, True])
def test_patching_copying_and_pickling(patch_first, monkeypatch):
    model = wide_model("mixtral")
    if patch_first:
        dsops.patch(model)
    dsops.quantize_model(model, progress=False)
    if not patch_first:
        dsops.patch(model)
    expected, launched = results(model, batch_of()), record_launches(monkeypatch)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        launched.clear()
        assert_same(results(other, batch_of()), expected, tolerance=0)
        assert "swiglu" in launched
    dsops.unpatch(model)
    assert_same(results(model, batch_of()), expected)


def test_experts_compile_as_one_graph(device):
    experts = quantized(wide_model("mixtral", device)).model.layers[0].mlp.experts
    x = torch.randn(5, 64, device=device, requires_grad=True)
    shares, chosen = torch.rand(5, 4, device=device).topk(2)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    ys = [function(x, chosen, shares) for function in (compiled, experts)]
    assert_same(*([y, *torch.autograd.grad(y.sum(), x)] for y in ys))


def test_experts_with_another_forward_keep_it():
    wide = wide_model("mixtral")
    experts = wide.model.layers[0].mlp.experts

    class Doubled(type(experts)):
        def forward(self, *args):
            return 2 * super().forward(*args)

    experts.__class__ = Doubled
    model = quantized(wide)
    assert isinstance(model.model.layers[0].mlp.experts, QuantizedModule)
    assert_same(results(model, batch_of()), results(dequantized_twin(model, wide), batch_of()))


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("on_meta", [False, True])
def test_a_state_dict_loads_into_a_new_model(family, on_meta, tmp_path):
    model, path = quantized(wide_model(family)).eval(), tmp_path / "model"
    safetensors.torch.save_model(model, path)
    with torch.device("meta" if on_meta else "cpu"):
        fresh = dsops.quantize_model(type(model)(copy.deepcopy(model.config)), progress=False)
    fresh.load_state_dict(safetensors.torch.load_file(path), assign=on_meta)
    assert_same(results(fresh, batch_of()), results(model, batch_of()), tolerance=0)


def test_a_matrix_that_is_not_multiplied_or_not_seen_stays_wide(capsys):
    model = model_of("mamba", state_size=16)
    model.backbone.layers[0].unused = nn.Parameter(torch.randn(32, 32))
    dsops.quantize_model(model)
    said = capsys.readouterr().err
    assert "mixer.A_log (2): used outside matrix products" in said
    assert "unused: no linear layer's, and not seen in use" in said


def test_a_model_that_stays_mostly_wide_gets_a_warning():
    block = nn.Sequential(nn.Linear(32, 32), nn.LSTM(32, 64))
    with pytest.warns(UserWarning, match=r"9\d% of the model was not quantized.*not seen in use"):
        dsops.quantize_model(nn.Sequential(block), progress=False)
