"""Drop-in modules, with the arguments and state_dict of torch's."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dsops._core import checks
from dsops._core.launch import DTYPES
from dsops._ops.norm import layer_norm, rms_norm
from dsops._quant.layer import QuantizedLinear

__all__ = ["LayerNorm", "QuantizedLinear", "RMSNorm"]


def _normalize(
    norm: Callable[..., Tensor],
    x: Tensor,
    normalized_shape: tuple[int, ...],
    eps: float | None,
    *parameters: Tensor | None,
) -> Tensor:
    """Calls norm(x, *parameters, eps), with the normalized dimensions joined into one."""
    checks.tensor("input", x, DTYPES)
    dims = len(normalized_shape)
    if x.shape[-dims:] != normalized_shape:
        raise ValueError(
            f"input has shape {list(x.shape)}; expected it to end in {list(normalized_shape)}"
        )
    if eps is None:
        eps = torch.finfo(torch.float32).eps
    if dims == 1:
        return norm(x, *parameters, eps)
    flat_parameters = [None if p is None else p.flatten() for p in parameters]
    return norm(x.flatten(-dims), *flat_parameters, eps).view(x.shape)


class LayerNorm(torch.nn.LayerNorm):
    """torch.nn.LayerNorm, on dsops's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        shape = self.normalized_shape
        return _normalize(layer_norm, input, shape, self.eps, self.weight, self.bias)


class RMSNorm(torch.nn.Module):
    """torch.nn.RMSNorm, on dsops's kernels, and on torch before 2.4 too."""

    weight: Tensor | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(normalized_shape, Sequence):
            normalized_shape = (normalized_shape,)
        self.normalized_shape = tuple(normalized_shape)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        weight = torch.nn.Parameter(torch.ones(self.normalized_shape, device=device, dtype=dtype))
        self.register_parameter("weight", weight if elementwise_affine else None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return _normalize(rms_norm, x, self.normalized_shape, self.eps, self.weight)

    def extra_repr(self) -> str:
        affine = self.elementwise_affine
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={affine}"
