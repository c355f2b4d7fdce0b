"""An expert layer's gate runs on the kernel whenever the report says so."""

import copy
import linecache
import pickle
import runpy

import peft
import pytest
import torch
from families import assert_same, batch_of, model_of, pair, results
from torch import nn
from transformers.integrations import moe
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import dsops

SPARSE = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1}
NAME = "model.layers.0.mlp.experts"


def assert_same_results(models, device="cpu", **options):
    assert_same(*(results(model, batch_of(device), **options) for model in models))


@pytest.mark.parametrize(
    ("activation", "gate"),
    [("silu", "swiglu"), ("gelu_new", "geglu, tanh"), ("gelu", "geglu, exact")],
)
def test_each_implementation_runs_the_kernel(activation, gate, device, launched):
    models = pair("mixtral", device, **SPARSE, hidden_act=activation)
    assert dsops.patch(models[0]).replaced[NAME] == gate
    for implementation in ("eager", "grouped_mm", "batched_mm"):
        launched.clear()
        for model in models:
            model.set_experts_implementation(implementation)
        if implementation == "batched_mm":  # which has no backward in some transformers
            assert_same(*([model(**batch_of(device)).logits] for model in models))
        else:
            assert_same_results(models, device)
        assert launched.count(gate.partition(",")[0]) == (4 if implementation == "eager" else 1)


@pytest.mark.slow
def test_torch_compile(device, launched):
    model, twin = pair("mixtral", device, **SPARSE, experts_implementation="batched_mm")
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    tokens = batch_of(device)["input_ids"]
    with torch.no_grad():
        assert_same(*([m(tokens, use_cache=False).logits] for m in (compiled, twin)))
    assert "swiglu" in launched


def test_a_router_loss_leaves_the_loss_fused(launched):
    models = pair("mixtral", **SPARSE, router_aux_loss_coef=0.5)
    assert_same_results(models, output_router_logits=True)
    assert "cross_entropy" not in launched and "cross_entropy_backward" in launched


def test_a_gate_with_no_kernel_is_left():
    assert "clamp" in dsops.patch(model_of("gpt_oss", **SPARSE)).left[NAME]
    assert "relu" in dsops.patch(model_of("mixtral", **SPARSE, hidden_act="relu")).left[NAME]


def test_an_implementation_with_a_gate_of_its_own_is_not_claimed(monkeypatch):
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "fused", lambda self, x, *_: x)
    model = model_of("mixtral", **SPARSE)
    model.config._experts_implementation = "fused"
    assert "does not call _apply_gate" in dsops.patch(model).left[NAME]


class ExpertsWithOtherWeights(MixtralExperts):
    """As quantized experts do, it has a forward of its own and no wide parameters."""

    def forward(self, x, indices, weights):
        gate_up = torch.einsum("td,tkod->tko", x, self.stored[0][indices])
        hidden = self._apply_gate(gate_up.flatten(0, 1)).unflatten(0, indices.shape)
        return torch.einsum("tki,tkdi,tk->td", hidden, self.stored[1][indices], weights)


def test_a_subclass_that_stores_its_weights_another_way(launched):
    model = model_of("mixtral", **SPARSE)
    experts = model.get_submodule(NAME)
    experts.__class__ = ExpertsWithOtherWeights
    experts.stored = nn.ParameterList([experts.gate_up_proj, experts.down_proj])
    del experts.gate_up_proj, experts.down_proj
    twin = copy.deepcopy(model)
    assert dsops.patch(model).replaced[NAME] == "swiglu"
    assert_same_results((model, twin))
    assert launched.count("swiglu") == 1


def halved(function):
    return lambda *args: function(*args) / 2


CHANGES = {
    "activation": lambda experts, _: setattr(experts, "act_fn", nn.Softplus()),
    "hook": lambda experts, _: experts.act_fn.register_forward_hook(lambda *args: args[2] / 2),
    "silu": lambda _, patch: patch.setattr(nn.functional, "silu", torch.sin),
    "forward": lambda _, patch: patch.setattr(
        MixtralExperts, "forward", halved(MixtralExperts.forward)
    ),
    "gate": lambda _, patch: patch.setattr(
        MixtralExperts, "_apply_gate", halved(MixtralExperts._apply_gate)
    ),
    "own gate": lambda experts, _: setattr(experts, "_apply_gate", halved(experts._apply_gate)),
}


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_take_effect(change, implementation, monkeypatch):
    models = pair("mixtral", **SPARSE, experts_implementation=implementation)
    for model in models:
        CHANGES[change](model.get_submodule(NAME), monkeypatch)
    assert_same_results(models)


def test_copies_stay_patched_and_unpatch_undoes_it(launched):
    model, twin = pair("mixtral", **SPARSE, experts_implementation="eager")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        launched.clear()
        assert_same_results((other, twin))
        assert "swiglu" in launched
    dsops.unpatch(model)
    assert type(model.get_submodule(NAME)) is MixtralExperts


def test_lora_on_the_experts_weights(launched):
    config = peft.LoraConfig(
        target_modules=[], target_parameters=["experts.gate_up_proj"], init_lora_weights=False
    )
    models = []
    for model in pair("mixtral", **SPARSE):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, copy.deepcopy(config)))
    assert_same_results(models)
    assert "swiglu" in launched


SOURCE = """
from torch import nn

class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.SiLU()

    def forward(self, gate, up):
        return {}
"""


def experts_from_file(path, expression):
    path.write_text(SOURCE.format(expression))
    return runpy.run_path(path)["Experts"]()


def test_a_spelled_out_gate_keeps_the_code_around_it(tmp_path, launched):
    experts = experts_from_file(tmp_path / "experts.py", "(up * self.act(gate)).clamp(max=0.1)")
    twin = copy.deepcopy(experts)
    assert dsops.patch(experts).replaced == {"": "swiglu"}
    gate, up = torch.randn(2, 3, 8)
    for args in ((gate, up), (gate, up[:1]), (gate, 2.0), (gate.double(), up.double())):
        assert_same([experts(*args)], [twin(*args)])
    assert launched == ["swiglu"]


def test_a_factor_that_changes_the_gate_is_not_moved_before_the_activation(tmp_path):
    experts = experts_from_file(tmp_path / "experts.py", "self.act(gate) * gate.neg_()")
    assert not dsops.patch(experts).replaced


def test_a_file_that_was_edited_after_its_import_is_not_used(tmp_path):
    experts = experts_from_file(tmp_path / "experts.py", "self.act(gate) * up + 1")
    (tmp_path / "experts.py").write_text(SOURCE.format("self.act(gate) * up + 2"))
    linecache.clearcache()
    assert not dsops.patch(experts).replaced
