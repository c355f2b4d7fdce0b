"""Files that earlier releases wrote, named by their commit. They are never regenerated."""

import pickle
import re
from pathlib import Path

import pytest
import torch

import dsops
from dsops._selftest.compare import TOLERANCE


@pytest.fixture(params=["6a67a54", "9724d9b"])
def saved(request):
    return torch.load(Path(__file__).parent / "data" / f"saved_by_{request.param}.pt")


def test_quantized_tensors_give_the_values_that_they_gave(saved):
    assert [q.format for q, _ in saved["quantized"]] == ["int8", "int4", "fp8"]
    for q, expected in saved["quantized"]:
        assert torch.equal(dsops.dequantize(q), expected)


def test_adamw_resumes_with_the_step_that_the_release_took(saved):
    assert len(saved["adamw"]) >= 4
    for run in saved["adamw"]:
        parameter = run["parameter"]
        optimizer = dsops.optim.AdamW([parameter])
        optimizer.load_state_dict(run["state_dict"])
        for name, value in run["state_dict"]["state"][0].items():
            assert torch.equal(optimizer.state[parameter][name].double(), value.double())

        parameter.grad = run["next_grad"]
        optimizer.step()
        tolerance = TOLERANCE[parameter.dtype]
        torch.testing.assert_close(parameter, run["next_parameter"], rtol=tolerance, atol=1e-3)


def test_a_whole_pickled_model_is_still_quantized_and_patched():
    path = Path(__file__).parent / "data" / "whole_model_9724d9b.pt"
    saved = torch.load(path, weights_only=False)
    norm, layer = saved["model"]
    assert type(layer) is dsops.nn.QuantizedLinear
    assert type(norm) is not torch.nn.LayerNorm
    torch.testing.assert_close(saved["model"](saved["x"]), saved["y"])

    dsops.unpatch(saved["model"])
    assert type(norm) is torch.nn.LayerNorm


def test_a_new_pickle_names_a_quantized_layer_by_its_public_path():
    pickled = pickle.dumps(dsops.nn.QuantizedLinear(8, 2), protocol=2)
    assert re.findall(rb"dsops[\w.]*\n\w+", pickled) == [b"dsops.nn\nQuantizedLinear"]
