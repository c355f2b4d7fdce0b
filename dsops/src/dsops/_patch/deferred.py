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
_TENSOR_DATA: Any = Tensor.data  # the property that Deferred overrides


class Source(Protocol):
    """Owns all that it computes from, so that its result never changes."""

    def compute(self) -> Tensor: ...


class Step(NamedTuple):
    """An elementwise op that is still to be applied."""

    name: str  # a key of _STEPS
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


def _only_changes_dtype(x: Tensor, copy_options: dict[str, Any]) -> bool:
    unchanged = {"device": x.device, "layout": torch.strided}
    for name, value in copy_options.items():
        if name != "dtype" and (name not in unchanged or value != unchanged[name]):
            return False
    return True


def _as_step(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step | None:
    """The step for an op that can be deferred too.

    These are what models do between their output layer and their loss, what accelerate does to
    the outputs, and the gradients of both.
    """
    x = args[0]
    if op in _SCALINGS and type(args[1]) in (int, float):
        return Step(_SCALINGS[op], args[1])
    if op is aten.tanh.default:
        return Step("tanh")
    if op is aten.tanh_backward.default:
        tanh_result = args[1]
        formula = formula_of(tanh_result)
        if formula and x.shape == tanh_result.shape and x.dtype is tanh_result.dtype:
            return Step("tanh_backward", formula)
    if op is aten._to_copy.default:
        dtype = kwargs.get("dtype")
        if dtype and dtype.is_floating_point and _only_changes_dtype(x, kwargs):
            return Step("cast", dtype)
    return None


def _method_of_value(name: str) -> Callable[..., Any]:
    """A method that computes the tensor, and calls the method of this name on the result."""

    def method(self: "Deferred", *args: Any, **kwargs: Any) -> Any:
        value = self._value().detach().requires_grad_(self.requires_grad)
        return getattr(value, name)(*args, **kwargs)

    return method


class Deferred(Tensor):
    _contents: _Contents

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, contents: _Contents, shape: Any, dtype: torch.dtype, device: Any) -> Any:
        options: dict[str, Any] = {"dtype": dtype, "device": device}
        value = contents.current
        if isinstance(value, Tensor):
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

    def _set_value(self, value: Tensor) -> None:
        contents = _Contents(value)
        _TENSOR_DATA.__set__(self, Deferred(contents, value.shape, value.dtype, value.device))
        self._contents = contents

    @property
    def data(self) -> Tensor:
        return self._value().data

    @data.setter
    def data(self, value: Tensor) -> None:
        self._set_value(value.data)

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0]
        if isinstance(first, cls):
            if op is aten.detach.default:
                return cls(first._contents, first.shape, first.dtype, first.device)
            if (formula := formula_of(first)) and (step := _as_step(op, args, kwargs)):
                extended = Formula(formula.source, (*formula.steps, step))
                dtype = kwargs.get("dtype", first.dtype)
                return deferred(extended, first.shape, dtype, first.device)
            if op.overloadpacket in _RESHAPING_IN_PLACE:
                first._set_value(op(first._value().detach(), *args[1:], **kwargs))
                return first
            if torch.Tag.inplace_view in op.tags:
                raise RuntimeError(f"a patched model's logits do not take {op}. Clone them first.")
        args, kwargs = tree_map(_computed, (args, kwargs))
        return op(*args, **kwargs)

    # These methods do not go through the dispatcher.
    numpy = _method_of_value("numpy")
    tolist = _method_of_value("tolist")
    data_ptr = _method_of_value("data_ptr")
    storage = _method_of_value("storage")
    untyped_storage = _method_of_value("untyped_storage")
    share_memory_ = _method_of_value("share_memory_")
    is_shared = _method_of_value("is_shared")
    apply_ = _method_of_value("apply_")
    __repr__ = _method_of_value("__repr__")  # type: ignore[assignment]
    __reduce_ex__ = _method_of_value("__reduce_ex__")
    __deepcopy__ = _method_of_value("__deepcopy__")
    __dlpack__ = _method_of_value("__dlpack__")


def _computed(arg: Any) -> Any:
    return arg._value() if isinstance(arg, Deferred) else arg


def deferred(formula: Formula, shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return Deferred(_Contents(formula), shape, dtype, device)
