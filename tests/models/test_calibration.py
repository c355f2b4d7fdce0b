"""quantize_model's use of inputs: random tokens by default, and the user's with `calibration`."""

import copy
import functools
import gc
import threading
import weakref

import pytest
import torch
import transformers
from families import batch_of, model_of
from tiny_configs import tiny_model
from torch import nn

import dsops
from dsops._quant.calibration import blocks, gptq, lockstep
from dsops._quant.calibration.inputs import Inputs
from dsops._quant.scheme import Scheme
from dsops._quant.tensor import unpack_codes

pytestmark = pytest.mark.usefixtures("no_grad")
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def quantized(model, *args, **options):
    return dsops.quantize_model(copy.deepcopy(model), *args, progress=False, **options)


def correlated(rows, width, device="cpu"):
    mixing = torch.randn(width, width, generator=torch.Generator().manual_seed(0))
    return (torch.randn(rows, width) * 0.93 ** torch.arange(width) @ mixing).to(device)


def error(model, wide, x):
    return float((model(x) - wide(x)).norm() / wide(x).norm())


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"symmetric": False}, {"search": False}], ids=str)
def test_the_error_falls_on_other_inputs_of_the_same_kind(options, device):
    torch.manual_seed(0)
    wide = nn.Sequential(nn.Linear(100, 96), nn.Tanh(), nn.Linear(96, 40)).to(device)
    calibration = [correlated(400, 100, device) / 4 for _ in range(3)]
    x = correlated(200, 100, device) / 4
    calibrated = quantized(wide, calibration=iter(calibration), **options)
    assert error(calibrated, wide, x) < 0.8 * error(quantized(wide, **options), wide, x)


@pytest.mark.parametrize("shape", [(7, 150), (3, 7, 150)])
def test_the_codes_are_those_of_gptqs_own_formula(shape, device, monkeypatch):
    """That formula uses the inverse covariance, and works a column at a time."""
    monkeypatch.setattr(gptq, "_MAX_ELEMENTS", 2 * 150**2)
    torch.manual_seed(0)
    weight = torch.randn(shape, device=device)
    inputs = Inputs(weight.shape, weight.device, keeps_products=True)
    experts = torch.randint(3, (900,), device=device) if len(shape) == 3 else None
    inputs(correlated(900, 150, device), experts)
    q = Scheme("int4", 32, True, True).quantize(weight)
    codes = unpack_codes(gptq.round_for_outputs(weight, q, inputs)).view(-1, 7, 150)

    scales = q.scale.double().repeat_interleave(32, -1).view(len(codes), 7, -1)
    for expert, values in enumerate(weight.double().view(-1, 7, 150).clone()):
        covariance = inputs.covariances(range(expert, expert + 1))[0].double()
        inverse, expected = covariance.inverse(), torch.empty_like(values)
        for column in covariance.diag().argsort(descending=True, stable=True):
            scale = scales[expert, :, column]
            expected[:, column] = (values[:, column] / scale).round().clamp(-8, 7)
            miss = values[:, column] - expected[:, column] * scale
            row = inverse[column] / inverse[column, column]
            values -= miss[:, None] * row
            inverse = inverse - inverse[:, column, None] * row
        assert (codes[expert] != expected).float().mean() < 0.01


def test_random_tokens_find_the_columns_with_large_inputs(device):
    wide = model_of("llama", device).eval()
    for layer in wide.model.layers:
        layer.input_layernorm.weight[::16] *= 30
    name = "model.layers.0.self_attn.q_proj"
    weight = wide.get_submodule(name).weight
    default = quantized(wide).get_submodule(name).weight
    alone = dsops.quantize(weight, "int4", 32, search=True, scale_dtype=torch.bfloat16)
    assert (default - weight)[:, ::16].norm() < 0.7 * (dsops.dequantize(alone) - weight)[
        :, ::16
    ].norm()


