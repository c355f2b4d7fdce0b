import copy
import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dsops
from dsops._selftest import check_adamw

HALF_DTYPES = [torch.bfloat16, torch.float16]
LOUD = {"lr": 0.3, "weight_decay": 0.5}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"amsgrad": True, "betas": (0.5, 0.5)},
        {"maximize": True, "eps": 0.1},
        {"betas": (0.0, 0.0)},
    ],
    ids=str,
)
def test_follows_torch(options, dtype, device):
    shapes = [(), (1,), (0, 3), (7,), (33, 65), (4096,), (100_003,)]
    check_adamw([torch.randn(s, device=device).to(dtype) for s in shapes], **LOUD, **options)


@given(sizes=st.lists(st.integers(0, 3000), min_size=1, max_size=12), shift=st.integers(0, 4))
def test_any_sizes_leave_their_neighbours_alone(sizes, shift, device):
    torch.manual_seed(0)
    flat = torch.randn(sum(sizes) + shift * len(sizes), device=device)
    pieces = flat.split([n for size in sizes for n in (shift, size)])
    gaps = torch.cat(pieces[::2])
    check_adamw([piece.detach() for piece in pieces[1::2]], 2, **LOUD)
    assert torch.equal(torch.cat(pieces[::2]), gaps)


def test_hundreds_of_tensors_of_mixed_dtypes_and_devices(device):
    kinds = [(torch.float32, device), (torch.bfloat16, device), (torch.float32, "cpu")]
    check_adamw([torch.randn(n * 7).to(*kinds[n % 3][::-1]) for n in range(400)], **LOUD)


@pytest.mark.parametrize("second", [slice(None), slice(70_000, None), slice(5, None, 3)], ids=str)
def test_parameters_that_share_memory_take_turns(second, device):
    start, results = torch.randn(300_000, device=device), []
    for library, options in ((dsops, {}), (torch, {"foreach": False})):
        torch.manual_seed(0)
        memory = start.clone()
        parameters = [memory.detach(), memory[second].detach(), start.clone()]
        optimizer = library.optim.AdamW(parameters, **LOUD, **options)
        for _ in range(5):
            for p in parameters:
                p.grad = torch.randn(p.shape, device=device)
            optimizer.step()
        results.append(parameters)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("fault", ["freed", "expanded", "lr", "betas", "amsgrad"])
def test_a_refused_step_changes_nothing(fault):
    good, bad = torch.ones(4), torch.ones(6)[2:]
    good.grad, bad.grad = torch.ones(2, 4)
    optimizer = dsops.optim.AdamW([{"params": [good]}, {"params": [bad]}])
    optimizer.step()
    before = copy.deepcopy((good, optimizer.state_dict()["state"]))
    if fault == "freed":
        (bad.untyped_storage() if hasattr(bad, "untyped_storage") else bad.storage()).resize_(0)
    elif fault == "expanded":
        bad.data = torch.ones(1).expand(4)
    else:
        optimizer.param_groups[1][fault] = {"lr": None, "betas": (-1, 0), "amsgrad": True}[fault]
    with pytest.raises((TypeError, ValueError)):
        optimizer.step()
    torch.testing.assert_close((good, optimizer.state_dict()["state"]), before, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"amsgrad": True}], ids=str)
@pytest.mark.parametrize("fp32_moments", [False, True])
@pytest.mark.parametrize("stochastic_rounding", [False, True])
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_own_options_follow_torch(dtype, fp32_moments, stochastic_rounding, options, device):
    parameters = [torch.randn(n, device=device).to(dtype)[1:] for n in (2, 8, 4097, 10_004)]
    parameters.append(torch.randn(4096, device=device).to(dtype))
    extra_options = {"fp32_moments": fp32_moments, "stochastic_rounding": stochastic_rounding}
    check_adamw(parameters, 3, extra_options, **LOUD, **options)


def small_steps(device, steps, dtype=torch.bfloat16, **options):
    """Each moves a weight of 1 by a thirtieth of bf16's last bit, or a quarter of fp16's."""
    p = torch.ones(4000, dtype=dtype, device=device)
    p.grad, optimizer = (
        torch.ones_like(p),
        dsops.optim.AdamW([p], 2**-13, weight_decay=0, **options),
    )
    for _ in range(steps):
        optimizer.step()
    return p, optimizer


