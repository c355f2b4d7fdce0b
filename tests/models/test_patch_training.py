"""What `patch` does only for training: projections that share their input, and fp8."""

import copy
import pickle

import peft
import pytest
import tiny_configs
import torch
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
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import dsops
from dsops._patch import fp8_linear, shared_input

FP8 = "fp8 products in training"
FP8_TOLERANCE = 0.3  # tiny random models magnify errors. A missing gradient is off by more.
REAL_LIMITS = (fp8_linear.MIN_FEATURES, fp8_linear.MIN_ROWS)


@pytest.fixture(autouse=True)
def _tiny_models_count_as_large(monkeypatch):
    monkeypatch.setattr(shared_input, "MIN_ELEMENTS", 0)
    monkeypatch.setattr(fp8_linear, "MIN_FEATURES", 32)
    monkeypatch.setattr(fp8_linear, "MIN_ROWS", 16)


def fp8_pair(*args, **kwargs):
    model, twin = pair(*args, **kwargs)
    dsops.patch(model, fp8=True)
    return model, twin


def assert_each_gradient_is_near(model, twin, tolerance):
    theirs = dict(twin.named_parameters())
    for name, parameter in model.named_parameters():
        expected = theirs[name].grad
        assert (parameter.grad is None) == (expected is None), name
        if expected is not None and "k_proj.bias" not in name:  # which softmax all but cancels
            assert_same([parameter.grad], [expected], tolerance)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2"])
def test_shared_inputs_are_as_close_to_float64_as_unpatched(family, dtype, device):
    assert_as_close_to_float64(*pair(family, device, dtype), batch_of(device))


def test_a_block_has_no_pass_that_only_adds(device):
    model, _ = pair("llama", device)
    block = model.model.layers[0]
    x = torch.randn(3, 24, 64, device=device, requires_grad=True)
    tables = model.model.rotary_emb(x, torch.arange(24, device=device)[None])
    with torch.profiler.profile(record_shapes=True) as profile:
        block(x, position_embeddings=tables).backward(torch.ones_like(x))
    events = [e for e in profile.events() if e.input_shapes[:1] in ([[3, 24, 64]], [[72, 64]])]
    names = [event.name for event in events]
    assert names.count("aten::addmm_") == 3  # for k, q and up
    assert "aten::add" not in names and "aten::add_" not in names


def use_thrice(x, weights):
    return [functional.linear(x, weight, None) for weight in weights]


def change_between(x, weights):
    first = functional.linear(x.clone(), weights[0], None)
    with torch.no_grad():
        second = functional.linear(x, weights[1], None)
    return [first + second, *use_thrice(x.mul_(2), weights)]


def leave_autocast(x, weights):
    with torch.autocast("cpu", torch.bfloat16):
        first = functional.linear(x, weights[0], None)
    return [first, *use_thrice(x, weights)]


USES = {
    "three products": use_thrice,
    "the middle one unused": lambda x, weights: use_thrice(x, weights)[::2],
    "other uses too": lambda x, weights: [*use_thrice(x, weights), x.sin(), x[0].T],
    "results changed in place": lambda x, weights: [y.relu_() for y in use_thrice(x, weights)],
    "the input changed in place": change_between,
    "autocast for one": leave_autocast,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_shared_input_passes_for_a_tensor(use):
    outcomes = []
    for wrap in (shared_input.share, lambda x: x):
        torch.manual_seed(0)
        leaves = [torch.randn(shape, requires_grad=True) for shape in [(2, 5, 8), *[(4, 8)] * 3]]
        outputs = use(wrap(leaves[0] * 1), leaves[1:])
        assert {type(y) for y in outputs} == {torch.Tensor}
        loss = sum(y.float().square().sum() for y in outputs)
        for _ in range(2):
            loss.backward(retain_graph=True)
        outcomes.append([*outputs, *(leaf.grad for leaf in leaves if leaf.grad is not None)])
    assert_same(*outcomes, tolerance=1e-6)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt2"])
def test_fp8_is_near_the_unpatched_model(family, device, launched):
    model, twin = fp8_pair(family, device)
    assert_same(*(results(m, batch_of(device)) for m in (model, twin)), FP8_TOLERANCE)
    assert_each_gradient_is_near(model, twin, 1.5 * FP8_TOLERANCE)
    products_in_layer = 4 if family == "phi3" else 6  # gate and up count as one
    assert launched.count("fp8_transpose_weights") == 2 * products_in_layer
    assert launched.count("fp8_gate_backward") == 2
    assert ("add_rms_norm_quantize" in launched) == (
        family not in ("phi3",) and "gemma" not in family
    )


def test_fp8_gives_the_numbers_of_its_layers_one_by_one(device, launched, monkeypatch):
    """A hook on each layer turns off all that is fused or shared."""
    monkeypatch.setattr(shared_input, "MIN_ELEMENTS", 2**60)  # which does not hold for fp8
    model, _ = fp8_pair("llama", device, torch.bfloat16)
    fused = results(model, batch_of(device))
    assert launched.count("quantize") == 2 * (7 + 2 + 5)  # weights, inputs and gradients
    launched.clear()
    for module in model.model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda *_: None)
    separate = results(model, batch_of(device))
    assert "fp8_gate_backward" not in launched and "fp8_transpose" in launched
    assert_same(fused[:2], separate[:2], tolerance=0.02)
    assert_same(fused, separate, tolerance=0.15)


