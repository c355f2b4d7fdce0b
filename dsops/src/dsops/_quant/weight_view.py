"""What a module's code, or another library, gets when it reads a quantized weight.

It is a tensor with the weight's shape and dtype, and no memory. Products with it run on dsops's
kernels. Any other op is given the dequantized values, and a write quantizes its result again.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_map

from dsops._core.launch import storage_address
from dsops._quant import frozen
from dsops._quant.quantize import dequantize
from dsops._quant.tensor import QuantizedTensor

_without_torch_function: Any = getattr(
    torch._C, "DisableTorchFunctionSubclass", torch._C.DisableTorchFunction
)
_METHODS_THAT_READ_NO_VALUES = frozenset(
    (
        *("__get__", "__hash__", "__len__", "dim", "element_size", "get_device", "is_complex"),
        *("is_contiguous", "is_floating_point", "ndimension", "nelement", "numel", "size"),
    )
)
_OPERATORS_THAT_WRITE = frozenset(
    ("__iadd__", "__idiv__", "__imul__", "__ipow__", "__isub__", "__itruediv__", "__setitem__")
)


def written_argument(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The tensor that this call changes, or None."""
    name = getattr(function, "__name__", "").partition(".")[0]
    is_in_place = name.endswith("_") and not name.endswith("__")
    if is_in_place or name in _OPERATORS_THAT_WRITE or kwargs.get("inplace"):
        return args[0] if args else kwargs.get("tensor")  # torch.nn.init passes it by name
    return kwargs.get("out")


def _refuse_write() -> NoReturn:
    raise TypeError(
        "this is a view of a quantized weight, so a change to it would be lost. Change the whole "
        "weight, or a clone()."
    )


def _guard_views(result: Any, sources: list[Tensor]) -> Any:
    """Marks the parts of a result that share memory with these dequantized values."""
    addresses = set(map(storage_address, sources)) - {0}

    def guard(value: Any) -> Any:
        is_plain = type(value) is Tensor and value.layout is torch.strided
        if is_plain and storage_address(value) in addresses:
            return value.as_subclass(_DequantizedView)
        return value

    return result if isinstance(result, torch.Size) else tree_map(guard, result)


