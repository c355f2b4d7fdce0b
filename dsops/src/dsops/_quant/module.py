"""What every module with quantized weights has: their storage, products and state dict."""

import abc
import copyreg
import functools
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from dsops._core import modes
from dsops._core.modules import replace_class, unpatched_class
from dsops._quant import frozen
from dsops._quant.expert_linear import expert_linear
from dsops._quant.linear import linear
from dsops._quant.quantize import dequantize, quantize, quantize_with_fixed_noise
from dsops._quant.state_dict import flatten_state_dict, pop_weight
from dsops._quant.tensor import QuantizedTensor, check_same_layout
from dsops._quant.weight_view import WeightView

# Is told of a product's rows, and for a stack of experts which expert each row has.
Observer = Callable[[Tensor, Tensor | None], None]


class Layout(NamedTuple):
    """The fields of a quantized weight that are no tensors."""

    format: str
    group_size: int
    shape: torch.Size  # as it is stored: [features, columns], or [experts, features, columns]
    is_transposed: bool  # whether the module's code has the last two dimensions the other way round

    def __reduce__(self) -> Any:
        """A pickle need not name this class."""
        return tuple, (list(self),)


def stored_name(name: str, is_transposed: bool) -> str:
    """What a weight is called in a state dict."""
    return f"{name}.T" if is_transposed else name


