"""Checkpoints in GPTQ's and AWQ's formats, made of layers that those libraries packed."""

import packers
import pytest
import safetensors.torch
import torch
from checkpoints import edit_config, edit_tensors, output, quantized_modules, tiny
from families import assert_same
from transformers import AutoModelForCausalLM

import dsops
from dsops._quant.experts import RoutedExperts

MOE = "model.layers.0.block_sparse_moe"
K_PROJ = "model.layers.0.self_attn.k_proj"
# The number of the packed layer that each of these gets.
PLACES = {K_PROJ: 0, "model.layers.0.self_attn.v_proj": 1}
for expert in range(4):
    PLACES |= {f"{MOE}.experts.{expert}.w1": expert % 2, f"{MOE}.experts.{expert}.w2": 2}
    PLACES |= {f"{MOE}.experts.{expert}.w3": expert // 2}


def stored_layers(case):
    tensors = safetensors.torch.load_file(packers.FIXTURE)
    return {key.partition("/")[2]: t for key, t in tensors.items() if key.startswith(f"{case}/")}


def write(folder, case, layers=None, **config):
    """Saves a packed Mixtral, and returns the wide one with the values that the library reads."""
    layers = layers or stored_layers(case)
    tiny("mixtral", torch.float16, intermediate_size=32, num_hidden_layers=1).save_pretrained(
        folder
    )
    tensors = {
        f"{place}.{key.partition('.')[2]}": tensor
        for place, number in PLACES.items()
        for key, tensor in layers.items()
        if key.startswith(f"{number}.")
    }
    wide_keys = [f"{place}.weight" for place in PLACES]
    edit_tensors(folder, {key: tensors[key] for key in wide_keys})
    wide = AutoModelForCausalLM.from_pretrained(folder)
    edit_tensors(folder, tensors | dict.fromkeys(wide_keys))
    edit_config(folder, quantization_config=packers.CASES[case] | config)
    return wide


def assert_loads_as(folder, wide, device="cpu"):
    model, info = dsops.load_quantized(folder, device_map=device, output_loading_info=True)
    assert not any(info.values())
    modules = quantized_modules(model)
    assert len(modules) == 3 and isinstance(model.model.layers[0].mlp.experts, RoutedExperts)
    for module_name, module in modules.items():
        for name in module._layouts:
            expected = wide.get_parameter(f"{module_name}.{name}")
            assert torch.equal(getattr(module, name).cpu(), expected)
    assert_same([output(model).cpu()], [output(wide)], tolerance=0.01)
    return model


@pytest.mark.parametrize("case", packers.CASES)
def test_the_values_are_the_librarys(case, device, tmp_path):
    model = assert_loads_as(tmp_path, write(tmp_path, case), device)
    is_symmetric = model.model.layers[0].self_attn.k_proj.weight.offset is None
    assert is_symmetric == packers.CASES[case].get("sym", False)

    model.save_pretrained(tmp_path / "own")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "own", device_map=device)
    assert torch.equal(output(loaded), output(model))


@pytest.mark.slow
@pytest.mark.parametrize("case", packers.CASES)
def test_with_the_library_itself(case, tmp_path):
    if not packers.is_installed(packers.CASES[case]):
        pytest.skip("needs `pip install --no-deps auto-gptq autoawq`")
    layers = packers.packed_layers(packers.CASES[case])
    assert_loads_as(tmp_path, write(tmp_path, case, layers))


def test_version_2_of_gptq_stores_the_zero_points_themselves(tmp_path):
    layers = stored_layers("gptq-int4-zero-points")
    layers |= {key: t + 0x11111111 for key, t in layers.items() if key.endswith("qzeros")}
    wide = write(tmp_path, "gptq-int4-zero-points", layers, checkpoint_format="gptq_v2")
    assert_loads_as(tmp_path, wide)


def test_desc_act_with_groups_in_order_and_a_bias_of_zeros(tmp_path):
    wide = write(tmp_path, "gptq-int4", desc_act=True)
    edit_tensors(tmp_path, {f"{K_PROJ}.bias": torch.zeros(32)})
    assert_loads_as(tmp_path, wide)


def test_a_layer_with_other_bits_than_the_config(tmp_path):
    layers = stored_layers("gptq-int4")
    layers |= {key: t for key, t in stored_layers("gptq-int8-rows").items() if key[0] == "2"}
    wide = write(tmp_path, "gptq-int4", layers, dynamic={r".*\.w2": {"bits": 8, "group_size": -1}})
    assert_loads_as(tmp_path, wide)


def test_a_zero_point_that_overflows_gets_a_warning(tmp_path):
    write(tmp_path, "gptq-int4-zero-points")
    edit_tensors(tmp_path, {f"{K_PROJ}.qzeros": torch.full((2, 4), -1, dtype=torch.int32)})
    with pytest.warns(UserWarning, match="overflow"):
        dsops.load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("case", "config", "tensors", "message"),
    [
        ("gptq-int4", {"bits": 3}, {}, "3 bits"),
        ("gptq-int4", {"bits": 8}, {}, "unknown packing"),
        ("gptq-int4", {"checkpoint_format": "marlin"}, {}, "marlin"),
        ("gptq-int4", {"quant_method": "bitsandbytes"}, {}, "bitsandbytes"),
        ("gptq-int4", {}, {f"{K_PROJ}.g_idx": torch.arange(64) % 2}, "desc_act.*k_proj.g_idx"),
        ("gptq-int4", {"desc_act": True}, {f"{K_PROJ}.g_idx": None}, "lacks .*k_proj.g_idx"),
        ("gptq-int4", {}, {f"{K_PROJ}.bias": torch.ones(32)}, "k_proj.bias"),
        ("awq", {"version": "gemv"}, {}, "gemv"),
        ("awq", {}, {f"{K_PROJ}.qzeros": None}, "lacks .*k_proj.qzeros"),
        ("awq", {}, {"model.layers.0.mlp.act.scales": torch.ones(32)}, "activations"),
        ("awq", {}, {f"{MOE}.experts.4.w2.weight": torch.ones(64, 32)}, "wide and other parts"),
    ],
)
def test_what_cannot_be_represented_is_refused(case, config, tensors, message, tmp_path):
    write(tmp_path, case, **config)
    edit_tensors(tmp_path, tensors)
    with pytest.raises(ValueError, match=message):
        dsops.load_quantized(tmp_path)


def test_options_another_config_and_no_config_are_refused(tmp_path):
    write(tmp_path, "awq")
    with pytest.raises(ValueError, match="by AWQ, so leave out format, skip"):
        dsops.load_quantized(tmp_path, "int8", skip=["mlp"])
    with pytest.raises(ValueError, match=r"shape \[4, 64, 64\]"):
        dsops.load_quantized(tmp_path, num_local_experts=8)
    edit_config(tmp_path, quantization_config=None)
    with pytest.raises(ValueError, match="has no quantization_config"):
        dsops.load_quantized(tmp_path)
