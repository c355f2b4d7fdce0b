"""Writing and reading compressed-tensors. Some of these tests need that library."""

import json
import subprocess
import sys
import warnings

import peft
import pytest
import safetensors.torch
import torch
import transformers
from checkpoints import (
    TOKENS,
    edit_config,
    edit_tensors,
    output,
    quantized,
    quantized_modules,
    tiny,
)
from families import assert_same

import dsops

LOADS_PACKED_EXPERTS = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 17)
# By name: the family, changes to its config, the options of each quantize_model, and the warning.
CASES = {
    "default": ("llama", {}, [{}], None),
    "head": ("llama", {}, [{"skip": (), "symmetric": False, "group_size": 32}], None),
    "tied": ("qwen2", {}, [{"format": "int8", "symmetric": False, "group_size": 1024}], None),
    "split-groups": ("llama", {}, [{"group_size": 64}], None),
    "mixed": ("llama", {}, [{"format": "int8", "skip": ["mlp", "lm_head"]}, {}], None),
    "subclass": ("falcon", {}, [{}], None),
    "odd-width": ("llama", {"intermediate_size": 100}, [{}], "down_proj .a width of 100"),
    "unlike": ("llama", {}, [{"skip": ["q_proj", "lm_head"]}], "vLLM cannot load"),
    "granite": ("granitemoe", {}, [{}], "keep in one tensor"),
    "gpt-oss": ("gpt_oss", {}, [{}], "keep in one tensor"),
    "llama4": ("llama4_text", {}, [{}], None),
    "mixtral": ("mixtral", {}, [{}], "transformers 5.17"),
    "qwen3-moe": (
        "qwen3_moe",
        {},
        [{"format": "int8", "skip": ["experts", "lm_head"]}, {}],
        "5.17",
    ),
}