def test_the_default_takes_four_and_a_half_bits_and_repeats(dtype):
    wide = model_of("llama", dtype=dtype)
    random_state = torch.get_rng_state()
    model = quantized(wide)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in model.modules())
    assert_same_weights(model, quantized(wide))
    q = model.model.layers[0].mlp.down_proj.quantized_weight()
    assert 8 * (q.data.nbytes + q.scale.nbytes) == 4.5 * q.shape.numel()
    assert torch.equal(q.scale.to(dtype).float(), q.scale.float())


def test_padding_and_labels_are_left_out():
    wide, batch = model_of("llama"), batch_of()
    sequences = [ids[mask.bool()] for ids, mask in zip(*list(batch.values())[:2], strict=True)]
    assert_same_weights(quantized(wide, calibration=batch), quantized(wide, calibration=sequences))


def test_a_model_whose_forward_another_library_has_wrapped():
    model = model_of("llama")
    model.forward = functools.partial(type(model).forward, model)
    assert_same_weights(quantized(model), quantized(model_of("llama")))


def test_an_encoder_and_a_decoder(capsys):
    config = transformers.T5Config(vocab_size=99, d_model=64, d_ff=64, num_layers=1, num_heads=2)
    ids = torch.randint(99, (2, 9))
    for calibration in (
        None,
        ids,
        {"input_ids": ids},
        {"input_ids": ids, "decoder_input_ids": ids},
    ):
        dsops.quantize_model(transformers.T5Model(config), calibration=calibration)
        assert "weights alone" not in capsys.readouterr().err


def test_a_layer_that_no_batch_reaches_is_reported(capsys):
    model = nn.Sequential(nn.Linear(32, 32), nn.Identity())
    model[1].spare = nn.Linear(32, 32)
    dsops.quantize_model(model, calibration=torch.randn(9, 32), skip=())
    assert "  *: calibrated\n  *.spare: from the weights alone" in capsys.readouterr().err


@pytest.mark.parametrize("calibration", [None, [torch.arange(9)]], ids=["default", "calibrated"])
def test_wide_weights_are_freed_block_by_block(calibration, monkeypatch):
    model = model_of("llama", num_hidden_layers=3)
    weights = [weakref.ref(layer.mlp.up_proj.weight) for layer in model.model.layers]
    visit, alive = blocks.BlockQuantizer._visit, []

    def counting_visit(*args, **kwargs):
        alive.append(sum(weight() is not None for weight in weights))
        return visit(*args, **kwargs)

    monkeypatch.setattr(blocks.BlockQuantizer, "_visit", counting_visit)
    gc.disable()
    try:
        dsops.quantize_model(model, calibration=calibration, progress=False)
    finally:
        gc.enable()
    assert alive == [3, 2, 1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_on_the_cpu_borrows_the_gpu_for_one_block_at_a_time():
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 48}
    model = model_of("llama", **sizes)
    quantized(model_of("llama"), calibration=batch_of())  # for the libraries' workspaces
    size, before = model.get_memory_footprint(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    dsops.quantize_model(model, calibration=batch_of(), progress=False)
    assert size / 48 < torch.cuda.max_memory_allocated() - before < size / 3
    assert all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("family", ["big_bird", "rwkv"])
def test_a_model_that_changes_itself_when_it_runs_is_left_as_it_was(family):
    wide = tiny_model(family)
    wide.config.rescale_every = 1
    with pytest.warns(UserWarning, match="did not run on random tokens"):
        model = quantized(wide, "int8")
    for module, original in zip(model.modules(), wide.modules(), strict=True):
        for setting in ("attention_type", "layers_are_rescaled"):
            assert getattr(module, setting, None) == getattr(original, setting, None)
    tokens = torch.arange(3, 20)[None]
    expected = wide(tokens).logits
    assert (model(tokens).logits - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "no batches"),
        ({"calibration": ["some text"]}, "has a str; expected tensors"),
        ({"calibration": [{"input_ids": [1, 2]}]}, "return_tensors"),
        ({"calibration": 5}, "is a int"),
        ({"calibration": [torch.arange(9), torch.tensor([9999])]}, "tokens from 9999"),
        ({"calibration": [torch.arange(9), torch.ones(1, 9)]}, "indices"),
        ({"calibration": [torch.arange(9)], "format": "fp8"}, "needs int8 or int4"),
        ({"device": "nowhere"}, "nowhere"),
    ],
)
def test_bad_calibration_changes_nothing(options, message):
    model = model_of("llama")
    with pytest.raises((TypeError, ValueError, IndexError, RuntimeError), match=message):
        dsops.quantize_model(model, progress=False, **options)
    assert_same_weights(model, model_of("llama"))
    assert model.training
    assert not any(isinstance(thread, lockstep._Forward) for thread in threading.enumerate())


