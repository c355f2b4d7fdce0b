"""Whatever is done to a model after `patch` has the effect that it has on the unpatched model."""

import copy
import pickle
import random
import sys

import peft
import pytest
import torch
from families import assert_same, batch_of, model_of, pair, record_launches, results
from torch import nn
from torch.nn import functional
from torch.nn.modules import module as module_source
from torch.nn.utils import parametrize, prune
from transformers import DynamicCache
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama
from transformers.utils.deprecation import deprecate_kwarg

import dsops


def scaled(value):
    """The first tensor in a module's input or output, or in their gradients, times 0.7."""
    if isinstance(value, tuple):
        return (scaled(value[0]), *value[1:]) if value else value
    return value * 0.7 if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def with_scaled_result(function):
    return lambda *args, **kwargs: scaled(function(*args, **kwargs))


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return scaled(self.inner(*args, **kwargs))


def subclass(module, method):
    kind = type(module)
    body = {method: with_scaled_result(getattr(kind, method))}
    module.__class__ = type(kind.__name__, (kind,), body)


def change_numbers(module):
    for name, value in list(vars(module).items()):
        if type(value) is float and "dropout" not in name and name != "p":
            vars(module)[name] = value * 0.5 + 0.1


def has_weight(module):
    return "weight" in module._parameters


def add_bias(module):
    if has_weight(module):
        module.bias = nn.Parameter(
            torch.full_like(module.weight.flatten()[: len(module.weight)], 1)
        )


def shadow_weight(module):
    if has_weight(module):
        vars(module)["weight"] = module.weight * 0.7


def reparametrize(module):
    if has_weight(module) and "weight" not in vars(module):
        parametrize.register_parametrization(module, "weight", nn.Tanh())


def prune_weight(module):
    if has_weight(module) and "weight" not in vars(module):
        prune.l1_unstructured(module, "weight", 0.3)


def add_accelerate_hook(module):
    from accelerate.hooks import ModelHook, add_hook_to_module

    hook = ModelHook()
    hook.post_forward = lambda _, output: scaled(output)
    add_hook_to_module(module, hook)


def replace_activation(module):
    for name in ("act_fn", "activation_fn", "act"):
        if name in module._modules:
            setattr(module, name, nn.Softplus())


def replace_activations_function(module):
    if "act" in vars(module):
        module.act = torch.sin


def override_helper(module):
    if hasattr(module, "_norm"):
        module._norm = with_scaled_result(module._norm)


# Each takes one of the model's modules.
MODULE_CHANGES = {
    "forward hook": lambda m: m.register_forward_hook(lambda _, args, y: scaled(y)),
    "pre-hook": lambda m: m.register_forward_pre_hook(lambda _, args: scaled(args)),
    "backward hook": lambda m: m.register_full_backward_hook(lambda _, dx, dy: scaled(dx)),
    "backward pre-hook": lambda m: m.register_full_backward_pre_hook(lambda _, dy: scaled(dy)),
    "accelerate's hook": add_accelerate_hook,
    "forward": lambda m: setattr(m, "forward", with_scaled_result(m.forward)),
    "subclass": lambda m: subclass(m, "forward"),
    "subclass with __call__": lambda m: subclass(m, "__call__"),
    "numbers": change_numbers,
    "helper method": override_helper,
    "activation": replace_activation,
    "activation's function": replace_activations_function,
    "bias": add_bias,
    "shadowed weight": shadow_weight,
    "parametrization": reparametrize,
    "pruning": prune_weight,
    "frozen": lambda m: m.requires_grad_(False),
    "evaluation": lambda m: m.eval(),
}


def add_lora(model):
    config = peft.LoraConfig(target_modules=r".*(_proj|lm_head)", init_lora_weights=False)
    torch.manual_seed(0)
    peft.inject_adapter_in_model(config, model)


def change_config(model):
    model.config.final_logit_softcapping = 1.5
    model.config.logits_scaling = 0.4


# Each takes the model.
MODEL_CHANGES = {
    "LoRA": add_lora,
    "config": change_config,
    "loss": lambda m: setattr(m, "loss_function", with_scaled_result(m.loss_function)),
    "checkpointing": lambda m: m.gradient_checkpointing_enable({"use_reentrant": False}),
}


def global_hook(register):
    def install(model, monkeypatch):
        for name in vars(module_source):
            if name.startswith("_global_") and "hook" in name:
                monkeypatch.setattr(module_source, name, copy.copy(getattr(module_source, name)))
        register()

    return install