class _DequantizedView(Tensor):
    """Values that their user may take for the weight's own memory."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(written_argument(function, args, kwargs), cls):
            _refuse_write()
        values, _ = tree_flatten((args, kwargs))
        if any(isinstance(value, WeightView) for value in values):
            return NotImplemented
        with _without_torch_function():
            result = function(*args, **kwargs)
            return _guard_views(result, [value for value in values if isinstance(value, cls)])


class WeightView(Tensor):
    """A module's quantized weight, or one expert of it, perhaps transposed."""

    owner: Any  # a QuantizedModule
    weight_name: str
    expert: int | None
    is_flipped: bool  # whether its last two dimensions are the reverse of the stored ones

    _is_hf_initialized = True  # so transformers' initializers pass over it

    @staticmethod
    def __new__(
        cls: Any, owner: Any, weight_name: str, is_flipped: bool, expert: int | None = None
    ) -> "WeightView":
        q = owner.quantized_weight(weight_name)
        *leading, features, width = q.shape if expert is None else q.shape[1:]
        shape = (*leading, width, features) if is_flipped else (*leading, features, width)
        view: WeightView = Tensor._make_wrapper_subclass(cls, shape, dtype=q.dtype, device=q.device)
        view.owner, view.weight_name = owner, weight_name
        view.is_flipped, view.expert = is_flipped, expert
        return view

    def __init__(self, *_: Any) -> None:
        pass

    def _stored(self) -> QuantizedTensor:
        q: QuantizedTensor = self.owner.quantized_weight(self.weight_name)
        return q if self.expert is None else q[self.expert]

    def as_quantized_tensor(self) -> QuantizedTensor:
        """For dsops.dequantize and dsops.linear."""
        if self.is_flipped:
            raise ValueError(
                "q is a weight that is stored transposed. Pass q.mT, or use q.clone()."
            )
        return self._stored()

    def _values(self) -> Tensor:
        with torch.no_grad():
            values = dequantize(self._stored())
        return values.mT.contiguous() if self.is_flipped else values

    def _write(self, values: Tensor) -> None:
        if self.expert is not None:
            _refuse_write()
        self.owner.rewrite_weight(self.weight_name, values.mT if self.is_flipped else values)

    def assign(self, values: Tensor) -> None:
        """After `weight.data += change`, Python assigns the weight to itself."""
        is_itself = isinstance(values, WeightView) and vars(values) == vars(self)
        if not is_itself:
            self._write(values.detach().clone())

    scale = property(lambda self: self._stored().scale)
    offset = property(lambda self: self._stored().offset)
    format = property(lambda self: self._stored().format)
    group_size = property(lambda self: self._stored().group_size)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        self.assign(values)

    def detach(self) -> "WeightView":
        return self

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        if requires_grad:
            raise frozen.cannot_train(self.owner._name_in_model)

    def requires_grad_(self, mode: bool = True) -> "WeightView":
        self.requires_grad = mode
        return self

    def data_ptr(self) -> NoReturn:
        raise TypeError("a quantized weight has no wide values in memory. Use weight.clone().")

    @property
    def mT(self) -> Tensor:  # type: ignore[override]
        return WeightView(self.owner, self.weight_name, not self.is_flipped, self.expert)

    @property
    def T(self) -> Tensor:  # type: ignore[override]
        return self.t()

    def t(self) -> Tensor:
        return self.mT if self.dim() == 2 else self._values().t()

    def __getitem__(self, index: Any) -> Any:
        is_one_index = type(index) is int or (
            isinstance(index, Tensor) and index.dim() == 0 and index.dtype == torch.int64
        )
        if is_one_index and self.dim() == 3 and 0 <= index < len(self):
            return WeightView(self.owner, self.weight_name, self.is_flipped, int(index))
        return super().__getitem__(index)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle holds the values."""
        return self._values().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._values()

    def __repr__(self) -> str:  # type: ignore[override]
        q = self._stored()
        return f"quantized weight({list(self.shape)}, {q.format}, group_size={q.group_size})"

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in _METHODS_THAT_READ_NO_VALUES:
            with _without_torch_function():
                return function(*args, **kwargs)
        if function in _WITHOUT_VALUES and not kwargs:
            result = _WITHOUT_VALUES[function](*args)
            if result is not None:
                return result
        return _run_on_values(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run_on_values(op, args, kwargs or {})


def _run_on_values(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    values: dict[int, Tensor] = {}

    def dequantized(arg: Any) -> Any:
        if not isinstance(arg, WeightView):
            return arg
        if id(arg) not in values:
            values[id(arg)] = arg._values()
        return values[id(arg)]

    result = function(*tree_map(dequantized, args), **tree_map(dequantized, kwargs))
    written = written_argument(function, args, kwargs)
    if isinstance(written, WeightView):
        written._write(values[id(written)].detach())
        return written
    if isinstance(written, list | tuple) and any(isinstance(t, WeightView) for t in written):
        _refuse_write()
    return _guard_views(result, list(values.values()))


def _suits_kernel(x: Any, weight: Any) -> bool:
    is_activation = isinstance(x, Tensor) and not isinstance(x, WeightView)
    return is_activation and isinstance(weight, WeightView) and x.dtype == weight.dtype


def _linear(x: Any, weight: Any, bias: Any = None) -> Tensor | None:
    if not _suits_kernel(x, weight) or weight.dim() != 2 or weight.is_flipped:
        return None
    y: Tensor = weight.owner.multiply(weight.weight_name, x, bias, weight.expert)
    return y


def _matmul(x: Any, weight: Any) -> Tensor | None:
    if not _suits_kernel(x, weight) or not weight.is_flipped:
        return None
    if weight.dim() == 2:
        return _linear(x, weight.mT)
    if x.dim() != 3 or weight.dim() != 3 or len(x) != len(weight):
        return None
    experts = torch.arange(len(x), device=x.device)[:, None].expand(x.shape[:2]).flatten()
    y: Tensor = weight.owner.multiply_by_experts(weight.weight_name, x.flatten(0, 1), experts)
    return y.view(*x.shape[:2], y.shape[-1])


def _multiply_in_place(weight: Any, factor: Any) -> Tensor | None:
    """A power of two changes only the scales, and loses nothing."""
    is_power_of_two = isinstance(factor, int | float) and math.frexp(factor)[0] == 0.5
    if not is_power_of_two or weight.expert is not None:
        return None
    for part in (weight.scale, weight.offset):
        if part is not None:
            part.mul_(factor)
    return weight  # type: ignore[no-any-return]


def _divide_in_place(weight: Any, divisor: Any) -> Tensor | None:
    is_number = isinstance(divisor, int | float) and divisor != 0
    return _multiply_in_place(weight, 1 / divisor) if is_number else None


# Each returns None for arguments that need the values.
_WITHOUT_VALUES: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    Tensor.mul_: _multiply_in_place,
    Tensor.div_: _divide_in_place,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.mm, Tensor.mm, torch.bmm, Tensor.bmm), _matmul),
}
