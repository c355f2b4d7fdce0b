"""torch's matrix products, for ops that are made of them. Autocast leaves these forms alone."""

import torch
from torch import Tensor

_HAS_OUT_DTYPE = "dtype_out" in torch.ops.aten.addmm.overloads()
# Few CPUs multiply fp16. Old torch does not try, and on many CPUs it adds bf16 products in bf16.
_WIDENED_ON_CPU = (
    (torch.float16,) if torch.__version__ >= "2.8" else (torch.float16, torch.bfloat16)
)


def is_ampere_or_later(x: Tensor) -> bool:
    is_nvidias = x.is_cuda and not torch.version.hip
    return is_nvidias and torch.cuda.get_device_capability(x.device) >= (8, 0)


def dtype_for(x: Tensor) -> torch.dtype:
    return torch.float32 if x.is_cpu and x.dtype in _WIDENED_ON_CPU else x.dtype


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def accumulate(a: Tensor, b: Tensor, total: Tensor, is_first: bool) -> None:
    """total += a @ b, where total is fp32. The first product replaces what it holds."""
    beta = 0 if is_first else 1
    if a.dtype == total.dtype:
        total.addmm_(a, b, beta=beta)
    elif _HAS_OUT_DTYPE and is_ampere_or_later(a):
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    else:
        product = torch.mm(a, b, out=a.new_empty(total.shape))
        total.copy_(product) if is_first else total.add_(product)
