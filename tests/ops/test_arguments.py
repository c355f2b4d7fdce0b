"""A wrong argument is a ValueError or TypeError that starts with its name."""

import inspect
import math

import pytest
import torch

import dsops
from dsops._core import install
from dsops._selftest import cases

CASES = cases((2, 3, 4, 16), torch.float32, "cpu")
X = torch.ones(2, 3, 4, 16)
FAULTS = {
    "list": (TypeError, lambda t: t.tolist()),
    "dtype": (TypeError, lambda t: t.double()),
    "sparse": (TypeError, lambda t: t.to_sparse()),
    "shape": (ValueError, lambda t: t.new_ones((*t.shape[:-1], 99))),
    "device": (ValueError, lambda t: t.to("meta")),
}


@pytest.mark.parametrize("label", CASES)
@pytest.mark.parametrize("fault", FAULTS)
def test_each_tensor_argument(label, fault):
    name, args = CASES[label]
    function, (error, spoil) = getattr(dsops, name), FAULTS[fault]
    for i, parameter in enumerate(list(inspect.signature(function).parameters)[: len(args)]):
        # The first argument sets the shape and the device, so it cannot disagree with them.
        if isinstance(args[i], torch.Tensor) and (i > 0 or error is TypeError):
            with pytest.raises(error, match=f"^{parameter} "):
                function(*args[:i], spoil(args[i]), *args[i + 1 :])


@pytest.mark.parametrize(
    ("error", "named", "call"),
    [
        (TypeError, "weight", lambda: dsops.rms_norm(X, torch.ones(16).half())),
        (TypeError, "residual", lambda: dsops.add_rms_norm(X, None, None)),
        (ValueError, "x", lambda: dsops.rms_norm(torch.tensor(1.0), None)),
        (ValueError, "eps", lambda: dsops.layer_norm(X, None, eps=-1)),
        (TypeError, "eps", lambda: dsops.rms_norm(X, None, eps="1e-5")),
        (ValueError, "scale", lambda: dsops.softmax(X, math.nan)),
        (ValueError, "mask", lambda: dsops.softmax(X[0], mask=X)),
        (ValueError, "x", lambda: dsops.softmax(torch.ones(4), causal=True)),
        (ValueError, "approximate", lambda: dsops.bias_gelu(X, None, "erf")),
        (ValueError, "x", lambda: dsops.rotary(X[0], torch.ones(3, 8), torch.ones(3, 8))),
        (ValueError, "cos", lambda: dsops.rotary(X, torch.ones(4, 8), torch.ones(4, 8))),
        (ValueError, "align", lambda: dsops.softmax(X, causal=True, align="end")),
        (ValueError, "align", lambda: dsops.softmax(X, align="last")),
        (ValueError, "weight_offset", lambda: dsops.rms_norm(X, None, weight_offset=math.nan)),
        (ValueError, "cos", lambda: dsops.rotary(X, *torch.ones(2, 3, 8), heads_first=True)),
        (
            ValueError,
            "cos",
            lambda: dsops.rotary(X, *torch.ones(2, 2, 3, 8), False, torch.arange(3)),
        ),
        (ValueError, "k", lambda: dsops.rotary_qk(X, X[:1], *torch.ones(2, 3, 8))),
        (ValueError, "p", lambda: dsops.bias_dropout_add(X, None, X, 1.5)),
        (TypeError, "x", lambda: dsops.quantize(X.long())),
        (ValueError, "format", lambda: dsops.quantize(X, "int2")),
        (ValueError, "group_size", lambda: dsops.quantize(X, group_size=0)),
        (ValueError, "group_size", lambda: dsops.quantize(X, "int4", group_size=3)),
        (TypeError, "group_size", lambda: dsops.quantize(X, group_size=8.0)),
        (ValueError, "symmetric", lambda: dsops.quantize(X, "fp8", symmetric=False)),
        (ValueError, "up", lambda: dsops.swiglu_quantize(X, X[0])),
        (ValueError, "format", lambda: dsops.swiglu_quantize(X, X, "fp4")),
        (TypeError, "residual", lambda: dsops.add_rms_norm_quantize(X, X.half(), None)),
        (ValueError, "weight", lambda: dsops.add_rms_norm_quantize(X, X, X)),
        (TypeError, "q", lambda: dsops.dequantize(X)),
        (ValueError, "weight", lambda: torch.ops.dsops.norm(X, torch.ones(3), None, 0.1, True)),
    ],
)
def test_other_arguments(error, named, call):
    with pytest.raises(error, match=f"^{named} "):
        call()


@pytest.mark.parametrize(
    ("arch", "error", "cure"),
    [
        ("6.1", "", 'conda install "dsops=*=cuda12*"'),
        ("9.0", "cudaErrorInsufficientDriver: too old", 'conda install "dsops=*=cuda12*"'),
        ("12.0", "", 'conda install "dsops=*=cuda*"'),
        ("5.2", "", 'TORCH_CUDA_ARCH_LIST="5.2"'),
        ("gfx942", "", "AMDGPU_TARGETS=gfx942"),
    ],
)
def test_advice_names_the_arch_and_the_build_to_install(arch, error, cure):
    message = install.not_covered_message("Some GPU", arch, error)
    assert f"Some GPU (arch {arch})" in message
    assert cure in message
    assert ("conda install" in message) == ("conda install" in cure)
