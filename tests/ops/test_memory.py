"""Kernels touch their own bytes only, wherever those lie."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dsops
from dsops._core import plans
from dsops._selftest import cases, check_fused, check_op, check_quantizer, is_float, models

GUARD = 64
QUANTIZERS = list(itertools.product(["int8", "int4"], [6, 16], [True, False], [True, False]))
QUANTIZERS += [("fp8", 6), ("fp8", 16, True, True)]


@pytest.fixture
def guarded_outputs(monkeypatch):
    """Puts each output between guard bytes, filled with NaN so that a missed element shows."""
    buffers, real = [], plans.allocate

    def allocate_with_guards(*args):
        plain = real(*args)
        size = plain.numel() * plain.element_size()
        buffer = torch.full((size + 2 * GUARD,), 0xFF, dtype=torch.uint8, device=plain.device)
        buffers.append(buffer)
        return buffer[GUARD:-GUARD].view(plain.dtype).view(plain.shape).detach()

    monkeypatch.setattr(plans, "allocate", allocate_with_guards)
    return buffers


def shifted(tensor, elements):
    """A contiguous copy that starts `elements` into an allocation, among NaNs."""
    filler = math.nan if is_float(tensor) else 1
    padded = tensor.new_full((tensor.numel() + elements + GUARD,), filler)
    return padded[elements : elements + tensor.numel()].view(tensor.shape).copy_(tensor)


def with_each_tensor_changed(args, change):
    for i, arg in enumerate(args):
        if isinstance(arg, torch.Tensor):
            yield (*args[:i], change(arg), *args[i + 1 :])


@pytest.mark.parametrize("width", [5, 8, 13, 24, 64, 77, 1031])
def test_nothing_is_written_outside_an_output(width, dtype, device, guarded_outputs):
    for case in cases((1, 3, 3, width), dtype, device).values():
        check_op(*case)
    for _, check in models.checks(width, dtype, device) if width >= 40 else ():
        check()
    for options in QUANTIZERS:
        check_quantizer(torch.randn(3, width, device=device).to(dtype), *options)
        x, other = torch.randn(2, 3, width, device=device).to(dtype)
        check_fused("swiglu_quantize", x, other, *options[:2])
        check_fused("add_rms_norm_quantize", x, other, x[0], 1e-6, *options[:2])
    assert len(guarded_outputs) > 50
    for buffer in guarded_outputs:
        assert (buffer[:GUARD] == 0xFF).all() and (buffer[-GUARD:] == 0xFF).all()


def reversed_leading(t):
    return t.permute(*reversed(range(t.dim() - 1)), -1)


CHANGES = {
    "unaligned by 1": lambda t: shifted(t, 1),
    "unaligned by 6": lambda t: shifted(t, 6),
    "strided": lambda t: torch.stack([t, torch.ones_like(t)], -1)[..., 0],
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "in wider rows": lambda t: torch.cat([t, t, t], -1)[..., t.shape[-1] : 2 * t.shape[-1]],
    "in odd rows": lambda t: torch.cat([t, t[..., :1]], -1)[..., :-1],
    "leading dimensions reversed": lambda t: reversed_leading(reversed_leading(t).contiguous()),
    "expanded": lambda t: t[:1].expand_as(t),
    "lazily negated": lambda t: torch._neg_view(t) if is_float(t) else t,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_each_argument_may_be_any_view(change, dtype, device):
    for name, args in cases((2, 2, 3, 64), dtype, device).values():
        for changed in with_each_tensor_changed(args, change):
            check_op(name, changed)
    for options in QUANTIZERS:
        check_quantizer(change(torch.randn(3, 64, device=device).to(dtype)), *options)
    x, other = torch.randn(2, 3, 64, device=device).to(dtype)
    for name, args in [("swiglu", (x, other)), ("add_rms_norm", (x, other, x[0], 1e-6))]:
        for changed in with_each_tensor_changed(args, change):
            check_fused(f"{name}_quantize", *changed, "int8", 16)


def as_if_mapped(t):
    """At an odd address, as a file whose header has an odd length gives it."""
    memory = bytearray(t.numel() * t.element_size() + 1)
    return torch.frombuffer(memory, dtype=t.dtype, offset=1).view(t.shape).copy_(t)


def test_each_argument_may_start_within_an_element(dtype):
    for name, args in cases((2, 2, 3, 64), dtype, "cpu").values():
        expected = getattr(dsops, name)(*args)  # which leaves a plan
        for changed in (
            with_each_tensor_changed(args, as_if_mapped) if "dropout" not in name else ()
        ):
            torch.testing.assert_close(getattr(dsops, name)(*changed), expected, rtol=0, atol=0)
    x, target = torch.randn(8, 64).to(dtype), torch.arange(8)
    for changed in with_each_tensor_changed((x, x.flip(0) / 8, target), as_if_mapped):
        models.check_linear_cross_entropy(*changed)
    parameters = [torch.nn.Parameter(t) for t in (x.clone(), as_if_mapped(x))]
    for p in parameters:
        p.grad = as_if_mapped(x)
    dsops.optim.AdamW(parameters, lr=0.1, stochastic_rounding=False).step()
    assert torch.equal(*parameters) and not torch.equal(parameters[0], x)


@st.composite
def views(draw, most_dims):
    """Makes a slice of every dimension of a larger tensor, with the leading ones in any order."""
    sizes = draw(st.lists(st.integers(1, 3), max_size=most_dims - 1))
    shape = (*sizes, draw(st.sampled_from([3, 8, 13, 24, 40])))

    def layout():
        order = draw(st.permutations(range(len(sizes))))
        margins = [*(draw(st.integers(0, 1)) for _ in sizes), draw(st.sampled_from([0, 1, 8]))]
        return [*order, len(sizes)], margins

    layouts = layout(), layout()

    def make(dtype, device):
        for order, margins in layouts:
            whole = torch.randn([shape[d] + margins[d] for d in order], device=device).to(dtype)
            whole = whole.permute([order.index(d) for d in range(len(shape))])
            yield whole[tuple(slice(margin, None) for margin in margins)]

    return make


def row_ops(x, other):
    y, total = dsops.add_layer_norm(x, other, None)
    quantized = [
        dsops.quantize(x.detach(), "int4", 8),
        dsops.swiglu_quantize(x.detach(), other.detach(), "fp8", 8),
        dsops.add_rms_norm_quantize(x.detach(), other.detach(), None, 0.1, "int8", 8)[0],
    ]
    results = [
        y,
        total,
        dsops.rms_norm(x, None),
        dsops.softmax(x, 0.5, other),
        dsops.geglu(x, other),
    ]
    gradients = torch.autograd.grad(results, (x, other), [other.detach()] * len(results))
    return [*results, *gradients, *map(dsops.dequantize, quantized)]


@given(make=views(most_dims=9))
def test_any_view_gives_what_its_copy_does(make, device):
    torch.manual_seed(0)
    x, other = (t.requires_grad_() for t in make(torch.float32, device))
    copies = (t.detach().contiguous().requires_grad_() for t in (x, other))
    torch.testing.assert_close(row_ops(x, other), row_ops(*copies), rtol=1e-4, atol=1e-4)


@given(make=views(most_dims=7))
def test_a_view_with_dense_rows_is_read_where_it_lies(make, device, monkeypatch):
    x, other = (t.requires_grad_() for t in make(torch.bfloat16, device))
    launches, real_invoke = [], plans.invoke

    def recording_invoke(kernel, gpu, addresses):
        launches.append(addresses)
        real_invoke(kernel, gpu, addresses)

    with monkeypatch.context() as patch:
        patch.setattr(plans, "invoke", recording_invoke)
        row_ops(x, other)
    assert len(launches) == 14
    # All but the three that dequantize.
    assert all({x.data_ptr(), other.data_ptr()} & set(addresses) for addresses in launches[:-3])


@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
def test_codes_may_be_unaligned(format, device):
    q = dsops.quantize(torch.randn(3, 256, device=device), format)
    expected = dsops.dequantize(q)
    q.data = shifted(q.data, 3)
    assert torch.equal(dsops.dequantize(q), expected)


def test_inputs_are_left_alone(device):
    for name, args in cases((1, 2, 3, 40), torch.float32, device).values():
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        before = [tensor.clone() for tensor in tensors]
        check_op(name, args)
        assert all(map(torch.equal, tensors, before))


def test_changing_a_saved_input_is_caught_by_autograd(device):
    x = torch.randn(2, 8, device=device, requires_grad=True).clone()
    y = dsops.rms_norm(x, None)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("part", [slice(0, 8), slice(8, 16), slice(1, 17, 2)], ids=str)
def test_freed_storage_is_refused(part, device):
    x, weight = torch.ones(2, 8, device=device), torch.ones(17, device=device)[part]
    dsops.rms_norm(x, weight)  # so that the next call is a repeat
    storage = weight.untyped_storage() if hasattr(weight, "untyped_storage") else weight.storage()
    storage.resize_(0)
    with pytest.raises(ValueError, match="storage has been freed"):
        dsops.rms_norm(x, weight)
