"""The module that holds a quantized weight."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter

from dsops._quant import frozen as _frozen
from dsops._quant import state_dict as _state
from dsops._quant.linear import linear
from dsops._quant.quantize import parts_of, quantize
from dsops._quant.tensor import QuantizedTensor

_READ_ONLY = (
    "a QuantizedLinear's weight cannot be changed. Merge or edit weights before quantizing."
)


class _Codes(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def copy_(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_READ_ONLY)


class _Weight(QuantizedTensor):
    """Code that updates `weight.data`, as PEFT's merge does, would otherwise seem to succeed."""

    _is_hf_initialized = True  # so transformers' initializers pass over it

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        if requires_grad:
            raise _frozen.cannot_train(None)

    def requires_grad_(self, requires_grad: bool = True) -> "_Weight":
        self.requires_grad = requires_grad
        return self

    @property
    def data(self) -> Tensor:
        return vars(self)["data"].as_subclass(_Codes)  # type: ignore[no-any-return]

    @data.setter
    def data(self, codes: Tensor) -> None:
        if vars(self).setdefault("data", codes) is not codes:
            raise TypeError(_READ_ONLY)

    def _parts(self) -> dict[str, Tensor]:
        return {**super()._parts(), "data": vars(self)["data"]}

    def __reduce_ex__(self, _: Any) -> Any:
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
        plain = torch.nn.Linear(in_features, out_features, bias, device, dtype)
        self._hold(quantize(plain.weight.detach(), format, group_size, symmetric), plain.bias)

    @classmethod
    def from_weight(cls, q: QuantizedTensor, bias: Tensor | None = None) -> "QuantizedLinear":
        """A layer that holds q, of shape [out_features, in_features], and this bias."""
        no_rows = parts_of(q)[0].new_empty(0, q.shape[-1], dtype=q.dtype)
        linear(no_rows, q, bias)  # for its checks
        layer = cls.__new__(cls)
        layer._hold(q, bias)
        return layer

    def _hold(self, q: QuantizedTensor, bias: Tensor | None) -> None:
        torch.nn.Module.__init__(self)
        is_parameter = bias is None or isinstance(bias, Parameter)
        self.register_parameter("bias", bias if is_parameter else Parameter(bias))  # type: ignore[arg-type]
        self._keep(q)

    def _keep(self, q: QuantizedTensor) -> None:
        self.out_features, self.in_features = q.shape
        self.format, self.group_size = q.format, q.group_size
        parts = {"codes": q.data, "scale": q.scale, "offset": q.offset}
        for name, part in {**parts, "like": q.data.new_empty(0, dtype=q.dtype)}.items():
            self.register_buffer(
                name, part if part is None else part.contiguous(), persistent=False
            )

    def _weight(self, kind: type[QuantizedTensor]) -> QuantizedTensor:
        held: Any = self._buffers
        shape = torch.Size((self.out_features, self.in_features))
        layout = (self.format, self.group_size, shape, held["like"].dtype)
        return kind(held["codes"], held["scale"], held["offset"], *layout)

    @property
    def weight(self) -> QuantizedTensor:  # type: ignore[override]
        return self._weight(_Weight)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self._weight(QuantizedTensor), self.bias)

    def train(self, mode: bool = True) -> "QuantizedLinear":
        self._has_default_mode = False
        return super().train(mode)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _frozen.guard_requires_grad()  # this may be another process than the one that quantized
        _frozen.guard_modules_to_save()

    def requires_grad_(self, requires_grad: bool = True) -> "QuantizedLinear":
        if requires_grad:
            raise _frozen.cannot_train(self._name_in_model)
        return super().requires_grad_(False)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Code that takes this layer's parameters to train them must not get the bias alone.

        Torch lists a whole model's parameters without calling this, so that list is unaffected.
        """
        yield from super().parameters(recurse)
        if recurse and self._name_in_model is not None:
            yield _frozen.WeightStandIn.for_layer(self._name_in_model, self.get_buffer("like"))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}, group_size={self.group_size}"

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """A cast of the model must leave the scales in fp32, so they pass as integers."""

        def view_scales(dtype: torch.dtype) -> None:
            for name in ("scale", "offset"):
                if (part := self._buffers[name]) is not None:
                    self._buffers[name] = part.view(dtype)

        view_scales(torch.int32)
        try:
            return super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            view_scales(torch.float32)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update(_state.flatten_state_dict({prefix + "weight": self.weight}))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(  # type: ignore[no-untyped-def]
        self, state, prefix, metadata, strict, missing, unexpected, errors
    ) -> None:
        name = prefix + "weight"
        own = {
            key: state.pop(key) for key in list(state) if key == name or key.startswith(name + ".")
        }
        try:
            if (q := _state.unflatten_state_dict(own).get(name)) is None:
                missing += _state.flatten_state_dict({name: self.weight})
            elif not isinstance(q, QuantizedTensor):
                raise TypeError(
                    "it is not quantized. Load it before quantize_model, or name it in `skip`."
                )
            elif metadata.get("assign_to_params_buffers"):
                self.weight._check_like(q)
                self._keep(q)
            elif self.weight.is_meta:
                raise ValueError("the layer is on the meta device. Load with assign=True.")
            else:
                self.weight.copy_(q)
        except (TypeError, ValueError) as error:
            errors.append(f"{name}: {error}")
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)


QuantizedLinear.__module__ = "dsops.nn"  # pickles name the class by its public path
