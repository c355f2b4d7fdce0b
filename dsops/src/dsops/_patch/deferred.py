"""A tensor that is computed only if somebody reads it.

It is a real tensor in autograd's graph. A few elementwise ops on it give another such tensor, and
every other op computes it first.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

aten = torch.ops.aten


class Source(Protocol):
    """Owns all that it computes from, so that its result never changes."""

    def compute(self) -> Tensor: ...


class Step(NamedTuple):
    name: str
    operand: Any = None


_STEPS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "mul": torch.mul,
    "div": torch.div,
    "cast": lambda x, dtype: x.to(dtype),
    "tanh": lambda x, _: x.tanh(),
    "tanh_backward": lambda x, result: aten.tanh_backward(x, result.compute()),
}
_SCALINGS = {
    aten.mul.Tensor: "mul",
    aten.mul.Scalar: "mul",
    aten.div.Tensor: "div",
    aten.div.Scalar: "div",
}
_RESHAPING_IN_PLACE = (aten.squeeze_, aten.unsqueeze_, aten.t_, aten.transpose_)


class Formula(NamedTuple):
    source: Source
    steps: tuple[Step, ...] = ()

    def compute(self) -> Tensor:
        value = self.source.compute()
        for name, operand in self.steps:
            value = _STEPS[name](value, operand)
        return value


@dataclasses.dataclass(eq=False)
class _Contents:
    """Shared by a tensor and its detached aliases, as a storage is."""

    current: Formula | Tensor


def formula_of(tensor: Any) -> Formula | None:
    """None for an ordinary tensor, and for one that has been read, and so may have been changed."""
    if isinstance(tensor, Deferred) and isinstance(tensor._contents.current, Formula):
        return tensor._contents.current
    return None


def _step_for(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step | None:
    """What models do between their head and their loss, accelerate after it, and the gradients."""
    if op in _SCALINGS and type(args[1]) in (int, float):
        return Step(_SCALINGS[op], args[1])
    if op is aten.tanh.default:
        return Step("tanh")
    if op is aten.tanh_backward.default and (result := formula_of(args[1])):
        is_alike = args[0].shape == args[1].shape and args[0].dtype is args[1].dtype
        return Step("tanh_backward", result) if is_alike else None
    if op is aten._to_copy.default and (dtype := kwargs.get("dtype")) and dtype.is_floating_point:
        unchanged = {"dtype": dtype, "device": args[0].device, "layout": torch.strided}
        if all(key in unchanged and value == unchanged[key] for key, value in kwargs.items()):
            return Step("cast", dtype)
    return None


def _on_value(name: str) -> Callable[..., Any]:
    """For a method that does not go through the dispatcher."""

    def method(self: "Deferred", *args: Any, **kwargs: Any) -> Any:
        value = self._value().detach().requires_grad_(self.requires_grad)
        return getattr(value, name)(*args, **kwargs)

    return method


class Deferred(Tensor):
    _contents: _Contents

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, contents: _Contents, shape: Any, dtype: torch.dtype, device: Any) -> Any:
        options: dict[str, Any] = {"dtype": dtype, "device": device}
        if isinstance(value := contents.current, Tensor):
            options.update(strides=value.stride(), storage_offset=value.storage_offset())
        tensor = Tensor._make_wrapper_subclass(cls, shape, **options)
        tensor._contents = contents
        # C++ code that takes the address behind torch's back gets an error, and not null.
        if hasattr(torch._C, "_set_throw_on_mutable_data_ptr"):
            torch._C._set_throw_on_mutable_data_ptr(tensor)
        return tensor

    def _value(self) -> Tensor:
        contents = self._contents
        if isinstance(contents.current, Formula):
            no_autocast = torch.autocast(self.device.type, enabled=False)
            with torch.inference_mode(False), torch.no_grad(), no_autocast:
                contents.current = contents.current.compute().contiguous()
        return contents.current

    def _become(self, value: Tensor) -> None:
        contents = _Contents(value)
        _DATA.__set__(self, Deferred(contents, value.shape, value.dtype, value.device))
        self._contents = contents

    @property
    def data(self) -> Tensor:
        return self._value().data

    @data.setter
    def data(self, value: Tensor) -> None:
        self._become(value.data)

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, cls):
            if op is aten.detach.default:
                return cls(first._contents, first.shape, first.dtype, first.device)
            if (formula := formula_of(first)) and (step := _step_for(op, args, kwargs)):
                longer = Formula(formula.source, (*formula.steps, step))
                return deferred(longer, first.shape, kwargs.get("dtype", first.dtype), first.device)
            if op.overloadpacket in _RESHAPING_IN_PLACE:
                first._become(op(first._value().detach(), *args[1:], **kwargs))
                return first
            if torch.Tag.inplace_view in op.tags:
                raise RuntimeError(f"a patched model's logits do not take {op}. Clone them first.")
        args, kwargs = tree_map(lambda a: a._value() if isinstance(a, cls) else a, (args, kwargs))
        return op(*args, **kwargs)


_DATA: Any = Tensor.data
for _name in (
    *("numpy", "tolist", "data_ptr", "storage", "untyped_storage", "share_memory_", "is_shared"),
    *("apply_", "__repr__", "__reduce_ex__", "__deepcopy__", "__dlpack__"),
):
    setattr(Deferred, _name, _on_value(_name))


def deferred(formula: Formula, shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return Deferred(_Contents(formula), shape, dtype, device)