def exported(case, folder, device="cpu", dtype=torch.float32):
    family, changes, steps, warning = CASES[case]
    model = tiny(family, dtype, **changes).to(device)
    for options in steps:
        quantized(model, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        if warning is None:
            dsops.save_compressed_tensors(model, folder)
        else:
            with pytest.warns(UserWarning, match=warning):
                dsops.save_compressed_tensors(model, folder)
    return model


def config_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("case", CASES)
def test_the_round_trip_keeps_every_value(case, device, tmp_path):
    model = exported(case, tmp_path, device, torch.bfloat16)
    assert "dsops" not in (tmp_path / "config.json").read_text()
    assert "dsops" in model.config.quantization_config
    loaded, info = dsops.load_quantized(tmp_path, device_map=device, output_loading_info=True)
    assert not any(info.values())
    for module_name, module in quantized_modules(model).items():
        for name in module._layouts:
            weight = getattr(loaded.get_submodule(module_name), name)
            assert torch.equal(weight, getattr(module, name))
    # In bf16, a near tie in a router can send a token to another expert.
    assert_same([output(loaded.float())], [output(model.float())], tolerance=0.01)


def test_the_names_are_those_that_vllm_looks_for(tmp_path):
    exported("mixtral", tmp_path / "first")
    dsops.load_quantized(tmp_path / "first").save_pretrained(tmp_path / "own")
    with pytest.warns(UserWarning, match="5.17"):
        dsops.save_compressed_tensors(dsops.load_quantized(tmp_path / "own"), tmp_path / "second")
    first, second = (
        safetensors.torch.load_file(tmp_path / name / "model.safetensors")
        for name in ("first", "second")
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["model.layers.1.block_sparse_moe.experts.3.w3.weight_packed"].shape == (96, 8)
    config = config_in(tmp_path / "second")
    assert config["config_groups"]["group_0"]["targets"] == ["Linear"]
    assert {"lm_head", "model.layers.1.block_sparse_moe.gate"} <= set(config["ignore"])


def test_scales_that_the_models_dtype_cannot_hold_get_a_warning(tmp_path):
    model = quantized(tiny("llama", torch.bfloat16), group_size=32, search=False)
    with pytest.warns(UserWarning, match="are rounded"):
        dsops.save_compressed_tensors(model, tmp_path)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"format": "fp8"}, "fp8"),
        ("llama", {"symmetric": False, "search": False}, "no whole zero points"),
        ("gpt2", {}, "none of the quantized weights.*Conv1D"),
        ("mixtral", {"symmetric": False}, "experts .* are asymmetric"),
        ("mixtral", {"skip": ["layers.0"]}, "experts in 'model.layers.0.* are not quantized"),
    ],
)
def test_what_cannot_be_written_is_refused(family, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        dsops.save_compressed_tensors(quantized(tiny(family), **options), tmp_path / "new")
    assert not any(tmp_path.iterdir())


def test_a_wide_model_and_an_adapter_are_refused(tmp_path):
    model = tiny("llama")
    with pytest.raises(ValueError, match="no quantized weight"):
        dsops.save_compressed_tensors(model, tmp_path)
    with_adapter = peft.get_peft_model(quantized(model), peft.LoraConfig())
    for either in (with_adapter, model):
        with pytest.raises((TypeError, ValueError), match="adapter"):
            dsops.save_compressed_tensors(either, tmp_path)


def test_nothing_is_overwritten_or_left_half_written(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    model = exported("default", tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match=r"config\.json"):
        dsops.save_compressed_tensors(model, tmp_path)
    model.generation_config.temperature = 0.5  # is refused, after config.json has been written
    with pytest.raises(ValueError, match="temperature"):
        dsops.save_compressed_tensors(model, tmp_path / "new")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_what_cannot_be_read_is_refused(tmp_path):
    exported("head", tmp_path)
    config = config_in(tmp_path)
    group = config["config_groups"]["group_0"]

    def with_group(**changes):
        return {"config_groups": {"group_0": group | changes}}

    refusals = {
        "KV cache": {"kv_cache_scheme": {"num_bits": 8}},
        "transforms": {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
        "sparsity": {"sparsity_config": {"format": "sparse-24-bitmask"}},
        "activations": with_group(input_activations={"num_bits": 8}),
        "marlin-24": with_group(format="marlin-24"),
        "2 bits": with_group(weights=group["weights"] | {"num_bits": 2}),
        "'float'": with_group(weights=group["weights"] | {"type": "float"}),
    }
    for message, changes in refusals.items():
        edit_config(tmp_path, quantization_config=config | changes)
        with pytest.raises(ValueError, match=message):
            dsops.load_quantized(tmp_path)
    edit_config(tmp_path, quantization_config=config)
    edit_tensors(tmp_path, {"lm_head.weight_zero_point": None})
    with pytest.raises(ValueError, match=r"lacks 'lm_head\.weight_zero_point'"):
        dsops.load_quantized(tmp_path)
    edit_tensors(tmp_path, {"lm_head.weight_g_idx": torch.arange(64) % 2})
    with pytest.raises(ValueError, match="actorder"):
        dsops.load_quantized(tmp_path)


_WITHOUT_DSOPS = """if True:
    import json, sys, torch, transformers
    sys.modules["dsops"] = None
    tokens = torch.tensor(json.loads(sys.argv[1]))
    for folder in sys.argv[2:]:
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True
        )
        assert not info["missing_keys"] and not info["unexpected_keys"], (folder, info)
        with torch.no_grad():
            torch.save(model(tokens).logits, folder + "/logits.pt")
"""


def logits_without_dsops(folders):
    command = [sys.executable, "-c", _WITHOUT_DSOPS, json.dumps(TOKENS.tolist()), *folders]
    subprocess.run(command, check=True)
    return [torch.load(folder / "logits.pt") for folder in folders]


@pytest.mark.long
def test_transformers_loads_what_we_write_without_dsops(tmp_path):
    pytest.importorskip("compressed_tensors")
    left_out = ["subclass"]  # Falcon's initializer fails on any packed layer
    if not LOADS_PACKED_EXPERTS:
        left_out += ["mixtral", "qwen3-moe"]
    cases = [case for case in CASES if case not in left_out]
    ours = [output(exported(case, tmp_path / case)) for case in cases]
    assert_same(ours, logits_without_dsops([tmp_path / case for case in cases]), tolerance=1e-5)


def compress_with_library(model, folder, **weights):
    """Saves the model as the library does, and leaves it with the values that the library reads."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = quantization.QuantizationArgs(**weights)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.detach().unflatten(1, (layer.weight_scale.shape[1], -1))
            scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
            layer.weight_scale.data.copy_(scale)
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.data.copy_(zero_point)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("groups", [{"group_size": 32}, {"strategy": "channel"}])
def test_we_load_what_the_library_writes(bits, symmetric, groups, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = tiny("qwen2", torch.bfloat16)
    compress_with_library(model, tmp_path, num_bits=bits, symmetric=symmetric, **groups)
    loaded = dsops.load_quantized(tmp_path)
    assert len(quantized_modules(loaded)) == 14
    for name, layer in quantized_modules(loaded).items():
        assert torch.equal(layer.weight, model.get_submodule(name).weight)
    assert_same([output(loaded)], [output(model)], tolerance=0.03)


@pytest.mark.slow
def test_a_real_model_in_both_directions(tmp_path):
    pytest.importorskip("compressed_tensors")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = dsops.load_quantized(name, dtype=torch.float32)
    dsops.save_compressed_tensors(model, tmp_path / "ours")
    wide = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    compress_with_library(wide, tmp_path / "theirs", num_bits=4, group_size=64, symmetric=False)
    ours = [output(model), output(dsops.load_quantized(tmp_path / "theirs"))]
    theirs = logits_without_dsops([tmp_path / "ours", tmp_path / "theirs"])
    assert_same(ours, theirs, tolerance=1e-5)
