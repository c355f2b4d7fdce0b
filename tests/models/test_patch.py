"""A patched model computes what it did before."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from families import (
    FAMILIES,
    assert_as_close_to_float64,
    assert_same,
    batch_of,
    model_of,
    pair,
    results,
)
from torch import nn

import dsops

FAMILIES_WITH_PLAIN_BLOCKS = ("llama", "mistral", "qwen2", "qwen3", "gemma")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_report_is_what_runs(family, device, launched):
    model = model_of(family, device)
    report = dsops.patch(model)
    results(model, batch_of(device))
    ops = {text.partition(",")[0] for text in report.replaced.values()}
    gate = "geglu" if "gemma" in family else "swiglu"
    expected = {"layer_norm", "bias_gelu"} if family == "gpt2" else {"rms_norm", "rotary_qk", gate}
    assert (
        ("add_rms_norm" in ops)
        == ("add_norm" in launched)
        == (family in FAMILIES_WITH_PLAIN_BLOCKS)
    )
    assert ops - {"add_rms_norm"} == expected | {
        "linear_cross_entropy",
        "logits that are computed when read",
    }
    assert {"norm" if "norm" in op else op for op in expected} <= set(launched)
    assert "cross_entropy" not in launched and "cross_entropy_backward" in launched
    assert family == "gpt2" or not report.left
    assert dsops.patch(model) == report


@pytest.mark.parametrize("family", FAMILIES)
def test_as_close_to_float64_as_unpatched(family, dtype, device):
    assert_as_close_to_float64(*pair(family, device, dtype), batch_of(device))


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3", "gpt2"])
@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str
)
def test_generation(family, options, device):
    batch = batch_of(device)
    del batch["labels"]
    options = {"max_new_tokens": 6, "do_sample": False, "disable_compile": True, **options}
    assert torch.equal(*(m.eval().generate(**batch, **options) for m in pair(family, device)))


# None of these was in mind when the probes were written. Some have parts that must be left.
@pytest.mark.parametrize(
    "family",
    [
        *("granite", "olmo", "stablelm", "starcoder2", "gpt_neox", "phi"),
        *("smollm3", "nemotron", "exaone4", "opt"),
    ],
)
def test_other_families_stay_right(family):
    assert_same(*(results(model.eval(), batch_of()) for model in pair(family)))


def test_only_that_model_changes_and_it_can_be_undone():
    model, other = model_of("qwen3"), model_of("qwen3")
    classes, state = [type(m) for m in model.modules()], model.state_dict(keep_vars=True)
    source, random = dict(vars(transformers.models.qwen3.modeling_qwen3)), torch.get_rng_state()
    with torch.inference_mode():
        text = str(dsops.patch(model))
    assert "model.layers.*.self_attn.q_norm (2): rms_norm" in text
    assert torch.equal(torch.get_rng_state(), random)
    assert [type(m) for m in other.modules()] == classes
    assert source == vars(transformers.models.qwen3.modeling_qwen3)
    assert [(k, id(v)) for k, v in model.state_dict(keep_vars=True).items()] == [
        (k, id(v)) for k, v in state.items()
    ]
    dsops.unpatch(model)
    assert [type(m) for m in model.modules()] == classes
    assert all(map(torch.equal, results(model, batch_of()), results(other, batch_of())))


def test_a_class_that_wraps_the_forward_of_its_subclasses_can_be_unpatched():
    class Norm(transformers.models.llama.modeling_llama.LlamaRMSNorm):
        def __init_subclass__(cls):
            forward = cls.forward
            cls.forward = lambda self, x: forward(self, x)

    norm = Norm(8)
    assert dsops.patch(norm).replaced == {"": "rms_norm"}
    dsops.unpatch(norm)
    assert type(norm) is Norm


def test_copies_and_saved_models(tmp_path):
    model, twin = pair("gemma2")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(other.model.norm) is type(model.model.norm)
        assert_same(results(other, batch_of()), results(twin, batch_of()))
    model.save_pretrained(tmp_path)
    assert type(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)) is type(twin)


def test_a_model_on_the_meta_device_can_be_patched():
    with torch.device("meta"):
        report = dsops.patch(model_of("llama", "meta"))
    assert report == dsops.patch(model_of("llama"))


def changed(module, change):
    """The module's class, with its output changed."""
    forward = type(module).forward
    body = {"forward": lambda self, x: change(self, x, forward)}
    module.__class__ = type(type(module).__name__, (type(module),), body)


VARIANTS = {
    "a factor": lambda self, x, f: f(self, x) * 1.001,
    "a far clamp": lambda self, x, f: f(self, x).clamp(max=1e30),
    "rare dropout": lambda self, x, f: nn.functional.dropout(f(self, x), 1e-9, self.training),
    "only in evaluation": lambda self, x, f: f(self, x) + (0 if self.training else 0.1),
    "a stopped gradient": lambda self, x, f: f(self, x).detach() + (x - x.detach()),
    "a branch on values": lambda self, x, f: f(self, x) if x.max() < 1e20 else x,
    "another dtype": lambda self, x, f: f(self, x).double(),
    "an error": lambda self, x, f: f(self, x.view(7, 11, -1)),
}