def test_fp8_is_only_for_training_on_many_rows(device):
    model, _ = fp8_pair("llama", device)
    plain, _ = pair("llama", device)
    batch = batch_of(device)
    few_rows = {name: tensor[:1, :15] for name, tensor in batch.items()}
    assert all(map(torch.equal, results(model, few_rows)[:2], results(plain, few_rows)[:2]))
    assert not torch.equal(model(**batch).loss, plain(**batch).loss)
    assert torch.equal(model.eval()(**batch).loss, plain.eval()(**batch).loss)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_nothing(reentrant, device):
    model, _ = fp8_pair("llama", device, use_cache=False)
    expected = results(model, batch_of(device))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(results(model, batch_of(device)), expected, tolerance=0.02)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(fp8, dtype, device):
    models = (fp8_pair if fp8 else pair)("qwen2", device)
    outcomes = []
    for model in models:
        model.forward = torch.autocast(device, dtype)(model.forward)
        outcomes.append(results(model, batch_of(device)))
    assert_same(*outcomes, tolerance=FP8_TOLERANCE if fp8 else 0.08)


@pytest.mark.parametrize("order", ["before", "after"])
def test_lora_over_fp8(order, device, launched):
    outcomes = []
    for is_patched in (True, False):
        model = model_of("llama", device)
        if is_patched and order == "before":
            dsops.patch(model, fp8=True)
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        if is_patched and order == "after":
            dsops.patch(model, fp8=True)
        outcomes.append(results(model, batch_of(device)))
    assert_same(*outcomes, tolerance=1.5 * FP8_TOLERANCE)
    assert "fp8_gate_backward" in launched and "fp8_transpose" not in launched


def test_an_output_layer_with_an_adapter_stays_wide():
    config = peft.LoraConfig(target_modules=["lm_head"])
    report = dsops.patch(peft.get_peft_model(model_of("llama", vocab_size=208), config), fp8=True)
    assert "output layer" in report.left["base_model.model.lm_head.base_layer"]


def test_fp8_under_torch_compile(device, launched):
    model, _ = fp8_pair("llama", device, use_cache=False, num_hidden_layers=1)
    expected = results(model, batch_of(device))
    launched.clear()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(results(compiled, batch_of(device)), expected, tolerance=0.05)
    assert launched.count("fp8_transpose_weights") == 6


def test_fp8_under_a_dispatch_mode():
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    model, _ = fp8_pair("llama")
    expected = results(model, batch_of())
    with Passing():
        assert_same(results(model, batch_of()), expected, tolerance=0.05)


def test_fp8_is_copied_and_undone_and_leaves_the_state_dict():
    model, twin = fp8_pair("llama")
    expected = results(model, batch_of())
    assert list(model.state_dict()) == list(twin.state_dict())
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert all(map(torch.equal, results(other, batch_of()), expected))
    quantized = dsops.quantize_model(copy.deepcopy(model), "int8", progress=False)
    assert_same(results(quantized, batch_of())[:2], results(twin, batch_of())[:2], 0.1)
    assert FP8 not in dsops.patch(model).replaced.values()
    dsops.patch(model, fp8=True)
    dsops.unpatch(model)
    assert [type(m) for m in model.modules()] == [type(m) for m in twin.modules()]


def test_the_report_says_which_layers_get_fp8(monkeypatch, launched):
    monkeypatch.setattr(fp8_linear, "MIN_FEATURES", REAL_LIMITS[0])
    monkeypatch.setattr(fp8_linear, "MIN_ROWS", REAL_LIMITS[1])

    class Custom(nn.Linear):
        pass

    class Model(nn.Sequential):
        def get_output_embeddings(self):
            return self[4]

    widths = [(512, 528), (528, 520), (520, 256)]
    model = Model(*(nn.Linear(*w) for w in widths), Custom(256, 512), nn.Linear(512, 512))
    report = dsops.patch(model, fp8=True)
    assert report.replaced == {"0": FP8}
    causes = ("multiples of 16", "under 512 features", "this is a Custom", "an output layer")
    assert all(cause in why for cause, why in zip(causes, report.left.values(), strict=True))
    model(torch.randn(512, 512)).sum().backward()
    assert launched.count("fp8_transpose") == 2
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.randn(512, 528))
    with pytest.raises(TypeError, match="fp8 must be True or False, not 'no'"):
        dsops.patch(model, fp8="no")


def rounded_to_fp8(x):
    scale = x.detach().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return x + ((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale - x).detach()


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny_configs.FAMILIES)
def test_every_family_trains(family):
    """Some magnify errors a lot, so fp8 is judged by plain torch that rounds the same operands."""
    tokens = torch.randint(3, tiny_configs.VOCABULARY, (2, 24))

    def gradients():
        torch.manual_seed(0)
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    try:
        model = tiny_configs.tiny_model(family).train()
        gradients()  # BigBird and RWKV change themselves on this first call
    except Exception as error:
        pytest.skip(f"the unpatched model cannot be built small or trained: {error}")
    exact = gradients()
    dsops.patch(model)
    assert_same([gradients()], [exact], tolerance=1e-3)

    report = dsops.patch(model, fp8=True)
    error = (gradients() - exact).norm()
    dsops.unpatch(model)
    for name, layer in model.named_modules():
        if report.replaced.get(name) == FP8:
            layer.forward = lambda x, layer=layer: functional.linear(
                rounded_to_fp8(x), rounded_to_fp8(layer.weight), layer.bias
            )
    assert error <= 2 * (gradients() - exact).norm() + 0.1 * exact.norm()
