"""Quantizing a checkpoint while it is loaded."""

import math
import weakref

import pytest
import torch
import transformers
from checkpoints import MIXTURES, assert_identical, edit_tensors, quantized, tiny
from families import COMMON
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import dsops
from dsops._quant.transformers.wide_loader import WideLoader

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"skip": ()}),
        ("qwen2", {"format": "int8", "symmetric": False, "skip": ()}),  # tied, with biases
        ("gpt2", {"format": "fp8", "group_size": 32}),
        ("falcon", {}),
        *((family, {}) for family in MIXTURES),
    ],
)
def test_the_result_and_the_summary_are_quantize_models(family, options, device, tmp_path, capsys):
    tiny(family).save_pretrained(tmp_path / "wide", max_shard_size="100KB")
    placement = {"device_map": device, "dtype": torch.bfloat16}
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "wide", **placement)
    dsops.quantize_model(model, **options)
    summary = capsys.readouterr().err.rpartition("Quantized to")[2]
    loaded, info = dsops.load_quantized(
        tmp_path / "wide", **options, **placement, output_loading_info=True
    )
    assert "Size:" in summary and capsys.readouterr().err.endswith(summary)
    assert not any(info.values())
    assert_identical(loaded, model)

    loaded.save_pretrained(tmp_path / "saved")
    assert_identical(dsops.load_quantized(tmp_path / "saved", device_map=device), model)


def test_no_two_wide_weights_are_in_memory_at_once(tmp_path, monkeypatch):
    tiny("llama").save_pretrained(tmp_path)
    weights, read = [], WideLoader.read

    def watched_read(*args):
        assert not any(weight() is not None for weight in weights)
        weight = read(*args)
        weights.append(weakref.ref(weight))
        return weight

    monkeypatch.setattr(WideLoader, "read", watched_read)
    dsops.load_quantized(tmp_path, dtype=torch.bfloat16, progress=False)
    assert len(weights) == 2 * 14


def test_another_class_and_changes_to_the_config(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "inner")
    options = {"num_labels": 3, "subfolder": "inner", "attn_implementation": "eager"}
    torch.manual_seed(0)
    model = quantized(AutoModelForSequenceClassification.from_pretrained(tmp_path, **options))
    for model_class in (AutoModelForSequenceClassification, type(model)):
        loaded = dsops.load_quantized(tmp_path, model_class=model_class, progress=False, **options)
        assert loaded.score.weight.shape == (3, 64)
        assert loaded.config._attn_implementation == "eager"
        assert_identical(loaded.model, model.model)


def test_layers_that_transformers_keeps_in_fp32(tmp_path):
    config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=64, num_layers=1)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    model = quantized(transformers.T5EncoderModel.from_pretrained(tmp_path, dtype=torch.float16))
    loaded = dsops.load_quantized(
        tmp_path, model_class=type(model), dtype=torch.float16, progress=False
    )
    assert loaded.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert_identical(loaded, model)


def test_weights_that_transformers_splits(tmp_path):
    config = transformers.AutoConfig.for_model("nomic_bert", **COMMON)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    options = {"model_class": transformers.AutoModel, "progress": False}
    model = quantized(transformers.AutoModel.from_pretrained(tmp_path))
    assert_identical(dsops.load_quantized(tmp_path, **options), model)
    with pytest.raises(ValueError, match=r"k_proj.* are one tensor"):
        dsops.load_quantized(tmp_path, skip=["k_proj"], **options)


@pytest.mark.filterwarnings("ignore:the model did not run")
@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (torch.full((96, 64), math.nan), "a NaN"),
        (torch.zeros(96, 32), r"shape \[96, 32\]"),
        (torch.zeros(96, 64, dtype=torch.int8), "torch.int8"),
    ],
)
def test_a_bad_weight_is_refused(weight, message, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    edit_tensors(tmp_path, {UP: weight})
    with pytest.raises((TypeError, ValueError), match=message):
        dsops.load_quantized(tmp_path, progress=False)


def test_a_missing_weight_stays_wide_and_is_reported(tmp_path, capsys):
    tiny("llama").save_pretrained(tmp_path)
    edit_tensors(tmp_path, {UP: None})
    _, info = dsops.load_quantized(tmp_path, output_loading_info=True)
    assert set(info["missing_keys"]) == {UP}
    assert "up_proj: not in the checkpoint" in capsys.readouterr().err


def test_offloading_is_refused(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    device_map = {"model": "cpu", "lm_head": "disk"}
    with pytest.raises(ValueError, match="offloads"):
        dsops.load_quantized(tmp_path, device_map=device_map, offload_folder=tmp_path / "offload")


@pytest.mark.parametrize(
    "option",
    [{"format": "int4"}, {"group_size": 32}, {"symmetric": False}, {"search": True}, {"skip": ()}],
)
def test_an_option_that_would_be_ignored_is_refused(option, tmp_path):
    quantized(tiny("llama"), "int8", search=False).save_pretrained(tmp_path)
    with pytest.raises(
        ValueError, match=f"already quantized, by dsops, so leave out {min(option)}"
    ):
        dsops.load_quantized(tmp_path, **option)
