"""Products of fp8 matrices. The results are in bf16, which torch offers on every GPU."""

import torch
from torch import Tensor

from dsops._fp8 import casts
from dsops._fp8.casts import Fp8Rows
from dsops._ops import matmul
from dsops._quant.quantize import dequantize_op

_TORCH_SCALES_ROWS = torch.__version__ >= "2.8"


def check_device(x: Tensor) -> None:
    if not x.is_cuda:
        return
    if torch.version.hip or torch.cuda.get_device_capability(x.device) < (8, 9):
        raise RuntimeError(
            "fp8=True needs an NVIDIA GPU of arch 8.9 or later, such as an RTX 4090 or an H100. "
            f"This is a {torch.cuda.get_device_name(x.device)}. Call dsops.patch without fp8."
        )
    if not _TORCH_SCALES_ROWS:
        raise RuntimeError(f"fp8=True needs torch 2.8 or later on a GPU, not {torch.__version__}")


def _widen(matrix: Fp8Rows) -> Tensor:
    shape = matrix.codes.shape
    wide = dequantize_op(*matrix, None, "fp8", shape[1], shape, torch.bfloat16)
    return wide.to(matmul.compute_dtype(wide))


def _linear_on_cpu(x: Fp8Rows, weight: Fp8Rows, bias: Tensor | None) -> Tensor:
    wide_x = _widen(x)
    y = wide_x.new_empty(len(x.codes), len(weight.codes))
    matmul.linear(wide_x, _widen(weight), None if bias is None else bias.to(y.dtype), y)
    return y.to(torch.bfloat16)


def linear(
    x: Fp8Rows, weight: Fp8Rows, bias: Tensor | None = None, sums_in_fp32: bool = False
) -> Tensor:
    """x @ weight.T + bias. Hopper's quicker sums have fewer bits, enough for a layer's width."""
    if bias is not None:
        bias = bias.to(torch.bfloat16)
    if not x.codes.is_cuda:
        return _linear_on_cpu(x, weight, bias)
    return torch._scaled_mm(
        x.codes.view(torch.float8_e4m3fn),
        weight.codes.view(torch.float8_e4m3fn).T,
        x.scale,
        weight.scale.view(1, -1),
        bias=bias,
        out_dtype=torch.bfloat16,
        use_fast_accum=not sums_in_fp32,
    )


def weight_gradient(dy: Fp8Rows, x: Fp8Rows) -> Tensor:
    """dy.T @ x, which sums over any number of tokens."""
    return linear(*casts.transpose_pair(dy, x), sums_in_fp32=True)