def test_an_interrupted_call_can_be_continued(monkeypatch):
    model, visit = model_of("llama"), blocks.BlockQuantizer._visit

    def interrupted_visit(quantizer, name, *args, **kwargs):
        if name.endswith("1"):
            raise KeyboardInterrupt
        return visit(quantizer, name, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(blocks.BlockQuantizer, "_visit", interrupted_visit)
        dsops.quantize_model(model, calibration=batch_of(), progress=False)
    dsops.quantize_model(model, calibration=batch_of(), progress=False)
    assert_same_weights(model, quantized(model_of("llama"), calibration=batch_of()))


def test_hidden_states_and_router_logits_are_not_repeated_afterwards():
    asked = {"output_hidden_states": True, "output_router_logits": True}
    model = quantized(model_of("mixtral", num_local_experts=4, **asked))
    output = model(torch.arange(9)[None])
    assert (len(output.hidden_states), len(output.router_logits)) == (3, 2)


def test_a_model_that_reads_its_vision_towers_hidden_states():
    vision = transformers.CLIPVisionConfig(**SMALL, image_size=16, patch_size=8)
    text = transformers.LlamaConfig(**SMALL, vocab_size=99)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=98)
    wide = transformers.LlavaForConditionalGeneration(config).eval()
    tokens = torch.tensor([[1, 98, 98, 98, 98, 5, 6]])
    batch = {"input_ids": tokens, "pixel_values": torch.randn(1, 3, 16, 16)}
    actual, expected = (
        m(**batch).logits for m in (quantized(wide, "int8", calibration=batch), wide)
    )
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_a_decoder_with_a_smaller_vocabulary(capsys):
    encoder, decoder = (transformers.BertConfig(**SMALL, vocab_size=size) for size in (99, 20))
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    dsops.quantize_model(transformers.EncoderDecoderModel(config))
    assert "weights alone" not in capsys.readouterr().err


def test_a_model_with_two_towers(capsys):
    text, vision = SMALL | {"vocab_size": 99}, SMALL | {"image_size": 16, "patch_size": 8}
    wide = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    dsops.quantize_model(copy.deepcopy(wide))
    assert "text_model.encoder.layers.*.mlp.fc1 (2): by inputs" in capsys.readouterr().err
    batch = {"input_ids": torch.arange(9)[None], "pixel_values": torch.randn(1, 3, 16, 16)}
    dsops.quantize_model(wide, calibration=batch)
    assert "weights alone" not in capsys.readouterr().err


def test_rows_of_a_data_set_are_single_sequences():
    wide, batch = model_of("llama"), batch_of()
    rows = [{name: tensor[row] for name, tensor in batch.items()} for row in range(3)]
    assert_same_weights(quantized(wide, calibration=rows), quantized(wide, calibration=batch))


def test_inputs_that_require_a_gradient():
    wide = nn.Sequential(nn.Linear(32, 32))
    with torch.enable_grad():
        x = wide(torch.randn(9, 32))
    assert_same_weights(quantized(wide, calibration=x), quantized(wide, calibration=x.detach()))


def test_autocast_also_applies_between_the_blocks(device):
    wide = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))).to(device)
    x = torch.randn(9, 32, device=device)
    with torch.autocast(device):
        model = quantized(wide, "int8", calibration=x, skip=["1"])
    assert error(model, wide, x) < 0.02


def test_a_compiled_model():
    wide = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model, x = copy.deepcopy(wide), torch.randn(9, 32)
    dsops.quantize_model(torch.compile(model, backend="eager"), calibration=x, progress=False)
    assert_same_weights(model, quantized(wide, calibration=x))
