"""A rotary function is known by what it does with any tables, not just with a model's."""

import types

import pytest
import torch
from families import assert_same, model_of, record_launches
from torch import nn
from transformers.models.cohere import modeling_cohere
from transformers.models.deepseek_v3 import modeling_deepseek_v3
from transformers.models.ernie4_5 import modeling_ernie4_5
from transformers.models.glm import modeling_glm
from transformers.models.llama import modeling_llama

import dsops

apply_rope = modeling_llama.apply_rotary_pos_emb


class Attention(nn.Module):
    def forward(self, *args, **kwargs):
        return apply_rope(*args, **kwargs)


@pytest.fixture
def patched(monkeypatch):
    """Makes an attention module that calls this function. Returns it with its report."""

    def make(function):
        monkeypatch.setitem(globals(), "apply_rope", function)
        attention = Attention()
        return attention, dsops.patch(attention)

    return make


def inputs(device="cpu", dtype=torch.float32, columns=32, table_batch=2, seq=3):
    torch.manual_seed(0)
    q, k = (torch.randn(2, heads, seq, 32, device=device, dtype=dtype) for heads in (4, 1))
    cos, sin = torch.randn(2, table_batch, seq, columns, device=device)
    return q.requires_grad_(), k.requires_grad_(), cos, sin


def with_gradients(function, q, k, *tables):
    outputs = function(q, k, *tables)
    return *outputs, *torch.autograd.grad(outputs, (q, k), [y.detach().sin() for y in outputs])


@pytest.mark.parametrize(
    ("function", "columns"),
    [
        pytest.param(modeling_cohere.apply_rotary_pos_emb, 32, id="cohere"),
        pytest.param(modeling_glm.apply_rotary_pos_emb, 12, id="glm"),
        pytest.param(modeling_deepseek_v3.apply_rotary_pos_emb_interleave, 32, id="deepseek"),
    ],
)
@pytest.mark.parametrize(("table_batch", "seq"), [(2, 3), (1, 3), (2, 1)])
def test_tables_whose_entries_all_differ(
    function, columns, table_batch, seq, device, patched, monkeypatch
):
    (attention, _), launched = patched(function), record_launches(monkeypatch)
    args = inputs(device, columns=columns, table_batch=table_batch, seq=seq)
    assert_same(with_gradients(attention, *args), with_gradients(function, *args), 1e-6)
    assert launched == ["rotary_qk"] * 2


def test_fp32_tables_are_not_rounded(device, patched, monkeypatch):
    function = modeling_ernie4_5.apply_rotary_pos_emb
    (attention, _), launched = patched(function), record_launches(monkeypatch)
    args = inputs(device, torch.bfloat16)
    assert_same(attention(*args), function(*args), 2e-4)  # rounded tables give 2e-3
    assert launched == ["rotary_qk"]


def test_a_result_that_fp32_tables_widen_stays_wide(patched):
    attention, _ = patched(modeling_llama.apply_rotary_pos_emb)
    assert attention(*inputs(dtype=torch.bfloat16))[0].dtype is torch.float32


def test_the_keyword_that_says_where_the_heads_are(patched, monkeypatch):
    function = modeling_llama.apply_rotary_pos_emb
    (attention, _), launched = patched(function), record_launches(monkeypatch)
    args = inputs(seq=4)[:1] * 2 + inputs(seq=4)[2:]  # as many heads as tokens
    for dim in (1, 2, -2):
        assert_same(attention(*args, unsqueeze_dim=dim), function(*args, unsqueeze_dim=dim))
    assert launched == ["rotary_qk"] * 2


def test_tables_that_are_learned_get_their_gradients(patched):
    function = modeling_cohere.apply_rotary_pos_emb
    attention, _ = patched(function)
    q, k, cos, sin = inputs()
    cos = cos.clone().requires_grad_()
    assert_same(
        *(torch.autograd.grad(f(q, k, cos, sin)[0].sum(), cos) for f in (attention, function))
    )


def rotate(x, cos, sin):
    return x * cos[:, None] + modeling_llama.rotate_half(x) * sin[:, None]


def last_columns(x, cos, sin):
    columns = cos.shape[-1]
    return torch.cat([x[..., :-columns], rotate(x[..., -columns:], cos, sin)], -1)


def first_64_columns(q, k, cos, sin):
    cos, sin = cos[..., :64], sin[..., :64]
    return tuple(torch.cat([rotate(x[..., :64], cos, sin), x[..., 64:]], -1) for x in (q, k))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        pytest.param(last_columns, "differ", id="the last columns"),
        pytest.param(first_64_columns, "differ", id="a fixed width"),
        pytest.param(lambda q, positions: q, "arguments", id="other arguments"),
    ],
)
def test_another_form_is_left_with_a_reason(function, reason, patched):
    _, report = patched(function)
    assert not report.replaced and reason in report.left[""]


def test_a_function_that_the_kernels_package_has_replaced_is_used():
    model = model_of("llama", num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    if not hasattr(attention, "_kernel_funcs"):
        pytest.skip("needs the kernels package")
    dsops.patch(model)
    calls = []
    (wrapper,) = attention._kernel_funcs.values()
    wrapper.forward = types.MethodType(lambda _, q, k, *tables: calls.append(1) or (q, k), wrapper)
    model(torch.tensor([[3, 4]]))
    assert calls == [1]
    assert "kernelized" in dsops.patch(model).left["model.layers.0.self_attn"]


def test_the_report_names_a_second_function_that_is_left(monkeypatch):
    model = model_of("deepseek_v3", num_key_value_heads=4, num_hidden_layers=1)
    monkeypatch.setattr(modeling_deepseek_v3, "apply_rotary_pos_emb_interleave", first_64_columns)
    description = dsops.patch(model).replaced["model.layers.0.self_attn"]
    assert description == "rotary_qk, except in apply_rotary_pos_emb_interleave"
