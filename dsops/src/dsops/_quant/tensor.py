"""The quantized tensor, and how it is stored. docs/reference/quantization.md has the layout."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from dsops._core.launch import DTYPES

_STORED_VERSION = 1
# Each format's bits and the dtype of its codes. Their order is stored, and libdsops knows it.
FORMATS = {"int8": (8, torch.int8), "int4": (4, torch.uint8), "fp8": (8, torch.uint8)}


@dataclasses.dataclass(eq=False)
class QuantizedTensor:
    """Codes and their groups' scales: x is about code * scale + offset."""

    data: Tensor
    scale: Tensor
    offset: Tensor | None
    format: str
    group_size: int
    shape: torch.Size
    dtype: torch.dtype

    def _each(self, change: Callable[[Tensor], Tensor], **fields: Any) -> "QuantizedTensor":
        parts = {name: change(part) for name, part in self._parts().items()}
        return QuantizedTensor(**{**vars(self), **parts, **fields})

    def _parts(self) -> dict[str, Tensor]:
        parts = {"data": self.data, "scale": self.scale}
        return parts if self.offset is None else {**parts, "offset": self.offset}

    def to(self, *args: Any, **kwargs: Any) -> "QuantizedTensor":
        """As for a tensor. The codes stay as they are: a dtype is what `dequantize` will give."""
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if dtype is not None and dtype not in DTYPES:
            raise TypeError(f"dtype is {dtype}; expected {' or '.join(map(str, DTYPES))}")
        return self._each(
            lambda part: part.to(device, non_blocking=non_blocking), dtype=dtype or self.dtype
        )

    # With these, a module can hold one as a buffer.
    def cpu(self) -> "QuantizedTensor":
        return self.to("cpu")

    def cuda(self, device: torch.device | int | None = None) -> "QuantizedTensor":
        return self.to("cuda" if device is None else device)

    def half(self) -> "QuantizedTensor":
        return self.to(torch.float16)

    def bfloat16(self) -> "QuantizedTensor":
        return self.to(torch.bfloat16)

    def float(self) -> "QuantizedTensor":
        return self.to(torch.float32)

    def is_floating_point(self) -> bool:
        return True

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def detach(self) -> "QuantizedTensor":
        return self._each(Tensor.detach)

    def clone(self) -> "QuantizedTensor":
        return self._each(Tensor.clone)

    def _check_like(self, source: "QuantizedTensor") -> None:
        def way(q: QuantizedTensor) -> str:
            symmetry = "symmetric" if q.offset is None else "asymmetric"
            return f"{list(q.shape)} in {symmetry} {q.format}, in groups of {q.group_size}"

        if not isinstance(source, QuantizedTensor):
            raise TypeError(
                f"source must be the result of dsops.quantize, not {type(source).__name__}"
            )
        if way(source) != way(self):
            raise ValueError(f"source is {way(source)}; expected {way(self)}")
        for name, part in self._parts().items():
            if (other := getattr(source, name)).shape != part.shape or other.dtype != part.dtype:
                found = f"{other.dtype} {list(other.shape)}"
                raise ValueError(
                    f"source.{name} is {found}; expected {part.dtype} {list(part.shape)}"
                )

    def copy_(self, source: "QuantizedTensor") -> "QuantizedTensor":
        """Takes the codes of one that has the same shape and was quantized in the same way."""
        self._check_like(source)
        for name, part in self._parts().items():
            part.copy_(getattr(source, name))
        return self

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def is_meta(self) -> bool:
        return self.data.is_meta

    def __getitem__(self, index: Any) -> "QuantizedTensor":
        """Along the leading dimensions, as for a tensor."""
        index = index if isinstance(index, tuple) else (index,)
        # This leaves the last dimension alone, unless an ellipsis has sent the index to the end.
        whole = (*index, slice(None))
        if any(part is Ellipsis for part in index[:-1]):
            if not (isinstance(index[-1], slice) and index[-1] == slice(None)):
                raise IndexError("the last dimension of a quantized tensor cannot be indexed")
            whole = index
        parts, context = _flatten(self)
        return _unflatten([part[whole] for part in parts], context)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.cat, torch.concat):
            return _cat(*args, **(kwargs or {}))
        return NotImplemented

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _STORED_VERSION, **vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != _STORED_VERSION:
            raise ValueError(
                f"this quantized tensor is stored in version {state.get('version')}, and this "
                f"dsops reads version {_STORED_VERSION}. Upgrade dsops."
            )
        vars(self).update({field.name: state[field.name] for field in dataclasses.fields(self)})


def _flatten(q: QuantizedTensor) -> tuple[list[Tensor], tuple[Any, ...]]:
    return list(q._parts().values()), (q.format, q.group_size, q.shape[-1], q.dtype)


def _unflatten(parts: Iterable[Any], context: tuple[Any, ...]) -> QuantizedTensor:
    """The leading dimensions are those of the codes, which vmap or an index may have changed."""
    (data, scale, offset, *_), (format, group_size, width, dtype) = (*parts, None), context
    leading = data.shape[:-1] if isinstance(data, Tensor) else ()  # a pytree may hold anything
    shape = torch.Size((*leading, width))
    return QuantizedTensor(data, scale, offset, format, group_size, shape, dtype)


def _cat(tensors: Sequence[QuantizedTensor], dim: int = 0) -> QuantizedTensor:
    if not all(isinstance(q, QuantizedTensor) for q in tensors):
        raise TypeError("tensors holds quantized and other tensors; expected one kind")
    flat = list(map(_flatten, tensors))
    if len({(len(parts), context) for parts, context in flat}) > 1:
        raise ValueError("tensors differ in format, group size, symmetry, width or dtype")
    if dim in (-1, len(tensors[0].shape) - 1):
        raise ValueError(f"dim is {dim}; expected one before the last, which is cut into groups")
    columns = zip(*(parts for parts, _ in flat), strict=True)
    return _unflatten([torch.cat(column, dim) for column in columns], flat[0][1])


_register = getattr(_pytree, "register_pytree_node", None) or _pytree._register_pytree_node
_register(QuantizedTensor, _flatten, _unflatten)

# Saved files name the class by its public path, and torch.load accepts it with weights_only=True.
QuantizedTensor.__module__ = "dsops"
if hasattr(torch.serialization, "add_safe_globals"):
    torch.serialization.add_safe_globals([QuantizedTensor])
