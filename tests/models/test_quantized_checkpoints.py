"""Saving and loading a quantized model of transformers."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from checkpoints import (
    MIXTURES,
    assert_identical,
    edit_tensors,
    output,
    quantized,
    quantized_modules,
    tiny,
)
from families import COMMON, assert_same, model_of
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import dsops
from dsops.nn import QuantizedLinear


def saved(folder, family="llama", **changed):
    model = quantized(model_of(family, **changed)).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"skip": ()}),  # the head too
        ("qwen2", {"format": "int8", "symmetric": False}),  # tied, with biases
        ("gpt2", {"format": "fp8", "group_size": 32}),  # Conv1D
        ("gemma2", {"symmetric": False, "skip": ["layers.0"]}),
    ],
)
def test_the_round_trip_and_a_second_one_in_shards(family, options, tmp_path):
    model = quantized(model_of(family), **options).eval()
    model.save_pretrained(tmp_path / "first")
    loaded, info = AutoModelForCausalLM.from_pretrained(
        tmp_path / "first", output_loading_info=True
    )
    assert not any(info.values())
    assert_identical(loaded, model)

    loaded.save_pretrained(tmp_path / "second", max_shard_size="4KB")
    assert len(list(tmp_path.glob("second/*.safetensors"))) > 5
    assert_identical(AutoModelForCausalLM.from_pretrained(tmp_path / "second"), model)
    configs = [json.loads(path.read_text()) for path in tmp_path.glob("*/config.json")]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]


@pytest.mark.parametrize("family", [*MIXTURES, "falcon"])
def test_modules_that_are_no_plain_linear_layers(family, tmp_path):
    model = quantized(tiny(family, torch.bfloat16), skip=["*.0.mlp"] if "qwen" in family else None)
    assert any(type(m) is not QuantizedLinear for m in quantized_modules(model).values())
    model.save_pretrained(tmp_path / "first", max_shard_size="20KB")
    loaded, info = AutoModelForCausalLM.from_pretrained(
        tmp_path / "first", output_loading_info=True
    )
    assert not any(info.values())
    assert_identical(loaded, model)
    loaded.save_pretrained(tmp_path / "second")
    wider = AutoModelForCausalLM.from_pretrained(tmp_path / "second", dtype=torch.float32)
    torch.testing.assert_close(wider.state_dict(), model.float().state_dict(), rtol=0, atol=0)


def test_experts_that_lack_their_layout_are_refused(tmp_path):
    quantized(tiny("gpt_oss")).save_pretrained(tmp_path)
    edit_tensors(tmp_path, {"model.layers.1.mlp.experts.down_proj.T.dsops_layout": None})
    with pytest.raises(ValueError, match=r"lacks .*down_proj.T.dsops_layout"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_each_layer_keeps_its_own_format(tmp_path):
    model = quantized(quantized(model_of("llama"), "int8", skip=["mlp"]), "int4", 32).eval()
    model.save_pretrained(tmp_path)
    assert_identical(AutoModelForCausalLM.from_pretrained(tmp_path), model)


def test_a_model_of_which_a_part_was_quantized(tmp_path):
    model = model_of("llama").eval()
    quantized(model.model.layers[1])
    model.save_pretrained(tmp_path)
    assert_identical(AutoModelForCausalLM.from_pretrained(tmp_path), model)


def test_a_layer_that_was_put_in_by_hand(tmp_path):
    model = model_of("llama").eval()
    head = QuantizedLinear.from_weight(dsops.quantize(model.lm_head.weight.detach()))
    model.lm_head = head.eval()
    model.save_pretrained(tmp_path)
    assert_identical(AutoModelForCausalLM.from_pretrained(tmp_path), model)


def test_a_wide_model_with_the_same_config_is_saved_as_a_wide_one(tmp_path):
    model = quantized(model_of("llama")).eval()
    type(model)(model.config).save_pretrained(tmp_path / "wide")
    assert "dsops" not in (tmp_path / "wide/config.json").read_text()
    model.save_pretrained(tmp_path)
    assert_identical(AutoModelForCausalLM.from_pretrained(tmp_path), model)


def test_weights_that_transformers_would_join_on_saving(tmp_path):
    config = transformers.AutoConfig.for_model("nomic_bert", **COMMON)
    model = quantized(transformers.AutoModel.from_config(config)).eval()
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    loaded.save_pretrained(tmp_path / "again")
    assert_identical(transformers.AutoModel.from_pretrained(tmp_path / "again"), model)


def test_any_dtype_and_another_class(dtype, device, tmp_path):
    model = saved(tmp_path, dtype=torch.bfloat16)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.bfloat16
    loaded = transformers.AutoModel.from_pretrained(tmp_path, dtype=dtype, device_map=device)
    expected = model.model.to(device, dtype)
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert_same([output(loaded)], [output(expected)], tolerance=0.03)  # `to` rounds the rotary


def test_a_device_map_that_offloads(device, tmp_path):
    model = saved(tmp_path, "qwen2").to(device)
    places = dict.fromkeys(["embed_tokens", "rotary_emb", "norm", "layers.0"], model.device.index)
    device_map = {f"model.{name}": "cpu" if at is None else at for name, at in places.items()}
    device_map |= {"lm_head": device_map["model.norm"], "model.layers.1": "disk"}
    options = {"device_map": device_map, "offload_folder": tmp_path / "offload"}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert loaded.model.layers[1].self_attn.q_proj.bias.is_meta
    assert torch.equal(output(loaded), output(model))
    assert torch.equal(output(loaded), output(model))  # after the hooks have offloaded again
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, **options, offload_buffers=True)
    assert torch.equal(output(loaded), output(model))


def test_loading_makes_no_wide_weight(tmp_path):
    saved(tmp_path)
    shapes = set()

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.is_floating_point() and not result.is_meta:
                shapes.add(tuple(result.shape))
            return result

    with Watcher():
        AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (8,) in shapes  # the rotary frequencies, so the watcher works
    assert not shapes & {(64, 64), (32, 64), (96, 64), (64, 96)}


def test_a_loaded_model_takes_a_new_head_and_an_adapter(tmp_path):
    saved(tmp_path)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)
    assert isinstance(model.model.layers[0].mlp.up_proj, QuantizedLinear)
    with pytest.raises(RuntimeError, match="frozen"):
        model.requires_grad_(True)
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    model = peft.get_peft_model(model.float(), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    base = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert torch.equal(output(loaded), output(model))


@pytest.mark.parametrize("part", ["weight.data", "weight.scale", "weight.dsops_layout", "bias"])
def test_a_checkpoint_that_lacks_a_part_is_refused(part, tmp_path):
    saved(tmp_path, "qwen2")
    edit_tensors(tmp_path, {f"model.layers.1.self_attn.q_proj.{part}": None})
    with pytest.raises(ValueError, match=f"lacks .*q_proj.{part}"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("changed", [{"intermediate_size": 32}, {"vocab_size": 300}])
def test_another_shape_is_refused(changed, tmp_path):
    saved(tmp_path)
    with pytest.raises((ValueError, RuntimeError), match=r"shape|mismatch"):
        AutoModelForCausalLM.from_pretrained(tmp_path, **changed)


def test_a_folder_whose_config_does_not_name_dsops(tmp_path):
    model = saved(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_identical(AutoModelForCausalLM.from_pretrained(tmp_path), model)
    _, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]


def test_a_later_version_is_refused(tmp_path):
    config = saved(tmp_path).config
    config.quantization_config["dsops"]["version"] = 2
    with pytest.raises(ValueError, match=r"version 2.*Upgrade dsops"):
        AutoModelForCausalLM.from_pretrained(tmp_path, config=config)


def test_a_model_with_two_quantizers_is_refused(tmp_path):
    model = model_of("llama")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    quantized(model).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="mxfp4 and by dsops"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def run_python(program, *args):
    return subprocess.run(
        [sys.executable, "-c", program, *args], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def test_loading_raises_until_dsops_is_imported(tmp_path):
    saved(tmp_path)
    program = """if True:
        import sys, transformers
        load = transformers.LlamaForCausalLM.from_pretrained
        try:
            load(sys.argv[1], ignore_mismatched_sizes=True)
        except ValueError as error:
            print(error)
        import dsops
        print(load(sys.argv[1]).model.layers[0].mlp.up_proj)
    """
    refusal, layer = run_python(program, tmp_path).splitlines()
    assert "quant_method" in refusal and layer.startswith("QuantizedLinear")


def test_dsops_may_be_imported_first_and_imports_no_transformers(tmp_path):
    saved(tmp_path)
    program = """if True:
        import sys, dsops
        assert "transformers" not in sys.modules
        from transformers import LlamaForCausalLM
        print(LlamaForCausalLM.from_pretrained(sys.argv[1]).model.layers[0].mlp.up_proj)
    """
    assert run_python(program, tmp_path).startswith("QuantizedLinear")


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text", "gpt2"])
def test_loading_on_the_meta_device(family, device, tmp_path):
    model = quantized(model_of(family, device)).eval()
    safetensors.torch.save_model(model, tmp_path / "model")
    with torch.device("meta"):
        fresh = quantized(AutoModelForCausalLM.from_config(model.config))
    fresh.load_state_dict(safetensors.torch.load_file(tmp_path / "model", device), assign=True)
    assert not any(buffer.is_meta for buffer in fresh.buffers())
    assert len(list(fresh.parameters())) == len(list(model.parameters()))  # still tied
    assert not fresh.training
    assert_same([output(fresh)], [output(model)], tolerance=1e-5)


def test_load_model_turns_dropout_off_unless_training_was_asked_for(tmp_path):
    model = quantized(model_of("gpt2", resid_pdrop=0.5)).eval()
    safetensors.torch.save_model(model, tmp_path / "model")
    fresh = quantized(AutoModelForCausalLM.from_config(model.config))
    resumed = copy.deepcopy(fresh).train()
    for target in (fresh, resumed):
        safetensors.torch.load_model(target, tmp_path / "model")
    assert_identical(fresh, model)
    assert all(module.training for module in resumed.modules())


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_classifier_that_an_earlier_release_saved_with_a_quantized_head(family):
    path = Path(__file__).parents[1] / "ops/data" / f"{family}_classifier_9724d9b.safetensors"
    stored = {k: json.loads(v) for k, v in safetensors.safe_open(path, "pt").metadata().items()}
    config = transformers.AutoConfig.for_model(**stored["config"])
    fresh = quantized(AutoModelForSequenceClassification.from_config(config))
    safetensors.torch.load_model(fresh, path)
    assert_same([output(fresh)], [torch.tensor(stored["logits"])], tolerance=1e-5)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_a_model_that_an_earlier_release_quantized_with_its_defaults(family):
    """Those were groups of 128 and fp32 scales, with quantized routers and wide experts."""
    path = Path(__file__).parents[1] / "ops/data" / f"{family}_9724d9b.safetensors"
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 2}
    wide = AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    if any(name.endswith("experts.down_proj") for name in wide.state_dict()):
        pytest.skip("this transformers has other names for Granite's experts")
    fresh = quantized(wide)
    safetensors.torch.load_model(fresh, path)
    expected = json.loads(safetensors.safe_open(path, "pt").metadata()["last_logits"])
    assert_same([output(fresh)[0, -1]], [torch.tensor(expected)], tolerance=1e-5)
    assert fresh.model.layers[0].self_attn.q_proj.group_size == 128