@pytest.mark.parametrize("fp32_moments", [False, True])
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_small_updates_are_kept_by_default_and_alike_in_each_replica(dtype, fp32_moments, device):
    options = {"dtype": dtype, "fp32_moments": fp32_moments}
    assert (small_steps(device, 200, **options, stochastic_rounding=False)[0] == 1).all()
    p, optimizer = small_steps(device, 200, **options)
    assert 1 - p.float().mean().item() == pytest.approx(200 * 2**-13, rel=0.03)
    square = optimizer.state[p]["exp_avg_sq"].float().mean().item()
    assert square == pytest.approx(1 - 0.999**200, rel=0.005)
    assert len(p.float().unique()) > 5
    torch.manual_seed(99)
    assert torch.equal(small_steps(device, 200, **options)[0], p)


def test_fp32_moments_survive_a_checkpoint_and_take_over_torchs(device):
    p, first = small_steps(device, 3, fp32_moments=True)
    twin, second = small_steps(device, 0)
    twin.copy_(p)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    first.step()
    second.step()
    torch.testing.assert_close((twin, second.state[twin]), (p, first.state[p]), rtol=0, atol=0)

    first.load_state_dict(small_steps(device, 2)[1].state_dict())
    first.step()
    assert (first.state[p]["step"], first.state[p]["exp_avg"].dtype) == (3, torch.float32)


@pytest.mark.parametrize("lr", [2e-5, 1e-3])
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_half_precision_moves_as_far_as_fp32(dtype, lr, device):
    start = (torch.randn(8192, device=device) * 0.02).to(dtype)
    grads = ((torch.randn(8192) + torch.randn(100, 8192)) * 1e-3).to(start)

    def movement(library, dtype):
        p = start.to(dtype, copy=True)
        optimizer = library.optim.AdamW([p], lr)
        for grad in grads:
            p.grad = grad.to(dtype)
            optimizer.step()
        return p.float() - start.float()

    ours, exact = movement(dsops, dtype), movement(torch, torch.float32)
    assert float(ours @ exact / (exact @ exact)) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("start", [0.0, 3 * 2**-24, 2**-14, -(2**-14), -0.75, 1024.0, 65504.0])
def test_fp16_is_rounded_to_a_neighbour_without_bias(start, device):
    p = torch.full((40_000,), start, dtype=torch.float16, device=device)
    spacing = max(2.0 ** (math.ceil(math.log2(abs(start) or 2**-24)) - 11), 2**-24)
    direction = math.copysign(1, start)  # towards 0, or from 0 to the first negative number
    p.grad = torch.full_like(p, direction)
    dsops.optim.AdamW([p], lr=spacing / 4, weight_decay=0).step()
    assert set(p.tolist()) == {start, start - direction * spacing}
    assert (p != start).float().mean().item() == pytest.approx(0.25, abs=0.01)


