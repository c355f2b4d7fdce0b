"""cross_entropy and linear_cross_entropy."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import dsops
from dsops._ops import linear_loss, matmul
from dsops._selftest.models import check_cross_entropy, check_linear_cross_entropy

OPTIONS = st.fixed_dictionaries(
    {"reduction": st.sampled_from(["mean", "sum", "none"])},
    optional={
        "ignore_index": st.sampled_from([-100, 0, 10**9]),
        "label_smoothing": st.sampled_from([0.1, 1.0]),
        "softcap": st.sampled_from([0.5, 30.0, 1e6]),
    },
)


def targets(shape, classes, device, ignore_index=-100, **_):
    target = torch.randint(classes, shape, device=device)
    target[torch.rand(shape, device=device) < 0.3] = ignore_index
    target.view(-1)[0] = classes - 1
    return target


@given(rows=st.integers(1, 40), classes=st.integers(2, 700), options=OPTIONS, weighs=st.booleans())
def test_cross_entropy_of_any_shape(rows, classes, options, weighs, dtype, device):
    torch.manual_seed(0)
    logits = (3 * torch.randn(2, rows, classes + 3, device=device)).to(dtype)[..., 1:-2]
    weight = {"weight": torch.rand(classes, device=device) + 0.5} if weighs else {}
    check_cross_entropy(logits, targets((2, rows), classes, device, **options), **options, **weight)


@pytest.mark.parametrize("classes", [32000, 50257, 128256, 262208])
def test_cross_entropy_of_a_vocabulary(classes, dtype, device):
    logits = (3 * torch.randn(5, classes, device=device)).to(dtype)
    target = torch.tensor([0, classes - 1, -100, 1, classes // 2], device=device)
    check_cross_entropy(logits, target, reduction="none")
    check_cross_entropy(logits, target, reduction="sum", label_smoothing=0.1, softcap=5.0)


@given(
    rows=st.integers(1, 300), classes=st.integers(9, 99), options=OPTIONS, has_bias=st.booleans()
)
def test_linear_cross_entropy_of_any_shape(rows, classes, options, has_bias, dtype, device):
    torch.manual_seed(0)
    x, weight = torch.randn(2, rows, 24, device=device), torch.randn(classes, 25, device=device) / 5
    weight, bias = weight.to(dtype)[:, 1:], weight[:, 0] if has_bias else None
    target = targets((2, rows), classes, device, **options)
    check_linear_cross_entropy(x.to(dtype), weight, target, bias, **options)


def test_a_vocabularys_gradient_overwrites_its_logits(device):
    x, weight = torch.randn(7, 16, device=device), torch.randn(50257, 16, device=device) / 4
    check_linear_cross_entropy(x, weight, targets((7,), 50257, device), None, softcap=3.0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_only_some_rows_logits_are_ever_held(reduction, device, monkeypatch):
    sizes, real_linear = [], matmul.linear

    def recording_linear(x, weight, bias, out):
        sizes.append(len(out))
        real_linear(x, weight, bias, out)

    monkeypatch.setattr(matmul, "linear", recording_linear)
    x, weight = (torch.randn(n, 8, device=device, requires_grad=True) for n in (2048, 100))
    target = targets((2048,), 100, device)
    dsops.linear_cross_entropy(x, weight, target, reduction=reduction).sum().backward()
    assert sizes == [512] * (4 if reduction == "mean" else 8)  # a mean needs no second pass
    assert linear_loss.rows_per_chunk(torch.empty(10**6, 0, device=device), 128256) <= 4224


def test_an_unused_gradient_is_not_filled_with_zeros():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            assert not ("zeros" in op.__name__ and tuple(args[0]) == (100, 8))
            return op(*args, **(kwargs or {}))

    weight = torch.randn(100, 8, requires_grad=True)
    loss = dsops.linear_cross_entropy(torch.randn(4, 8), weight, torch.arange(4))
    with Sizes():
        loss.backward()
    assert weight.grad.any()


def losses_and_gradients(x, target, **options):
    """Each loss and its gradient, with an identity for the layer."""
    eye = torch.eye(x.shape[-1], device=x.device)
    for f in (dsops.cross_entropy, lambda x, *a, **k: dsops.linear_cross_entropy(x, eye, *a, **k)):
        leaf = x.clone().requires_grad_()
        loss = f(leaf, target, **options)
        yield loss, torch.autograd.grad(loss.sum(), leaf)[0]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("target", [[], [-100, -100], 3], ids=["no rows", "all ignored", "one row"])
def test_edges_are_as_in_torch(target, reduction, device):
    target = torch.tensor(target, dtype=torch.int64, device=device)
    x = torch.randn(*target.shape, 5, device=device, requires_grad=True)
    expected = functional.cross_entropy(x, target, reduction=reduction)
    for actual in losses_and_gradients(x.detach(), target, reduction=reduction):
        exact = expected, torch.autograd.grad(expected.sum(), x, retain_graph=True)[0]
        torch.testing.assert_close(actual, exact, equal_nan=True)


def test_masked_classes_and_ignored_rows_of_nan(device):
    x = torch.tensor([[1.0, -math.inf, 2.0], [math.nan] * 3], device=device, requires_grad=True)
    loss = dsops.cross_entropy(x, torch.tensor([0, -100], device=device))
    loss.backward()
    assert loss.item() == pytest.approx(math.log(1 + math.e))
    assert x.grad[0, 0] < 0 and x.grad[0, 1] == 0 and not x.grad[1].any()


@pytest.mark.parametrize("bad", [-1, 5, 2**40])
def test_a_target_that_is_no_class(bad, device):
    x, target = torch.randn(2, 5, device=device), torch.tensor([1, bad], device=device)
    try:
        losses = [loss for loss, _ in losses_and_gradients(x, target, reduction="none")]
    except ValueError as error:
        assert device == "cpu" and str(error).startswith(f"target holds {bad};")
    else:
        assert all(loss.isnan().tolist() == [False, True] for loss in losses)


def test_fp16_gradients_survive_with_a_loss_scale(device):
    x, weight = torch.randn(512, 8, device=device), torch.randn(4000, 8, device=device) / 3
    target = targets((512,), 4000, device)
    gradients = []
    for dtype in (torch.float16, torch.float32):
        leaf = weight.to(dtype).clone().requires_grad_()
        (dsops.linear_cross_entropy(x.to(dtype), leaf, target) * 2**14).backward()
        gradients.append(leaf.grad.float())
    half, full = gradients
    assert ((half - full).norm(dim=1) < 0.01 * full.norm(dim=1)).all()


def test_autocast_gives_fp32_gradients(device):
    x, weight = (torch.randn(n, 8, device=device, requires_grad=True) for n in (300, 30))
    target = targets((300,), 30, device)
    with torch.autocast(device, torch.bfloat16):
        ours = dsops.linear_cross_entropy(x, weight, target)
    theirs = functional.cross_entropy(x.bfloat16().float() @ weight.bfloat16().float().T, target)
    results = [(loss, *torch.autograd.grad(loss, (x, weight))) for loss in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=0.02, atol=3e-4)


def test_backward_twice_and_second_derivatives():
    x, weight = torch.randn(3, 8, requires_grad=True), torch.randn(5, 8, requires_grad=True)
    loss = dsops.linear_cross_entropy(x, weight, torch.arange(3))
    first, second = (torch.autograd.grad(3 * loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(loss, x, create_graph=True)[0].sum().backward()


@pytest.mark.skipif(torch.__version__ < "2.4", reason="tracing needs torch 2.4")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_graph_serves_any_number_of_rows(reduction, device):
    def f(x, weight, target):
        first = dsops.linear_cross_entropy(x, weight, target, reduction=reduction, softcap=3.0)
        return first.sum() + dsops.cross_entropy(x, target, label_smoothing=0.1)

    torch.compiler.reset()
    compiled = torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (6, 700):
        leaves = [torch.randn(n, 8, device=device, requires_grad=True) for n in (rows, 5)]
        target = targets((rows,), 5, device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            actual = torch.autograd.grad(compiled(*leaves, target), leaves)
        torch.testing.assert_close(actual, torch.autograd.grad(f(*leaves, target), leaves))


X, W, T = torch.ones(3, 4), torch.ones(5, 4), torch.zeros(3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("target", lambda: dsops.cross_entropy(X, T.int())),
        ("target", lambda: dsops.cross_entropy(X, X)),
        ("target", lambda: dsops.cross_entropy(X, T[:2])),
        ("logits", lambda: dsops.cross_entropy(X[:, :0], T)),
        ("logits", lambda: dsops.cross_entropy(X.double(), T)),
        ("weight", lambda: dsops.cross_entropy(X, T, torch.ones(3))),
        ("weight", lambda: dsops.cross_entropy(X, T, torch.ones(4, requires_grad=True))),
        ("reduction", lambda: dsops.cross_entropy(X, T, reduction="Mean")),
        ("label_smoothing", lambda: dsops.cross_entropy(X, T, label_smoothing=1.5)),
        ("softcap", lambda: dsops.cross_entropy(X, T, softcap=0)),
        ("ignore_index", lambda: dsops.cross_entropy(X, T, ignore_index=None)),
        ("x", lambda: dsops.linear_cross_entropy([1.0], W, T)),
        ("x", lambda: dsops.linear_cross_entropy(None, W.clone().requires_grad_(), T)),
        ("weight", lambda: dsops.linear_cross_entropy(X, W.T, T)),
        ("weight", lambda: dsops.linear_cross_entropy(X, W.half(), T)),
        ("weight", lambda: dsops.linear_cross_entropy(X, dsops.quantize(W), T)),
        ("bias", lambda: dsops.linear_cross_entropy(X, W, T, torch.ones(4))),
        ("target", lambda: dsops.linear_cross_entropy(X, W, T[None])),
    ],
)
def test_bad_input_is_named(name, call):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        call()