@pytest.mark.parametrize("name", ["model.norm", "model.layers.0.mlp"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_an_unknown_variant_is_left_with_a_reason(name, variant):
    model = model_of("llama")
    changed(model.get_submodule(name), VARIANTS[variant])
    report = dsops.patch(model)
    assert list(report.left) == [name] and name not in report.replaced
    assert "model.layers.1.mlp" in report.replaced


@pytest.mark.parametrize(
    "forward",
    [
        lambda f: lambda self, x, **kwargs: f(self, x, **kwargs) * 0.5,
        lambda f: lambda self, x, **kwargs: f(self, x, **kwargs | {"attention_mask": None}),
        lambda f: (
            lambda self, x, skip=False, **kwargs: x if skip else f(self, x, skip=skip, **kwargs)
        ),
    ],
    ids=["a factor", "another mask", "a switch"],
)
def test_an_unknown_block_keeps_its_code(forward):
    block = (model := model_of("llama")).model.layers[0]
    block.__class__ = type("Block", (type(block),), {"forward": forward(type(block).forward)})
    replaced = dsops.patch(model).replaced
    assert "model.layers.0" not in replaced and "model.layers.1" in replaced


def test_a_norm_is_known_by_what_it_does():
    class Odd(nn.Module):
        def __init__(self, inside):
            super().__init__()
            self.weight, self.eps, self.inside = nn.Parameter(torch.zeros(8)), 1e-6, inside

        def forward(self, x):
            square = x.square().mean(-1, keepdim=True)
            size = (square + self.eps).sqrt() if self.inside else square.sqrt() + self.eps
            return x / size * (1 + self.weight)

    report = dsops.patch(nn.Sequential(Odd(True), Odd(False), nn.GroupNorm(2, 8), nn.LayerNorm(8)))
    assert report.replaced == {"0": "rms_norm, with 1 + weight", "3": "layer_norm"}
    assert list(report.left) == ["1", "2"]


def test_later_changes_and_hooks_take_effect():
    seen = []
    for model in (models := pair("llama")):
        first, second = model.model.layers
        model.model.norm.variance_epsilon, first.mlp.act_fn = 0.5, nn.ReLU()
        second.mlp.up_proj.register_forward_hook(lambda *a: seen.append(a[2].shape) or a[2] * 2)
        second.post_attention_layernorm.register_forward_hook(lambda *a: -a[2])
        model.lm_head.register_forward_hook(lambda *a: a[2] + torch.arange(211) / 50)
    assert_same(*(results(model, batch_of()) for model in models))
    assert len(seen) == 2
    for model in models:
        model.loss_function = lambda logits, **_: logits.square().mean()
    assert_same(*(results(model, batch_of()) for model in models))
    assert_same(*(results(model.double(), batch_of()) for model in models), tolerance=0)


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": torch.tensor(7)},
        {"ignore_index": 5, "shift_labels": torch.arange(72).view(3, 24)},
        {"output_hidden_states": True, "some_keyword": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_losss_keywords(options):
    assert_same(*(results(model, batch_of(), **options) for model in pair("llama")))


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(reentrant, device):
    model, twin = pair("llama", device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(results(model, batch_of(device)), results(twin, batch_of(device)))


def test_an_mlp_keeps_two_wide_tensors_and_not_four():
    def wide_tensors(model):
        y = model.model.layers[0].mlp(torch.randn(5, 64, requires_grad=True))
        return sum(t.shape == (5, 96) for t in y.grad_fn.saved_tensors)

    assert wide_tensors(pair("llama")[0]) == 2


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_autocast(family, weights, device):
    outcomes = []
    for model in pair(family, device, weights):
        model.forward = torch.autocast(device, torch.bfloat16)(model.forward)
        outcomes.append(results(model, batch_of(device)))
    assert_same(*outcomes, tolerance=0.08)


@pytest.mark.parametrize("order", ["before", "after"])
def test_peft(order, device):
    outcomes = []
    for is_patched in (True, False):
        model = model_of("llama", device)
        if is_patched and order == "before":
            dsops.patch(model)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
        )
        model = peft.get_peft_model(model, config)
        if is_patched:
            assert not dsops.patch(model).left
        outcomes.append(results(model, batch_of(device)))
    assert_same(*outcomes)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_torch_compile(family, device, launched):
    (model, twin), batch = pair(family, device, use_cache=False), batch_of(device)
    model.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which breaks any graph
    torch.compiler.reset()
    assert_same(
        results(torch.compile(model, fullgraph=True, backend="aot_eager"), batch),
        results(twin, batch),
    )
    assert {"norm", "bias_gelu" if family == "gpt2" else "rotary_qk"} <= set(launched)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["llama", "gemma", "phi3"])
def test_decoding_on_cuda_launches_one_kernel_for_a_gate(family, launched):
    with torch.no_grad():
        assert_same(
            *([m(torch.full((2, 1), 7, device="cuda")).logits] for m in pair(family, "cuda"))
        )
    assert launched.count("gated_linear") == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_training_step_replays_in_a_graph():
    (model, twin), tokens = pair("llama", "cuda", use_cache=False), batch_of("cuda")["input_ids"]

    def step(model):
        output = model(tokens, labels=tokens)
        gradient = torch.autograd.grad(output.loss, model.model.embed_tokens.weight)[0]
        return output.loss.detach(), output.logits.detach(), gradient

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(model)
    with torch.cuda.graph(graph):
        replayed = step(model)
    for _ in range(2):
        tokens.random_(211)
        graph.replay()
        assert_same(replayed, step(twin))


def test_bad_input():
    with pytest.raises(TypeError, match=r"^model must be a torch.nn.Module, not str"):
        dsops.patch("gpt2")
    model = model_of("llama")
    model.model.norm.forward = model.model.norm.forward
    assert "forward has been replaced" in dsops.patch(model).left["model.norm"]
    model.forward = torch.no_grad()(model.forward)
    with pytest.raises(ValueError, match="Undo that first"):
        dsops.unpatch(model)
