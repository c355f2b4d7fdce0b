"""How a model's weights are quantized."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsops._quant.quantize import quantize, search_quantize
from dsops._quant.tensor import QuantizedTensor


class Scheme(NamedTuple):
    format: str
    group_size: int
    symmetric: bool
    search: bool

    @classmethod
    def from_options(
        cls, format: str, group_size: int | None, symmetric: bool, search: bool | None
    ) -> "Scheme":
        """Fills in the defaults. With scales of 16 bits, groups of 32 take 4.5 bits a weight."""
        if search is None:
            search = format != "fp8"
        if group_size is None:
            group_size = 32 if format == "int4" and search and symmetric else 128
        scheme = cls(format, group_size, bool(symmetric), bool(search))
        scheme.check(torch.empty(0, 1, device="meta"))
        return scheme

    def check(self, weight: Tensor) -> None:
        """Raises an error if the options are wrong, or do not suit this width."""
        no_rows = torch.empty(0, weight.shape[-1], dtype=weight.dtype, device="meta")
        quantize(no_rows, self.format, self.group_size, self.symmetric, search=self.search)

    def round_to_nearest(self, weight: Tensor) -> QuantizedTensor:
        """By the plain formulas, which is quick."""
        return quantize(weight, self.format, self.group_size, self.symmetric)

    def quantize(self, weight: Tensor, importance: Tensor | None = None) -> QuantizedTensor:
        """`importance` is the mean square of the inputs that each column meets."""
        if not self.search:
            return self.round_to_nearest(weight)
        # Other programs load the scales in the model's dtype, which must hold them exactly.
        scale_dtype = torch.float16 if weight.dtype == torch.float16 else torch.bfloat16
        options = (self.format, self.group_size, self.symmetric, scale_dtype)
        return search_quantize(weight, importance, *options)
