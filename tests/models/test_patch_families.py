"""The families with other rotary embeddings than Llama's, or with experts."""

import pytest
import torch
from families import (
    assert_as_close_to_float64,
    assert_same,
    batch_of,
    pair,
    record_launches,
    results,
)

import dsops

# Each token takes every expert, or rounding would send some to other experts than in float64.
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 3}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 3,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
}
CONFIGS = {
    "cohere": {},  # interleaved pairs, with an entry for each column
    "glm": {},  # interleaved pairs in the first columns
    "helium": {},
    "ernie4_5": {},  # fp32 tables
    "olmo2": {},  # fp32 tables
    "nanochat": {},  # backwards
    "gptj": {"rotary_dim": 8},  # q and k in turn, and sin before cos
    "gemma4_text": {  # q and k in turn, with a keyword
        "vocab_size_per_layer_input": 211,
        "hidden_size_per_layer_input": 64,  # with 8, a norm amplifies a few tokens' rounding
        "global_head_dim": 16,
    },
    "gpt_oss": EXPERTS,  # an entry for each pair
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 96},  # a complex table
    "deepseek_v2": DEEPSEEK,  # a complex table, with the heads first
    "deepseek_v3": DEEPSEEK,  # interleaved pairs that become halves
    "mixtral": EXPERTS,
    "granitemoe": EXPERTS | {"logits_scaling": 3.0, "attention_multiplier": 0.25},
}
WITH_EXPERTS = ("llama4_text", "deepseek_v2", "deepseek_v3", "mixtral", "granitemoe")


def pair_of(family, *args, **changed):
    models = pair(family, *args, **CONFIGS[family] | changed)
    if family == "gemma4_text":
        # It does not scale its attention scores, so with random weights rounding errors explode.
        for model in models:
            for layer in model.model.layers:
                layer.self_attn.scaling = 0.25
    return models


@pytest.mark.parametrize("family", CONFIGS)
def test_the_report_is_what_runs(family, device, monkeypatch):
    (model, _), launched = pair_of(family, device, torch.bfloat16), record_launches(monkeypatch)
    report = dsops.patch(model)
    ops = [text.partition(",")[0] for text in report.replaced.values()]
    model(**batch_of(device))
    if family in ("gptj", "gemma4_text"):
        assert (ops.count("rotary"), launched.count("rotary")) == (2, 4)
    else:
        assert ops.count("rotary_qk") == launched.count("rotary_qk") == 2
    assert ops.count("swiglu") == launched.count("swiglu")
    if family in WITH_EXPERTS:
        gated = [name for name, text in report.replaced.items() if text == "swiglu"]
        assert any(name.endswith(("experts", "moe")) for name in gated)
    assert report.replaced[""] == "linear_cross_entropy" and "cross_entropy" not in launched


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)],
    ids=str,
)
def test_as_close_to_float64_as_unpatched(family, dtype, device):
    loss_floor = 4 * torch.finfo(torch.float32).eps  # a few roundings of one fp32 number
    assert_as_close_to_float64(*pair_of(family, device, dtype), batch_of(device), loss_floor)


@pytest.mark.parametrize("family", CONFIGS)
def test_generation(family, device):
    batch = batch_of(device, length=10)
    del batch["labels"]
    options = {"max_new_tokens": 4, "do_sample": False, "disable_compile": True}
    assert torch.equal(*(m.eval().generate(**batch, **options) for m in pair_of(family, device)))


@pytest.mark.parametrize("family", ["cohere", "gptj", "llama4_text", "deepseek_v3"])
def test_autocast(family, device):
    outcomes = []
    for model in pair_of(family, device):
        model.forward = torch.autocast(device, torch.bfloat16)(model.forward)
        outcomes.append(results(model, batch_of(device)))
    assert_same(*outcomes, tolerance=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["cohere", "glm", "gptj", "llama4_text"])
def test_torch_compile(family, device, monkeypatch):
    model, twin = pair_of(family, device, use_cache=False, num_hidden_layers=1)
    model.loss_type = "ForCausalLM"  # or some log a warning, which breaks any graph
    launched = record_launches(monkeypatch)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(*(results(m, batch_of(device)) for m in (compiled, twin)))
    assert set(launched) >= ({"rotary"} if family == "gptj" else {"rotary_qk", "swiglu"})
