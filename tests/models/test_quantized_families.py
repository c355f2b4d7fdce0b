"""Every causal language model in transformers, made small."""

import copy
import warnings

import pytest
import torch
from families import dequantized_twin
from tiny_configs import FAMILIES, VOCABULARY, tiny_model

import dsops
from dsops._quant.layer_choice import choose_weights

# One for each way in which a weight is held or used. The others are slow tests.
QUICK = ("dbrx", "falcon", "gpt_oss", "granitemoe", "llama4_text", "mamba", "nemotron_h")
TOKENS = torch.randint(3, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))


def logits(model):
    torch.manual_seed(0)  # Reformer hashes at random
    return model(TOKENS).logits


def generated(model):
    torch.manual_seed(0)
    return model.generate(TOKENS, max_new_tokens=3, do_sample=False)


def distance(actual, expected):
    """The median, as a near tie in a router may send a token to another expert."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def quantized(wide, *args, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the model did not run")
        return dsops.quantize_model(copy.deepcopy(wide), *args, progress=False, **options)


@pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
)
@torch.no_grad()
def test_it_quantizes_saves_loads_and_generates(family, tmp_path):
    try:
        wide = tiny_model(family)
        exact = logits(wide)  # BigBird and RWKV change themselves on this first call
        generated(wide)
    except Exception as error:
        if family in QUICK:
            raise
        pytest.skip(f"the wide model cannot be built small or run: {error}")

    in_int8 = quantized(wide, "int8")
    assert distance(logits(in_int8), exact) < 0.05
    calibrated = quantized(wide, "int8", calibration=[TOKENS, TOKENS[:1, :7]])
    assert distance(logits(calibrated), exact) < 0.05

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model = quantized(wide)
    assert 2 * model.num_parameters() < wide.num_parameters() or any(
        "was not quantized" in str(w.message) for w in said
    )
    twin = dequantized_twin(model, wide)
    assert distance(logits(model), logits(twin)) < 1e-3
    assert torch.equal(generated(model), generated(twin))

    with torch.device("meta"):
        on_meta = type(wide)(wide.config)
    on_meta.tie_weights()
    assert choose_weights(on_meta, None).targets == choose_weights(wide, None).targets

    model.save_pretrained(tmp_path)
    loaded = type(wide).from_pretrained(tmp_path)
    assert torch.equal(logits(loaded), logits(model))