def on_leaves(module, value):
    return None if module._modules or isinstance(module, nn.Embedding) else scaled(value)


def replacing(owner_of, name):
    def install(model, monkeypatch):
        owner = owner_of(model)
        if hasattr(owner, name):
            monkeypatch.setattr(owner, name, with_scaled_result(getattr(owner, name)))

    return install


def source_of(model):
    return sys.modules[type(model).__module__]


def class_of(name):
    return lambda model: type(model.get_submodule(name))


def replace_code(model, monkeypatch):
    """As IPython's autoreload does."""
    monkeypatch.setattr(source_of(model).rotate_half, "__code__", (lambda x: x.flip(-1)).__code__)


# Each changes the process, and takes the unpatched model to find its classes.
PROCESS_CHANGES = {
    "global forward hook": global_hook(
        lambda: module_source.register_module_forward_hook(lambda m, _, y: on_leaves(m, y))
    ),
    "global pre-hook": global_hook(
        lambda: module_source.register_module_forward_pre_hook(on_leaves)
    ),
    "global backward hook": global_hook(
        lambda: module_source.register_module_full_backward_hook(lambda m, dx, _: on_leaves(m, dx))
    ),
    "global backward pre-hook": global_hook(
        lambda: module_source.register_module_full_backward_pre_hook(on_leaves)
    ),
    "rotary function": replacing(source_of, "apply_rotary_pos_emb"),
    "rotate_half": replacing(source_of, "rotate_half"),
    "rotate_half's code": replace_code,
    "eager attention": replacing(source_of, "eager_attention_forward"),
    "block's forward": replacing(class_of("model.layers.0"), "forward"),
    "attention's forward": replacing(class_of("model.layers.0.self_attn"), "forward"),
    "MLP's forward": replacing(class_of("model.layers.0.mlp"), "forward"),
    "activation's forward": replacing(
        lambda m: type([*m.model.layers[0].mlp.children()][-1]), "forward"
    ),
    "norm's forward": replacing(class_of("model.norm"), "forward"),
    "norm's helper": replacing(class_of("model.norm"), "_norm"),
    "Linear's forward": replacing(lambda _: nn.Linear, "forward"),
    "linear": replacing(lambda _: functional, "linear"),
    "silu": replacing(lambda _: functional, "silu"),
    "cross_entropy": replacing(lambda _: functional, "cross_entropy"),
    "the loss's helper": replacing(lambda _: loss_utils, "fixed_cross_entropy"),
}
FAMILIES = ("llama", "gemma", "gemma2", "phi3", "qwen3", "granite")


def small_pair(family):
    return pair(family, num_hidden_layers=1, _attn_implementation="eager")


def behaviour(model):
    model.get_input_embeddings().requires_grad_()
    with torch.no_grad():
        inferred = model(batch_of()["input_ids"][:1]).logits
    return *results(model, batch_of(), use_cache=False), inferred


def changeable_names(model):
    """The modules whose inputs and outputs are tensors with gradients."""
    names = [name for name, _ in model.named_modules() if ".layers." in name]
    return [*names, "model.norm", "lm_head"]


def check_drawn_changes(seed, monkeypatch):
    draw = random.Random(seed)
    models = small_pair(draw.choice(FAMILIES))
    if draw.random() < 0.2:
        models = [pickle.loads(pickle.dumps(model)) for model in models]
    modules = [dict(model.named_modules()) for model in models]
    names = changeable_names(models[1])
    if draw.random() < 0.3:
        draw.choice(list(PROCESS_CHANGES.values()))(models[1], monkeypatch)
    if draw.random() < 0.4:
        change = draw.choice(list(MODEL_CHANGES.values()))
        for model in models:
            change(model)
    for name in draw.sample(names, draw.randint(1, 3)):
        change = draw.choice([*MODULE_CHANGES, "wrapper"])
        print(name, change)
        for model, by_name in zip(models, modules, strict=True):
            if change == "wrapper":
                model.set_submodule(name, Wrapper(model.get_submodule(name)))
            else:
                MODULE_CHANGES[change](by_name[name])
    if draw.random() < 0.3:
        dsops.patch(models[0])
    assert_same(*map(behaviour, models))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(40))
def test_drawn_changes(seed, monkeypatch):
    check_drawn_changes(seed, monkeypatch)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(40, 500))
