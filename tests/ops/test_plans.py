"""A repeated call skips its checks, and must still behave like the first."""

import pytest
import torch

import dsops
from dsops._core import checks, plans
from dsops._core.registry import OPS
from dsops._selftest import cases, check_fused, check_op, check_quantizer


def test_repeats_on_new_data_are_right_and_run_no_check(dtype, device, monkeypatch):
    def round_of_calls():
        for case in cases((2, 3, 4, 24), dtype, device).values():
            check_op(*case)

    round_of_calls()
    monkeypatch.setattr(checks, "first_input", None)
    round_of_calls()


def test_repeated_quantizers(device):
    for _ in range(2):
        x, other = torch.randn(2, 3, 40, device=device)
        check_quantizer(x, "int4", 8, False, True)
        check_fused("add_rms_norm_quantize", x, other, x[0], 0.1, "fp8", 8)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_repeat_reads_its_own_mask(mode, device):
    with mode():
        for _ in range(2):
            x, mask = torch.randn(2, 3, 11 + len(mode.__name__), device=device)
            torch.testing.assert_close(dsops.softmax(x, 1.0, mask), (x + mask).softmax(-1))


def test_a_first_call_with_one_tensor_twice(device):
    x, other = torch.randn(2, 5, 31, device=device)
    dsops.swiglu(x, x)
    torch.testing.assert_close(dsops.swiglu(x, other), torch.nn.functional.silu(x) * other)


def test_a_repeat_notices_strides_gradients_and_freed_storage(device):
    x, weight = torch.randn(9, 9, device=device), torch.ones(9, device=device)
    for _ in range(2):
        y = dsops.rms_norm(x, weight)
    assert y.data_ptr() != dsops.rms_norm(x, weight).data_ptr()
    assert torch.equal(dsops.rms_norm(x.T.contiguous().T, weight), y)
    assert torch.equal(dsops.rms_norm(torch._neg_view(x), weight), -y)
    assert dsops.rms_norm(x, weight.clone().requires_grad_()).requires_grad
    with pytest.raises(TypeError, match=r"^weight "):
        dsops.rms_norm(x, weight.half())
    storage = weight.untyped_storage() if hasattr(weight, "untyped_storage") else weight.storage()
    storage.resize_(0)
    with pytest.raises(ValueError, match="freed"):
        dsops.rms_norm(x, weight)


def test_only_so_many_plans_are_kept():
    cache, x = {}, torch.ones(4)
    for scale in range(plans.MAX_PLANS + 5):
        plans.run(OPS["softmax"], cache, (x, float(scale), None, False, False))
    assert len(cache) == 5
