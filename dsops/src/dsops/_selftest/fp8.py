"""Checks of the casts that fp8 training has beside the quantizers."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from dsops._core.launch import ceil_div
from dsops._fp8 import casts
from dsops._fp8.casts import Fp8Rows
from dsops._ops import reference
from dsops._ops.gates import GATES
from dsops._quant.quantize import dequantize_op
from dsops._selftest.compare import TOLERANCE, Check, assert_within

_LARGEST_CODE = 448
_EXACT_GATES: dict[str, Callable[..., Tensor]] = {
    "swiglu": reference.swiglu,
    "geglu, tanh": reference.geglu,
    "geglu, exact": partial(reference.geglu, approximate="none"),
}


def values(matrix: Fp8Rows) -> Tensor:
    shape = matrix.codes.shape
    return dequantize_op(*matrix, None, "fp8", shape[1], shape, torch.float32).double()


def _assert_is_cast(index: int, matrix: Fp8Rows, exact: Tensor, tolerance: float) -> None:
    """A code is off by at most half a step: 1/16 of the value, or 2^-10 among the subnormals."""
    limit = (1 / 16 + tolerance) * exact.abs() + (2**-10 + 1e-4) * matrix.scale
    assert_within(index, values(matrix), exact, limit)


def _transposed_and_padded(matrix: Tensor) -> Tensor:
    return functional.pad(matrix.T, (0, -len(matrix) % casts.MULTIPLE))


def check_gate_backward(gate: Tensor, up: Tensor, dy: Tensor) -> None:
    tolerance = TOLERANCE[torch.bfloat16] / 4
    for name in GATES:
        leaves = [tensor.double().requires_grad_() for tensor in (gate, up)]
        y = _EXACT_GATES[name](*leaves)
        gradients = torch.cat(torch.autograd.grad(y, leaves, dy.double()), 1)
        results = casts.gate_backward(gate, up, dy, name)
        for index, exact in enumerate((gradients, y.detach())):
            scale = exact.abs().amax(1, keepdim=True) / _LARGEST_CODE
            assert_within(index, results[index].scale, scale, tolerance * scale)
            _assert_is_cast(index, results[index], exact, tolerance)


def check_transpose_pair(a: Tensor, b: Tensor) -> None:
    rows = (casts.cast(a), casts.cast(b))
    mean_scale = (rows[0].scale.double() * rows[1].scale).sqrt()
    golden_fraction = torch.arange(len(a), device=a.device) * 0x9E3779B9 % 2**32 / 2**32
    dither = 2 ** (golden_fraction[:, None].double() - 0.5)
    row_scales = (mean_scale * dither, mean_scale / dither)
    tolerance = TOLERANCE[torch.float32]
    for index, result in enumerate(casts.transpose_pair(*rows)):
        codes = values(rows[index]._replace(scale=torch.ones_like(rows[index].scale)))
        largest = row_scales[index].max().expand(result.scale.shape)
        assert_within(index, result.scale, largest, tolerance * largest)
        _assert_is_cast(index, result, _transposed_and_padded(codes * row_scales[index]), tolerance)


def check_transpose_weights(first: Tensor, second: Tensor | None) -> None:
    stacked = first if second is None else torch.cat([first, second])
    result = casts.transpose_weights(first, second, casts.cast(stacked).scale)
    tolerance = TOLERANCE[torch.float32]
    largest = (stacked.double().abs().max() / _LARGEST_CODE).expand(result.scale.shape)
    assert_within(0, result.scale, largest, tolerance * largest)
    if stacked.dtype is torch.float16:
        tolerance += 2**-8  # of its rounding to bf16
    _assert_is_cast(0, result, _transposed_and_padded(stacked.double()), tolerance)


def checks(width: int, dtype: torch.dtype, device: str) -> Iterator[Check]:
    rows, width = 139, ceil_div(width, casts.MULTIPLE) * casts.MULTIPLE
    row_sizes = torch.randn(3, rows, 1, device=device).exp()
    a, b, c = (torch.randn(3, rows, width, device=device) * row_sizes).to(dtype)
    gate_inputs = (x[:7].bfloat16() for x in (a, b, c))
    yield "fp8, gradients of gates", partial(check_gate_backward, *gate_inputs)
    yield "fp8, transposed pairs", partial(check_transpose_pair, a, b[:, : casts.MULTIPLE])
    yield "fp8, transposed weights", partial(check_transpose_weights, a[:80], b[:80])