def test_fp16_keeps_what_is_not_finite(device):
    p = torch.tensor([math.inf, -math.inf, math.nan, -65504.0], device=device).half()
    before, p.grad = p.clone(), torch.ones_like(p)
    dsops.optim.AdamW([p], lr=1.0, weight_decay=0).step()
    torch.testing.assert_close(p, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_a_resumed_run_in_half_precision_repeats(dtype, device):
    p, first = small_steps(device, 3, dtype)
    twin, second = small_steps(device, 0, dtype)
    twin.copy_(p)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    first.step()
    second.step()
    torch.testing.assert_close((twin, second.state[twin]), (p, first.state[p]), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_half_precision_state_goes_to_torch_and_back(dtype, device):
    p, ours = small_steps(device, 3, dtype)
    theirs = torch.optim.AdamW([p], 2**-13, weight_decay=0)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
    expected = {name: value.to(dtype) for name, value in ours.state[p].items() if name != "step"}
    torch.testing.assert_close({name: theirs.state[p][name] for name in expected}, expected)

    ours.load_state_dict(theirs.state_dict())
    ours.step()
    assert ours.state[p]["step"] == 4
    assert ours.state[p]["exp_avg"].float().mean().item() == pytest.approx(1 - 0.9**4, rel=0.01)


def test_squares_that_underflowed_in_an_fp16_checkpoint_cause_no_leap(device):
    p = torch.zeros(8, dtype=torch.float16, device=device)
    theirs = torch.optim.AdamW([p], lr=1e-3)
    moments = {"exp_avg": torch.full_like(p, 1e-3), "exp_avg_sq": torch.zeros_like(p)}
    theirs.state[p] = {"step": torch.tensor(500.0), **moments}
    ours = dsops.optim.AdamW([p])
    ours.load_state_dict(theirs.state_dict())
    p.grad = torch.full_like(p, 1e-3)
    ours.step()
    assert p.tolist() == pytest.approx([-1e-3] * 8, rel=0.01)


def test_many_steps_do_not_drift(device):
    check_adamw([torch.randn(500, device=device)], 300)


@pytest.mark.parametrize(
    "view",
    [lambda t: t.permute(0, 2, 3, 1), lambda t: t[:, ::2], torch._neg_view],
    ids=["channels last", "strided", "lazily negated"],
)
def test_parameters_may_be_any_view(view, device):
    check_adamw([view(torch.randn(3, 4, 5, 6, device=device)).detach()], **LOUD)


def train(model, optimizer, steps):
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    x = torch.linspace(-1, 2, 24, device=model.weight.device).view(3, 8)

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    losses = []
    for _ in range(steps):
        losses.append(optimizer.step(closure).item())
        schedule.step()
    return losses


@pytest.mark.parametrize("order", [(torch, dsops), (dsops, torch)], ids=["to dsops", "to torch"])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"fused": True}], ids=str)
def test_state_is_interchangeable_with_torchs(order, options, device):
    if "fused" in options and torch.__version__ < "2.4":
        pytest.skip("this torch has no fused AdamW on every device")

    def make(library, model):
        groups = [{"params": [model.weight], "lr": 0.05}, {"params": [model.bias], "eps": 0.1}]
        return library.optim.AdamW(groups, **options)

    model = torch.nn.Linear(8, 4, device=device)
    first = make(order[0], model)
    train(model, first, 3)
    torch.save(first.state_dict(), file := io.BytesIO())
    twin = copy.deepcopy(model)
    second = make(order[1], twin)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert train(twin, second, 4) == pytest.approx(train(model, first, 4), rel=1e-4)
    torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"])
    assert second.state_dict()["param_groups"] == first.state_dict()["param_groups"]


def test_a_step_between_forward_and_backward_is_caught(device):
    p = torch.randn(8, device=device, requires_grad=True)
    p.grad, loss = torch.ones_like(p), p.square().sum()
    dsops.optim.AdamW([p]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_parameter_without_a_gradient_is_skipped_and_a_nan_stays_in_place(device):
    used, unused = (torch.ones(9, device=device) for _ in range(2))
    used.grad = torch.tensor([1.0] * 8 + [math.nan], device=device)
    optimizer = dsops.optim.AdamW([used, unused])
    optimizer.step()
    assert used.isnan().tolist() == [False] * 8 + [True]
    assert (unused == 1).all() and unused not in optimizer.state


@pytest.mark.parametrize("fault", ["parameter", "grad", "exp_avg"])
def test_a_bad_tensor_is_named_and_nothing_changes(fault):
    good, bad = torch.ones(4), torch.ones(4).to(torch.float64 if fault == "parameter" else None)
    good.grad, bad.grad = good.clone(), bad.to_sparse() if fault == "grad" else bad.clone()
    optimizer = dsops.optim.AdamW([{"params": [good]}, {"params": [bad]}])
    if fault == "exp_avg":  # as from another model's checkpoint
        moments = {"exp_avg": torch.ones(3), "exp_avg_sq": torch.ones(3)}
        optimizer.state[bad] = {"step": torch.ones(()), **moments}
    with pytest.raises((TypeError, ValueError), match=f"^{fault} "):
        optimizer.step()
    assert (good == 1).all() and optimizer.state[good]["step"] == 0


@pytest.mark.skipif(torch.__version__ < "2.4", reason="needs GradScaler on every device")
@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_unscales_and_skips(fused, device):
    p = torch.ones(4, device=device, requires_grad=True)
    optimizer, scaler = dsops.optim.AdamW([p], fused=fused), torch.amp.GradScaler(device)
    for factor in (math.inf, 2.0):
        optimizer.zero_grad()
        scaler.scale(p.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[p]["exp_avg"].tolist() == pytest.approx([0.2] * 4)
