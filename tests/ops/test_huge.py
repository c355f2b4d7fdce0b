"""Tensors past 2^32 elements: the tail must come out as it does when computed alone."""

import pytest
import torch

import dsops
from dsops._ops import reference
from dsops._selftest import cases

pytestmark = pytest.mark.slow

LABELS = [label for label in cases((1, 1, 1, 4), torch.float32, "cpu") if "dropout" not in label]
widths = pytest.mark.parametrize("width", [1024, 1023])


@pytest.fixture(autouse=True)
def _enough_memory(device):
    if device == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 60 * 2**30:
            pytest.skip("needs 60 GiB of GPU memory")


def ending_in(tail):
    """More than 2^32 ones, then `tail`."""
    big = tail.new_ones((2**32 // tail.numel() + 2, *tail.shape[1:]))
    big[-1:] = tail
    return big


@widths
@pytest.mark.parametrize("label", LABELS)
def test_transformer_ops(label, width, device):
    name, (tail, *rest) = cases((1, 8, 4, width), torch.float16, device)[label]
    if device == "cpu" and (name.startswith("add_") or width == 1024):
        pytest.skip("on the CPU, one width and one output keep this within 18 GiB and minutes")

    def tail_of(x):
        x.requires_grad_(device == "cuda")
        others = [x.detach() if getattr(a, "shape", None) == tail.shape else a for a in rest]
        if name == "rotary_qk":  # k has q's batch
            others[0] = others[0].expand(len(x), -1, -1, -1)
        y = getattr(dsops, name)(x, *others)
        y = y[0] if isinstance(y, tuple) else y
        gradients = torch.autograd.grad(y, x, x.detach()) if x.requires_grad else ()
        return [result[-1:].detach().clone() for result in (y, *gradients)]

    torch.testing.assert_close(tail_of(ending_in(tail)), tail_of(tail), rtol=2e-3, atol=2e-3)


@widths
def test_dropout(width, device):
    tail = torch.randn(1, 4, width, device=device).half()
    x, seed = ending_in(tail), torch.tensor([99], device=device)
    y = torch.ops.dsops.bias_dropout_add(x, None, x, 0.5, seed)[-1:]
    blocks = torch.arange((x.numel() - tail.numel()) // 4, x.numel() // 4, device=device)
    kept = reference.philox(seed, blocks).view(tail.shape) >= 2**31
    torch.testing.assert_close(y, torch.where(kept, tail * 3, tail))


@pytest.mark.parametrize(("format", "shape"), [("int8", (1, 1024)), ("int4", (1, 1023))])
def test_quantizer(format, shape, device):
    tail = torch.randn(shape, device=device).half()
    q = dsops.quantize(ending_in(tail), format, symmetric=False)
    expected = dsops.dequantize(dsops.quantize(tail, format, symmetric=False))
    assert torch.equal(dsops.dequantize(q)[-1:], expected)


def test_one_row_past_2_32(device):
    tail = torch.randn(1, 128, device=device).half()
    q = dsops.quantize(ending_in(tail).flatten())
    assert torch.equal(dsops.dequantize(q)[-128:], dsops.dequantize(dsops.quantize(tail))[0])


@widths
def test_fused_quantizers(width, device):
    if device == "cpu":
        pytest.skip("needs more than 18 GiB")
    tail = torch.randn(1, width, device=device).half()
    x = ending_in(tail)
    for fused in (dsops.swiglu_quantize, lambda *a: dsops.add_rms_norm_quantize(*a, None)[0]):
        assert torch.equal(fused(x, x).data[-1:], fused(tail, tail).data)


def test_adamw(device):
    if device == "cpu":
        pytest.skip("needs more than 18 GiB")
    tail = torch.randn(1, 1023, device=device).bfloat16()
    parameters = [ending_in(tail), tail]
    for p in parameters:
        p.grad = p.clone()
    dsops.optim.AdamW(parameters, lr=0.5, stochastic_rounding=False).step()
    assert torch.equal(parameters[0][-1:], tail) and not torch.equal(tail, tail.grad)
