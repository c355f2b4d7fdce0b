"""The module that holds a quantized weight."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter

from dsops._quant import frozen
from dsops._quant.linear import linear
from dsops._quant.quantize import quantize, quantized_arguments
from dsops._quant.state_dict import flatten_state_dict, pop_weight
from dsops._quant.tensor import QuantizedTensor, check_same_layout

_READ_ONLY = (
    "a QuantizedLinear's weight cannot be changed. Merge or edit weights before quantizing."
)


class _ReadOnlyCodes(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def copy_(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_READ_ONLY)


class _ReadOnlyWeight(QuantizedTensor):
    """A layer's `weight`, which refuses to be trained or changed.

    Code that updates `weight.data`, as PEFT's merge does, would otherwise seem to succeed.
    """

    _is_hf_initialized = True  # so transformers' initializers pass over it

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        if requires_grad:
            raise frozen.cannot_train(None)

    def requires_grad_(self, requires_grad: bool = True) -> "_ReadOnlyWeight":
        self.requires_grad = requires_grad
        return self

    @property
    def data(self) -> Tensor:
        return vars(self)["data"].as_subclass(_ReadOnlyCodes)  # type: ignore[no-any-return]

    @data.setter
    def data(self, codes: Tensor) -> None:
        if "data" in vars(self) and codes is not vars(self)["data"]:
            raise TypeError(_READ_ONLY)
        vars(self)["data"] = codes  # from the constructor

    def _parts(self) -> dict[str, Tensor]:
        return {**super()._parts(), "data": vars(self)["data"]}

    def __reduce_ex__(self, _: Any) -> Any:
        """A copy or a pickle is an ordinary quantized tensor."""
        return QuantizedTensor, tuple(vars(self).values())


class QuantizedLinear(torch.nn.Linear):
    """torch.nn.Linear with a weight that is quantized, and never trained. The bias can be.

    Its state_dict is of plain tensors, as from `flatten_state_dict`.
    """

    # Set for a layer that took the place of a trainable one in a model.
    _name_in_model: str | None = None
    # True from quantizing a model that was only constructed, until train() or eval() is called.
    _has_default_mode = False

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
        data, *_ = quantized_arguments(q)
        no_rows = data.new_empty(0, q.shape[-1], dtype=q.dtype)
        linear(no_rows, q, bias)  # for its checks
        layer = cls.__new__(cls)
        layer._initialize(q, bias)
        return layer

    def _initialize(self, q: QuantizedTensor, bias: Tensor | None) -> None:
        torch.nn.Module.__init__(self)  # Linear's would allocate a wide weight
        if bias is not None and not isinstance(bias, Parameter):
            bias = Parameter(bias)
        self.register_parameter("bias", bias)
        self._set_weight(q)

    def _set_weight(self, q: QuantizedTensor) -> None:
        self.out_features, self.in_features = q.shape
        self.format, self.group_size = q.format, q.group_size
        offset = None if q.offset is None else q.offset.contiguous()
        self.register_buffer("codes", q.data.contiguous(), persistent=False)
        self.register_buffer("scale", q.scale.contiguous(), persistent=False)
        self.register_buffer("offset", offset, persistent=False)
        # This empty tensor follows the model's casts, and so holds the dtype to dequantize to.
        self.register_buffer("like", q.data.new_empty(0, dtype=q.dtype), persistent=False)

    def _weight_as(self, weight_class: type[QuantizedTensor]) -> QuantizedTensor:
        buffers: Any = self._buffers
        return weight_class(
            buffers["codes"],
            buffers["scale"],
            buffers["offset"],
            self.format,
            self.group_size,
            torch.Size((self.out_features, self.in_features)),
            buffers["like"].dtype,
        )

    @property
    def weight(self) -> QuantizedTensor:  # type: ignore[override]
        return self._weight_as(_ReadOnlyWeight)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self._weight_as(QuantizedTensor), self.bias)

    def train(self, mode: bool = True) -> "QuantizedLinear":
        self._has_default_mode = False
        return super().train(mode)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        frozen.guard_requires_grad()  # this may be another process than the one that quantized
        frozen.guard_modules_to_save()

    def requires_grad_(self, requires_grad: bool = True) -> "QuantizedLinear":
        if requires_grad:
            raise frozen.cannot_train(self._name_in_model)
        return super().requires_grad_(False)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Code that takes this layer's parameters to train them must not get the bias alone.

        Torch lists a whole model's parameters without calling this, so that list is unaffected.
        """
        yield from super().parameters(recurse)
        if recurse and self._name_in_model is not None:
            yield frozen.WeightStandIn.for_layer(self._name_in_model, self.get_buffer("like"))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}, group_size={self.group_size}"

    def _view_scales_as(self, dtype: torch.dtype) -> None:
        for name in ("scale", "offset"):
            buffer = self._buffers[name]
            if buffer is not None:
                self._buffers[name] = buffer.view(dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """A cast of the model must leave the scales in fp32, so they pass as integers."""
        self._view_scales_as(torch.int32)
        try:
            return super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            self._view_scales_as(torch.float32)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update(flatten_state_dict({prefix + "weight": self.weight}))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_weight(self, stored: object, assign: bool) -> None:
        if not isinstance(stored, QuantizedTensor):
            raise TypeError(
                "it is not quantized. Load it before quantize_model, or name it in `skip`."
            )
        if assign:
            check_same_layout(stored, self.weight)
            self._set_weight(stored)
        elif self.weight.is_meta:
            raise ValueError("the layer is on the meta device. Load with assign=True.")
        else:
            self.weight.copy_(stored)

    def _load_from_state_dict(  # type: ignore[no-untyped-def]
        self, state, prefix, metadata, strict, missing, unexpected, errors
    ) -> None:
        name = prefix + "weight"
        try:
            stored = pop_weight(state, name)
            if stored is None:
                missing.extend(flatten_state_dict({name: self.weight}).keys())
            else:
                self._load_weight(stored, assign=metadata.get("assign_to_params_buffers", False))
        except (TypeError, ValueError) as error:
            errors.append(f"{name}: {error}")
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)


QuantizedLinear.__module__ = "dsops.nn"  # pickles name the class by its public path
