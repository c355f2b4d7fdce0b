"""torch's matrix products, for composite ops. Autocast leaves these `out=` forms alone."""

import torch
from torch import Tensor

from dsops._core.launch import row_count

_ADDMM_TAKES_OUT_DTYPE = "dtype_out" in torch.ops.aten.addmm.overloads()
# Few CPUs multiply fp16. Old torch does not try, and on many CPUs it adds bf16 products in bf16.
_WIDENED_ON_CPU = (
    (torch.float16,) if torch.__version__ >= "2.8" else (torch.float16, torch.bfloat16)
)


def is_on_ampere_or_later(x: Tensor) -> bool:
    is_on_nvidia = x.is_cuda and not torch.version.hip
    return is_on_nvidia and torch.cuda.get_device_capability(x.device) >= (8, 0)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which to multiply x."""
    if x.is_cpu and x.dtype in _WIDENED_ON_CPU:
        return torch.float32
    return x.dtype


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def accumulate(left: Tensor, right: Tensor, total: Tensor, is_first: bool) -> None:
    """total += left @ right, where total is fp32. The first product overwrites it."""
    beta = 0 if is_first else 1
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=beta)
    elif _ADDMM_TAKES_OUT_DTYPE and is_on_ampere_or_later(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        product = torch.mm(left, right, out=left.new_empty(total.shape))
        if is_first:
            total.copy_(product)
        else:
            total.add_(product)


def column_sums(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of all rows, which is the gradient of a bias."""
    return x.reshape(row_count(x), x.shape[-1]).sum(0, dtype=dtype)
