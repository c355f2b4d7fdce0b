"""The quantized tensor, and how it is stored. docs/reference/quantization.md has the layout."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree

from dsops._core.checks import list_dtypes
from dsops._core.launch import DTYPES, ceil_div

# Version 2 added scales of 16 bits.
READABLE_VERSIONS = (1, 2)


class Format(NamedTuple):
    bits: int
    storage_dtype: torch.dtype


# Files and libdsops know a format by its position here.
FORMATS = {
    "int8": Format(8, torch.int8),
    "int4": Format(4, torch.uint8),
    "fp8": Format(8, torch.uint8),
}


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

    def _parts(self) -> dict[str, Tensor]:
        """The tensors that it is made of, by their fields' names."""
        parts = {"data": self.data, "scale": self.scale}
        if self.offset is not None:
            parts["offset"] = self.offset
        return parts

    def _map_parts(self, function: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        parts = {name: function(part) for name, part in self._parts().items()}
        return QuantizedTensor(**{**vars(self), **parts})

    def to(self, *args: Any, **kwargs: Any) -> "QuantizedTensor":
        """As for a tensor. The codes stay as they are: a dtype is what `dequantize` will give."""
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if dtype is not None and dtype not in DTYPES:
            raise TypeError(f"dtype is {dtype}; expected {list_dtypes(DTYPES)}")
        moved = self._map_parts(lambda part: part.to(device, non_blocking=non_blocking))
        if dtype is not None:
            moved.dtype = dtype
        return moved

    # With the methods from here to `is_meta`, a module can hold one as a buffer.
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
        return self._map_parts(Tensor.detach)

    def clone(self) -> "QuantizedTensor":
        return self._map_parts(Tensor.clone)

    def _on_meta_with(self, group_size: int, scale_dtype: torch.dtype) -> "QuantizedTensor":
        """The shapes and dtypes that it would have with these scales, on the meta device."""
        groups = (*self.shape[:-1], ceil_div(self.shape[-1], max(group_size, 1)))
        data = torch.empty_like(self.data, device="meta")
        scale = data.new_empty(groups, dtype=scale_dtype)
        offset = None if self.offset is None else scale.float()
        return QuantizedTensor(data, scale, offset, self.format, group_size, self.shape, self.dtype)

    def copy_(self, source: "QuantizedTensor") -> "QuantizedTensor":
        """Takes the codes of one that has the same shape and was quantized in the same way."""
        check_same_layout(source, self)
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
        index = _keeping_last_dim(index if isinstance(index, tuple) else (index,))
        parts, context = _flatten(self)
        return _unflatten([part[index] for part in parts], context)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.cat, torch.concat):
            return _cat(*args, **(kwargs or {}))
        return NotImplemented

    def __getstate__(self) -> dict[str, Any]:
        return {"version": stored_version(self), **vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") not in READABLE_VERSIONS:
            raise ValueError(
                f"this quantized tensor is stored in version {state.get('version')}, and this "
                f"dsops reads up to version {READABLE_VERSIONS[-1]}. Upgrade dsops."
            )
        vars(self).update({field.name: state[field.name] for field in dataclasses.fields(self)})


def stored_version(q: QuantizedTensor) -> int:
    """The oldest version that can hold it, so that as many releases as possible can read it."""
    return 1 if q.scale.dtype == torch.float32 else 2


def _describe_layout(q: QuantizedTensor) -> str:
    symmetry = "symmetric" if q.offset is None else "asymmetric"
    return f"{list(q.shape)} in {symmetry} {q.format}, in groups of {q.group_size}"


def check_same_layout(source: QuantizedTensor, expected: QuantizedTensor) -> None:
    if not isinstance(source, QuantizedTensor):
        raise TypeError(f"source must be the result of dsops.quantize, not {type(source).__name__}")
    if _describe_layout(source) != _describe_layout(expected):
        raise ValueError(
            f"source is {_describe_layout(source)}; expected {_describe_layout(expected)}"
        )
    for name, expected_part in expected._parts().items():
        part = getattr(source, name)
        if part.shape != expected_part.shape or part.dtype != expected_part.dtype:
            raise ValueError(
                f"source.{name} is {part.dtype} {list(part.shape)}; "
                f"expected {expected_part.dtype} {list(expected_part.shape)}"
            )


def pack_codes(codes: Tensor, format: str) -> Tensor:
    """`data`, from integer codes with one for each element."""
    codes = codes.to(torch.int8)
    if format == "int8":
        return codes.contiguous()
    nibbles = functional.pad(codes, (0, codes.shape[-1] % 2)).view(torch.uint8) & 15
    return (nibbles[..., ::2] | (nibbles[..., 1::2] << 4)).contiguous()


def unpack_codes(q: QuantizedTensor) -> Tensor:
    """The codes of an int8 or int4 tensor, as int8 in its shape."""
    if q.format == "int8":
        return q.data
    nibbles = torch.stack([q.data & 15, q.data >> 4], -1).flatten(-2)[..., : q.shape[-1]]
    return (nibbles ^ 8).view(torch.int8) - 8  # extends the sign


def _keeping_last_dim(index: tuple[Any, ...]) -> tuple[Any, ...]:
    """The index with a `:` for the last dimension, so that torch refuses one with too many."""
    whole_dim = slice(None)
    reaches_last_dim = any(item is Ellipsis for item in index[:-1])
    if not reaches_last_dim:
        return (*index, whole_dim)
    if isinstance(index[-1], slice) and index[-1] == whole_dim:
        return index
    raise IndexError("the last dimension of a quantized tensor cannot be indexed")


def _flatten(q: QuantizedTensor) -> tuple[list[Tensor], tuple[Any, ...]]:
    context = (q.format, q.group_size, q.shape[-1], q.dtype)
    return list(q._parts().values()), context


def _unflatten(leaves: Iterable[Any], context: tuple[Any, ...]) -> QuantizedTensor:
    """The leading dimensions are those of the codes, which vmap or an index may have changed."""
    format, group_size, width, dtype = context
    data, scale, *rest = leaves
    offset = rest[0] if rest else None
    leading_dims = data.shape[:-1] if isinstance(data, Tensor) else ()  # a leaf may be anything
    shape = torch.Size((*leading_dims, width))
    return QuantizedTensor(data, scale, offset, format, group_size, shape, dtype)


def _cat(tensors: Sequence[QuantizedTensor], dim: int = 0) -> QuantizedTensor:
    if not all(isinstance(q, QuantizedTensor) for q in tensors):
        raise TypeError("tensors holds quantized and other tensors; expected one kind")
    first_parts, first_context = _flatten(tensors[0])
    parts_by_tensor = []
    for q in tensors:
        parts, context = _flatten(q)
        if len(parts) != len(first_parts) or context != first_context:
            raise ValueError("tensors differ in format, group size, symmetry, width or dtype")
        parts_by_tensor.append(parts)
    if dim in (-1, tensors[0].dim() - 1):
        raise ValueError(f"dim is {dim}; expected one before the last, which is cut into groups")
    joined = [torch.cat(pieces, dim) for pieces in zip(*parts_by_tensor, strict=True)]
    return _unflatten(joined, first_context)


if hasattr(_pytree, "register_pytree_node"):  # torch 2.2 on
    _pytree.register_pytree_node(QuantizedTensor, _flatten, _unflatten)
else:
    _pytree._register_pytree_node(QuantizedTensor, _flatten, _unflatten)

# Saved files name the class by its public path, and torch.load accepts it with weights_only=True.
QuantizedTensor.__module__ = "dsops"
if hasattr(torch.serialization, "add_safe_globals"):
    torch.serialization.add_safe_globals([QuantizedTensor])