class QuantizedModule(Module):
    """Keeps each quantized weight NAME in the buffers NAME_codes, NAME_scale and NAME_offset.

    A subclass gives it a property NAME, from `weight_property`. Its state_dict is of plain tensors,
    as from `flatten_state_dict`.
    """

    # These are replaced and never changed, as shallow copies of the module share them.
    _layouts: Mapping[str, Layout] = types.MappingProxyType({})
    _observers: Mapping[str, Observer] | None = None

    # Set for a module that took the place of a trainable one in a model.
    _name_in_model: str | None = None
    # True from quantizing a model that was only constructed, until train() or eval() is called.
    _has_default_mode = False
    # True if nobody chose the group size, so that a checkpoint may.
    _has_default_group_size = False
    # True if a weight went to int8 when it was changed, so that quantize_model may shrink it again.
    _was_rewritten = False

    def set_weight(self, name: str, q: QuantizedTensor, is_transposed: bool = False) -> None:
        if q.data.is_inference() or q.scale.is_inference():  # a backward pass could not use them
            with torch.inference_mode(False):
                q = q.clone()
        layout = Layout(q.format, q.group_size, q.shape, is_transposed)
        self._layouts = {**self._layouts, name: layout}
        offset = None if q.offset is None else q.offset.contiguous()
        self.register_buffer(f"{name}_codes", q.data.contiguous(), persistent=False)
        self.register_buffer(f"{name}_scale", q.scale.contiguous(), persistent=False)
        self.register_buffer(f"{name}_offset", offset, persistent=False)
        # This empty tensor follows the model's casts, and so holds the dtype to dequantize to.
        self.register_buffer(f"{name}_like", q.data.new_empty(0, dtype=q.dtype), persistent=False)

    def quantized_weight(self, name: str = "weight") -> QuantizedTensor:
        """The weight as it is stored. It shares the module's memory."""
        buffers: Any = self._buffers
        format, group_size, shape, _ = self._layouts[name]
        codes, scale = buffers[name + "_codes"], buffers[name + "_scale"]
        offset, dtype = buffers[name + "_offset"], buffers[name + "_like"].dtype
        return QuantizedTensor(codes, scale, offset, format, group_size, shape, dtype)

    def multiply(
        self, name: str, x: Tensor, bias: Tensor | None = None, expert: int | None = None
    ) -> Tensor:
        """x times the weight, or times one expert of it."""
        if self._observers and name in self._observers:
            rows = x.reshape(-1, x.shape[-1])
            experts = None if expert is None else torch.full((len(rows),), expert, device=x.device)
            self._observers[name](rows, experts)
        q = self.quantized_weight(name)
        return linear(x, q if expert is None else q[expert], bias)

    def multiply_by_experts(self, name: str, x: Tensor, experts: Tensor) -> Tensor:
        """Each row of x times its own expert."""
        if self._observers and name in self._observers:
            self._observers[name](x, experts)
        return expert_linear(x, self.quantized_weight(name), experts)

    def rewrite_weight(self, name: str, values: Tensor) -> None:
        """A change such as an adapter's is mostly under half a step, and must still be kept."""
        old = self.quantized_weight(name)
        if values.shape != old.shape:
            raise ValueError(
                f"the new weight has shape {list(values.shape)}, and the quantized one has "
                f"{list(old.shape)}. Replace the whole layer."
            )
        if old.format == "int4":
            warnings.warn(
                "a changed int4 weight is stored in int8, as int4 would round most of the change "
                "away. Call dsops.quantize_model again to go back to int4.",
                stacklevel=_levels_inside_dsops(),
            )
        # In int8 already, the old values lie on the new steps, and would be rounded back to.
        rounding = quantize_with_fixed_noise if old.format == "int8" else quantize
        q = rounding(values.to(old.device, torch.float32), "int8", old.group_size)
        self.set_weight(name, q.to(old.dtype), self._layouts[name].is_transposed)
        self._was_rewritten = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._layouts:
            return super().__setattr__(name, value)
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is quantized, and can only be given a tensor's values")
        if isinstance(value, Parameter) and value.requires_grad:
            raise frozen.cannot_train(self._name_in_model)
        getattr(self, name).assign(value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._layouts = {name: Layout(*fields) for name, fields in self._layouts.items()}
        frozen.guard_requires_grad()  # this may be another process than the one that quantized
        frozen.guard_peft()

    def train(self, mode: bool = True) -> Any:
        self._has_default_mode = False
        return super().train(mode)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad:
            raise frozen.cannot_train(self._name_in_model)
        return super().requires_grad_(False)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Code that takes this module's parameters to train them must not get the bias alone.

        Torch lists a whole model's parameters without calling this, so that list is unaffected.
        """
        yield from super().parameters(recurse)
        if recurse and self._name_in_model is not None:
            for name in self._layouts:
                empty = self.get_buffer(f"{name}_like")
                yield frozen.WeightStandIn.for_layer(self._name_in_model, empty)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """A cast of the model may move the codes and scales, but must not change them."""
        stored = [
            part for name in self._layouts for part in self.quantized_weight(name)._parts().values()
        ]

        def keeping_stored_dtypes(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if result.dtype != tensor.dtype and any(tensor is part for part in stored):
                return tensor.to(result.device)
            return result

        return super()._apply(keeping_stored_dtypes, *args, **kwargs)  # type: ignore[no-untyped-call]

    def _flat_weight(self, name: str, prefix: str) -> dict[str, Tensor]:
        key = prefix + stored_name(name, self._layouts[name].is_transposed)
        return flatten_state_dict({key: self.quantized_weight(name)})

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name in self._layouts:
            destination.update(self._flat_weight(name, prefix))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_weight(self, name: str, stored: object, assign: bool) -> None:
        if not isinstance(stored, QuantizedTensor):
            raise TypeError(
                "it is not quantized. Load it before quantize_model, or name it in `skip`."
            )
        current = self.quantized_weight(name)
        expected = current._on_meta_with(
            group_size=stored.group_size if self._has_default_group_size else current.group_size,
            scale_dtype=stored.scale.dtype,
        )
        check_same_layout(stored, expected)
        is_transposed = self._layouts[name].is_transposed
        if assign:
            self.set_weight(name, stored, is_transposed)
        elif current.is_meta:
            raise ValueError("the layer is on the meta device. Load with assign=True.")
        elif (stored.group_size, stored.scale.dtype) == (current.group_size, current.scale.dtype):
            current.copy_(stored)
        else:
            self.set_weight(name, stored.to(current.device, current.dtype).clone(), is_transposed)

    def _load_from_state_dict(  # type: ignore[no-untyped-def]
        self, state, prefix, metadata, strict, missing, unexpected, errors
    ) -> None:
        arguments = (state, prefix, metadata, strict, missing, unexpected, errors)
        is_stored_wide = any(
            type(state.get(prefix + name)) in modes.PLAIN_TYPES for name in self._layouts
        )
        if is_stored_wide and isinstance(type(self), _HolderClass):
            _restore_parameters(self)  # earlier releases quantized only linear layers
            return self._load_from_state_dict(*arguments)
        assign = metadata.get("assign_to_params_buffers", False)
        for name, layout in self._layouts.items():
            key = prefix + stored_name(name, layout.is_transposed)
            try:
                stored = pop_weight(state, key)
                if stored is None:
                    missing.extend(self._flat_weight(name, prefix))
                else:
                    self._load_weight(name, stored, assign)
            except (TypeError, ValueError) as error:
                errors.append(f"{key}: {error}")
        super()._load_from_state_dict(*arguments)


def _levels_inside_dsops() -> int:
    """The stacklevel at which a warning names the caller of dsops."""
    frame: Any = sys._getframe(1)
    level = 1
    while frame.f_globals.get("__name__", "").startswith("dsops."):
        frame, level = frame.f_back, level + 1
    return level


def weight_property(name: str) -> Any:
    def weight(self: QuantizedModule) -> Tensor:
        is_transposed = self._layouts[name].is_transposed
        if modes.is_compiling():
            values = dequantize(self.quantized_weight(name))
            return values.mT if is_transposed else values
        return WeightView(self, name, is_transposed)

    return property(weight)


class _HolderClass(abc.ABCMeta):
    """The type of the classes from `holder_class`, by which pickle knows how to name them."""

    made_from: tuple[type, type, tuple[str, ...]]


@functools.cache
def holder_class(original: type, base: type, names: tuple[str, ...]) -> type:
    """A class that passes for the original, with quantized weights under these names."""
    body = {key: getattr(original, key) for key in ("__module__", "__qualname__", "__doc__")}
    body |= {name: weight_property(name) for name in names}
    holder = _HolderClass(original.__name__, (base, original), body)
    holder.made_from = (original, base, names)
    return holder


def _reduce_holder_class(holder: _HolderClass) -> Any:
    return holder_class, holder.made_from


copyreg.pickle(_HolderClass, _reduce_holder_class)


def hold_quantized(module: Module, base: type, names: tuple[str, ...]) -> None:
    """Drops these parameters, and makes the module ready for `set_weight` of each."""
    for name in names:
        del module._parameters[name]
    replace_class(module, holder_class(unpatched_class(module), base, names))


def _restore_parameters(module: Any) -> None:
    """Undoes `hold_quantized`."""
    weights = {name: getattr(module, name).clone() for name in module._layouts}
    for name, weight in weights.items():
        for part in ("codes", "scale", "offset", "like"):
            delattr(module, f"{name}_{part}")
        module._parameters[name] = Parameter(weight)
    for attribute in ("_layouts", "_name_in_model"):
        vars(module).pop(attribute, None)
    original, _, _ = module.made_from
    replace_class(module, original)
