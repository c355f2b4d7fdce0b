"""Files that earlier releases wrote, named by their commit. They are never regenerated."""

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