def test_many_drawn_changes(seed, monkeypatch):
    check_drawn_changes(seed, monkeypatch)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROCESS_CHANGES)
def test_a_change_to_the_process(name, monkeypatch):
    model, twin = small_pair("gemma" if name == "norm's helper" else "llama")
    before, pickled = behaviour(twin), pickle.dumps(model)
    PROCESS_CHANGES[name](twin, monkeypatch)
    expected = behaviour(twin)
    assert not torch.allclose(expected[2], before[2], rtol=1e-2)
    assert_same(behaviour(model), expected)
    assert_same(behaviour(copy.deepcopy(model)), expected)
    assert_same(behaviour(pickle.loads(pickled)), expected)  # which patches it under the change


def test_every_kind_of_call_hook_that_torch_has_is_known():
    tables = {name for name in vars(nn.Module()) if name.endswith("hooks")}
    tables |= {name for name in vars(module_source) if name.endswith("hooks")}
    kinds = {"forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"}
    assert {name for name in tables if "state_dict" not in name and "registration" not in name} == {
        prefix + kind for prefix in ("_", "_global_") for kind in kinds
    }


def test_patching_calls_no_hook(monkeypatch):
    model, calls = model_of("llama"), []
    for module in model.modules():
        module.register_full_backward_hook(lambda *_: calls.append(1))
    register = module_source.register_module_forward_hook
    global_hook(lambda: register(lambda *_: calls.append(1)))(model, monkeypatch)
    dsops.patch(model)
    assert not calls and len(module_source._global_forward_hooks) == 1


def test_the_kernels_run_again_after_a_change_is_undone_or_patched(monkeypatch):
    (model, _), launched = small_pair("llama"), record_launches(monkeypatch)
    norm, x = model.model.norm, torch.randn(2, 64)
    model.config.use_cache, norm.note = False, "nothing reads this"

    def launches():
        launched.clear()
        model.model.norm(x)
        return launched == ["norm"]

    assert launches()
    norm.variance_epsilon, eps = 0.5, norm.variance_epsilon
    assert not launches()
    norm.variance_epsilon = eps
    assert launches()
    norm.variance_epsilon = 0.5
    dsops.patch(model)
    assert launches()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_cache_under_a_deprecated_keyword_is_filled(monkeypatch):
    renamed = deprecate_kwarg("past_key_value", new_name="past_key_values", version="99.0")
    for kind in (modeling_llama.LlamaDecoderLayer, modeling_llama.LlamaAttention):
        monkeypatch.setattr(kind, "forward", renamed(kind.forward))
    model, cache, x = model_of("llama"), DynamicCache(), torch.randn(1, 5, 64)
    assert "model.layers.0" in dsops.patch(model).replaced
    angles = model.model.rotary_emb(x, torch.arange(5)[None])
    model.model.layers[0](x, position_embeddings=angles, past_key_value=cache)
    assert cache.get_seq_length() == 5


def test_a_keyword_that_a_block_uses_itself():
    class Block(modeling_llama.LlamaDecoderLayer):
        def forward(self, hidden_states, use_cache=False, **kwargs):
            factor = kwargs.pop("factor", 1)
            return super().forward(hidden_states, use_cache=use_cache, **kwargs) * factor

    model, twin = small_pair("llama")
    dsops.unpatch(model)
    for version in (model, twin):
        version.model.layers[0].__class__ = Block
    dsops.patch(model)
    assert_same(*(results(version, batch_of(), factor=-2) for version in (model, twin)))


def test_a_compiled_layer_follows_changes(monkeypatch):
    model, twin = pair("llama", use_cache=False)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    tokens = batch_of()["input_ids"]
    with torch.no_grad():
        assert_same([model(tokens).logits], [twin(tokens).logits])
        assert len(graphs) == 1
        for version in (model, twin):
            version.model.layers[1].input_layernorm.variance_epsilon = 0.5
        assert_same([model(tokens).logits], [twin(tokens).logits])
        PROCESS_CHANGES["rotate_half"](twin, monkeypatch)
        assert_same([model(tokens).logits], [twin(tokens).logits])


def test_forward_mode_runs_the_models_own_code():
    embeddings, tangent = torch.randn(2, 1, 5, 64)
    assert_same(
        *(
            torch.func.jvp(lambda x, m=m: m(inputs_embeds=x).logits, (embeddings,), (tangent,))
            for m in small_pair("llama")
        )
    )
