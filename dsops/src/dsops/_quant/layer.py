"""The linear layer with a quantized weight."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from dsops._quant.linear import linear
from dsops._quant.module import Layout, QuantizedModule, weight_property
from dsops._quant.quantize import as_quantized_tensor, quantize
from dsops._quant.tensor import QuantizedTensor


class QuantizedLinear(QuantizedModule, torch.nn.Linear):
    """torch.nn.Linear with a weight that is quantized, and never trained. The bias can be.

    Its state_dict is of plain tensors, as from `flatten_state_dict`.
    """

    weight = weight_property("weight")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "int4",
        group_size: int = 128,
        symmetric: bool = True,
    ) -> None:
        wide = torch.nn.Linear(in_features, out_features, bias, device, dtype)
        self._initialize(quantize(wide.weight.detach(), format, group_size, symmetric), wide.bias)

    @classmethod
    def from_weight(cls, q: QuantizedTensor, bias: Tensor | None = None) -> "QuantizedLinear":
        """A layer that holds q, of shape [out_features, in_features], and this bias."""
        q = as_quantized_tensor(q)
        no_rows = q.data.new_empty(0, q.shape[-1], dtype=q.dtype)
        linear(no_rows, q, bias)  # for its checks
        layer = cls.__new__(cls)
        layer._initialize(q, bias)
        return layer

    def _initialize(self, q: QuantizedTensor, bias: Tensor | None) -> None:
        torch.nn.Module.__init__(self)  # Linear's would allocate a wide weight
        if bias is not None and not isinstance(bias, Parameter):
            bias = Parameter(bias)
        self.register_parameter("bias", bias)
        self.out_features, self.in_features = q.shape
        self.set_weight("weight", q)

    @property
    def format(self) -> str:
        return self._layouts["weight"].format

    @property
    def group_size(self) -> int:
        return self._layouts["weight"].group_size

    def forward(self, input: Tensor) -> Tensor:
        return self.multiply("weight", input, self.bias)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_layouts" not in state:
            _migrate_pickle(state)
        super().__setstate__(state)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}, group_size={self.group_size}"


def _migrate_pickle(state: dict[str, Any]) -> None:
    """Earlier releases kept the layout in attributes, and gave the buffers shorter names."""
    shape = torch.Size((state["out_features"], state["in_features"]))
    layout = Layout(state.pop("format"), state.pop("group_size"), shape, is_transposed=False)
    state["_layouts"] = {"weight": layout}
    for part in ("codes", "scale", "offset", "like"):
        state["_buffers"][f"weight_{part}"] = state["_buffers"].pop(part)
        state["_non_persistent_buffers_set"].remove(part)
        state["_non_persistent_buffers_set"].add(f"weight_{part}")


QuantizedLinear.__module__ = "dsops.nn"  # pickles name the class by its public path
