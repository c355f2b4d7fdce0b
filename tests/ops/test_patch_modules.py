"""`patch` on modules written in plain torch, so that this runs with the oldest torch too."""

import copy
import os
import pickle
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import dsops

SETTINGS = {"factor": 1.0}


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(8) + 0.5), 1e-6

    def forward(self, x):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()).to(
            x.dtype
        ) * self.weight


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(8, 12, bias=False), nn.Linear(8, 12, bias=False)
        self.down_proj, self.act_fn = nn.Linear(12, 8, bias=False), nn.SiLU()
        self.dropout, self.config = nn.Dropout(0.0), types.SimpleNamespace(factor=1.0)

    def forward(self, x):
        hidden = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        return self.dropout(self.down_proj(hidden)) * self.config.factor * SETTINGS["factor"]


class Attention(nn.Linear):
    def forward(self, hidden_states, **_):
        return super().forward(hidden_states), None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = Norm(), Norm()
        self.self_attn, self.mlp, self.multiplier = Attention(8, 8), MLP(), 1.0

    def forward(self, x, **others):
        x = x + self.self_attn(hidden_states=self.input_layernorm(x), **others)[0] * self.multiplier
        return x + self.mlp(self.post_attention_layernorm(x))


def causal_loss(logits, labels, vocab_size, num_items_in_batch=None, **options):
    ignored, target = options.get("ignore_index", -100), options.get("shift_labels")
    if target is None:
        target = functional.pad(labels[..., 1:], (0, 1), value=ignored)
    rows, target = logits.float().view(-1, vocab_size), target.reshape(-1)
    if num_items_in_batch is None:
        return functional.cross_entropy(rows, target, ignore_index=ignored)
    total = functional.cross_entropy(rows, target, ignore_index=ignored, reduction="sum")
    return total / num_items_in_batch


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.block = nn.Embedding(30, 8), Block()

    def forward(self, input_ids):
        return (self.block(self.embedding(input_ids)),)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.head, self._loss = Backbone(), nn.Linear(8, 30), causal_loss

    @property
    def loss_function(self):
        return self._loss

    @loss_function.setter
    def loss_function(self, function):
        self._loss = function

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels=None):
        logits = torch.tanh(self.head(self.model(input_ids)[0]) / 2) * 2
        return self.loss_function(logits, labels, 30), logits


def patched_and_plain():
    torch.manual_seed(0)
    plain = LanguageModel()
    patched = copy.deepcopy(plain)
    report = dsops.patch(patched)
    assert report.replaced[""] == "linear_cross_entropy"
    assert report.replaced["model.block"] == "add_rms_norm"
    assert report.replaced["model.block.mlp"] == "swiglu"
    return patched, plain


def step(model, retains_grad=False):
    torch.manual_seed(1)
    tokens = torch.randint(30, (2, 9))
    loss, logits = model(tokens, tokens)
    if retains_grad:
        logits.retain_grad()
    loss.backward()
    model.head.weight.data.zero_()
    gradients = [p.grad for p in model.parameters()]
    return [loss, logits + 0, *gradients, logits.grad if retains_grad else None]


CHANGES = {
    "nothing": lambda block: None,
    "a block's attribute": lambda block: setattr(block, "multiplier", 0.5),
    "an attribute that becomes a parameter": lambda block: setattr(
        block, "multiplier", nn.Parameter(torch.tensor(1.0))
    ),
    "the config": lambda block: setattr(block.mlp.config, "factor", 2.0),
    "a child's attribute": lambda block: setattr(block.mlp.dropout, "p", 0.5),
    "a bias that nothing reads": lambda block: setattr(
        block.input_layernorm, "bias", nn.Parameter(torch.ones(8))
    ),
    "a weight that broadcasts": lambda block: setattr(
        block.input_layernorm, "weight", nn.Parameter(torch.full((1,), 2.0))
    ),
    "a hook that broadcasts": lambda block: block.mlp.up_proj.register_forward_hook(
        lambda _, args, y: y[..., :1]
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_patch_takes_effect(change):
    models = patched_and_plain()
    for model in models:
        change(model.model.block)
    torch.testing.assert_close(*map(step, models))


def test_a_changed_global_takes_effect(monkeypatch):
    models = patched_and_plain()
    monkeypatch.setitem(SETTINGS, "factor", 3.0)
    torch.testing.assert_close(*map(step, models))


def test_the_logits_retain_their_gradient_also_in_copies():
    patched, plain = patched_and_plain()
    expected = step(plain, retains_grad=True)
    for model in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched)), patched):
        assert type(model.head) is type(patched.head) is not nn.Linear
        torch.testing.assert_close(step(model, retains_grad=True), expected)


class KeepsItsInputMLP(MLP):
    def forward(self, x):
        self.last_input = x
        return super().forward(x)


class CountingMLP(MLP):
    def __init__(self):
        super().__init__()
        self.counts = {"calls": 0}

    def forward(self, x):
        self.counts["calls"] += 1
        return super().forward(x)


class BufferedMLP(MLP):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(()))

    def forward(self, x):
        return super().forward(x) * self.mask


class EnvironmentMLP(MLP):
    def forward(self, x):
        return super().forward(x) * float(os.getenv("MLP_FACTOR", "1"))


class WeightReadingMLP(MLP):
    def forward(self, x):
        up = functional.linear(x, self.up_proj.weight, self.up_proj.bias)
        return self.down_proj(self.act_fn(self.gate_proj(x)) * up)


class InferenceMLP(MLP):
    def forward(self, x):
        return super().forward(x) * (1 if torch.is_grad_enabled() else 2)


class WideningNorm(Norm):
    def forward(self, x):
        return super().forward(x).float()


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (KeepsItsInputMLP, "stores values"),
        (CountingMLP, "changes its attributes"),
        (BufferedMLP, "reads mask"),
        (EnvironmentMLP, "uses os"),
        (WeightReadingMLP, "does not run on the probe"),
        (InferenceMLP, "without gradients"),
        (WideningNorm, "in half precision"),
    ],
)
def test_a_module_that_only_looks_right_today_is_left(kind, reason):
    report = dsops.patch(kind())
    assert not report.replaced and reason in report.left[""]
