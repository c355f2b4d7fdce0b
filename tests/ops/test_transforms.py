"""Under each of torch's transforms, tracers, modes and subclasses, an op is right or refuses."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import dsops
from dsops._ops import reference
from dsops._quant import reference as quant_reference
from dsops._selftest import cases, is_float

if torch.__version__ < "2.4":
    pytest.skip("tracing needs torch 2.4", allow_module_level=True)

from torch import func
from torch.fx.experimental.proxy_tensor import make_fx

SHAPE = (2, 3, 2, 8)
LABELS = [label for label in cases(SHAPE, torch.float32, "cpu") if label != "bias_dropout_add"]


class Subclass(torch.Tensor):
    pass


class FunctionMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


class DispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def under(context, f, args):
    with context:
        return f(*args)


def others(args):
    """To trace with, so that a result baked into the graph shows."""
    return tuple(arg + 1 for arg in args)


def batch(args):
    return [torch.stack([arg, arg * 2, -arg], -1) for arg in args]


def gradient(f, args):
    return func.grad(lambda *a: f(*a).sin().sum(), tuple(range(len(args))))


def exported(f, args):
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, *a: f(*a)})()
    return torch.export.export(module, others(args), strict=False).module()


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, backend="aot_eager")


def dual(f, args):
    with forward_ad.dual_level():
        return f(forward_ad.make_dual(args[0], args[0].cos()), *args[1:])


WORKING = {
    "grad": lambda f, a: gradient(f, a)(*a),
    "jacrev": lambda f, a: func.jacrev(lambda *a: f(*a)[0, 0], len(a) - 1)(*a),
    "vmap": lambda f, a: func.vmap(f, -1)(*batch(a)),
    "vmap of one": lambda f, a: func.vmap(lambda x: f(x, *a[1:]), -1)(batch(a)[0]),
    "vmap of grad": lambda f, a: func.vmap(gradient(f, a), -1)(*batch(a)),
    "grad of vmap": lambda f, a: gradient(func.vmap(f, -1), a)(*batch(a)),
    "batched gradients": lambda f, a: torch.autograd.functional.jacobian(
        lambda *a: f(*a)[0, 0], a, vectorize=True
    ),
    "functionalize": lambda f, a: func.functionalize(f)(*a),
    "make_fx": lambda f, a: make_fx(lambda a: f(*a))(others(a))(a),
    "make_fx, early": lambda f, a: make_fx(lambda a: f(*a), pre_dispatch=True)(others(a))(a),
    "export": lambda f, a: exported(f, a)(*a),
    "jit.trace": lambda f, a: torch.jit.trace(f, others(a), check_trace=False)(*a),
    "function mode": lambda f, a: under(FunctionMode(), f, a),
    "dispatch mode": lambda f, a: under(DispatchMode(), f, a),
    "subclass": lambda f, a: f(a[0].as_subclass(Subclass), *a[1:]).as_subclass(torch.Tensor),
    "no tangent": lambda f, a: under(forward_ad.dual_level(), f, a),
    "compiled grad": lambda f, a: compiled(gradient(f, a))(*a),
    "compiled vmap": lambda f, a: compiled(func.vmap(f, -1))(*batch(a)),
}
REFUSED = {
    "jvp": lambda f, a: func.jvp(f, a, a),
    "jacfwd": lambda f, a: func.jacfwd(f)(*a),
    "dual": dual,
    "jvp of a graph": lambda f, a: func.jvp(make_fx(lambda a: f(*a))(a), (a,), (a,)),
    "jvp of functionalize": lambda f, a: func.jvp(func.functionalize(f), a, a),
    "compiled jvp": lambda f, a: compiled(lambda: func.jvp(f, a, a))(),
}


def as_function_of_floats(op, args):
    """The op with its other arguments fixed, and with one output."""

    def function(*floats):
        remaining = iter(floats)
        result = op(*(next(remaining) if is_float(arg) else arg for arg in args))
        if isinstance(result, tuple):
            return result[0] * result[1].sum(1, keepdim=True)
        return result

    return function


def every_op(device):
    """Ours and the reference as functions of their floating-point arguments, and those."""
    all_cases = cases(SHAPE, torch.float32, device)
    for label in LABELS:
        name, args = all_cases[label]
        ours = as_function_of_floats(getattr(dsops, name), args)
        theirs = as_function_of_floats(getattr(reference, name), args)
        yield ours, theirs, tuple(filter(is_float, args))

    x, weight, bias = (torch.randn(shape, device=device) for shape in ((2, 2, 8), (5, 8), (5,)))
    target = torch.tensor([[4, -100], [0, 2]], device=device)
    q = dsops.quantize(weight, "int4", 4)

    def capped_losses(ops):
        return lambda x: ops.cross_entropy(x, target, reduction="none", softcap=2.0)

    def layer_losses(ops):
        return lambda x, weight: ops.linear_cross_entropy(x, weight, target, reduction="none")

    def mean_layer_loss(ops):
        return lambda x, weight, bias: ops.linear_cross_entropy(x, weight, target, bias)[None, None]

    def quantized_layer(ops):
        return lambda x, bias=None: ops.linear(x, q, bias)

    yield capped_losses(dsops), capped_losses(reference), (x,)
    yield layer_losses(dsops), layer_losses(reference), (x, weight)
    yield mean_layer_loss(dsops), mean_layer_loss(reference), (x, weight, bias)
    yield quantized_layer(dsops), quantized_layer(quant_reference), (x, bias)
    yield quantized_layer(dsops), quantized_layer(quant_reference), (x.repeat(1, 4, 1),)


@pytest.mark.parametrize("way", WORKING)
def test_every_op_is_right(way, device):
    for ours, theirs, floats in every_op(device):
        plain = WORKING[way.removeprefix("compiled ")]
        torch.testing.assert_close(
            WORKING[way](ours, floats), plain(theirs, floats), rtol=1e-3, atol=1e-3
        )


@pytest.mark.parametrize("way", REFUSED)
def test_every_op_refuses_forward_mode(way, device):
    for ours, _, floats in every_op(device):
        with pytest.raises(RuntimeError, match=r"dsops's \w+ has no forward-mode"):
            REFUSED[way](ours, floats)


def test_vmap_compiles_as_one_graph():
    x, weight = torch.randn(3, 2, 8), torch.ones(8, requires_grad=True)
    batched = func.vmap(lambda x: dsops.rms_norm(x, weight))
    whole = torch.compile(batched, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(whole(x), dsops.rms_norm(x, weight))


def test_second_derivatives_are_refused():
    inner = func.grad(lambda x: dsops.bias_gelu(x, None).sum())
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        func.grad(lambda x: inner(x).sum())(torch.randn(8))


def test_quantizers(device):
    x = torch.randn(3, 4, 20, device=device)
    for f in (
        lambda x: dsops.quantize(x, "int4", 8, symmetric=False),
        lambda x: dsops.swiglu_quantize(x, x, "fp8", 8),
        lambda x: dsops.add_rms_norm_quantize(x, x, None)[0],
    ):
        assert torch.equal(func.vmap(dsops.dequantize)(func.vmap(f)(x)), dsops.dequantize(f(x)))
        with pytest.raises(NotImplementedError, match="no forward-mode"):
            func.jvp(lambda x, f=f: f(x).scale, (x,), (x,))
        with pytest.raises(ValueError, match="requires a gradient"):
            func.grad(lambda x, f=f: f(x).scale.sum())(x)


def test_vmap_of_a_first_call_with_an_absent_output(device):
    x = torch.randn(3, 2, 53, device=device)  # a shape that has no plan yet
    assert torch.equal(func.vmap(dsops.quantize)(x).data, dsops.quantize(x).data)


def test_vmap_of_dropout_and_of_nothing(device):
    def drop(x):
        return dsops.bias_dropout_add(x, None, torch.zeros_like(x), 0.5)

    x = torch.ones(2, 200, device=device)
    assert torch.equal(*func.vmap(drop, randomness="same")(x))
    assert not torch.equal(*func.vmap(drop, randomness="different")(x))
    assert func.vmap(dsops.softmax)(x[:0]).shape == (0, 200)
