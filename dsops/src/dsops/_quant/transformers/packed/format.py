"""What the readers of packed formats share."""

import abc
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dsops._core.checks import list_dtypes
from dsops._core.launch import DTYPES, ceil_div
from dsops._quant.tensor import QuantizedTensor, pack_codes
from dsops._quant.transformers.checkpoint import Checkpoint
from dsops._quant.transformers.packed.words import to_signed


def unsupported(what: str) -> ValueError:
    return ValueError(
        f"the checkpoint has {what}, which dsops cannot represent exactly. Load the unquantized "
        "model with dsops.load_quantized instead."
    )


def check_bits(bits: object) -> None:
    if bits not in (4, 8):
        raise unsupported(f"weights of {bits} bits")


class PackedLayer(NamedTuple):
    """The tensors NAME.PART of a checkpoint."""

    checkpoint: Checkpoint
    name: str

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.checkpoint

    def read(self, part: str) -> Tensor:
        return self.checkpoint[self._key(part)]

    def on_meta(self, part: str) -> Tensor:
        return self.checkpoint.on_meta(self._key(part))

    def _key(self, part: str) -> str:
        key = f"{self.name}.{part}"
        if key not in self.checkpoint:
            raise ValueError(f"the checkpoint lacks {key!r}")
        return key

    def matrix_shape(self, part: str) -> torch.Size:
        shape = self.on_meta(part).shape
        if len(shape) != 2 or 0 in shape:
            raise unsupported(f"{self._key(part)!r} in shape {list(shape)}")
        return shape

    def check_words(self, part: str, *shape: int) -> None:
        words = self.on_meta(part)
        if words.dtype != torch.int32 or words.shape != shape:
            raise unsupported(
                f"an unknown packing: {self._key(part)!r} is {words.dtype} {list(words.shape)} "
                f"and not torch.int32 {list(shape)}"
            )

    def scale_dtype(self, part: str) -> torch.dtype:
        dtype = self.on_meta(part).dtype
        if dtype not in DTYPES:
            raise unsupported(f"{self._key(part)!r} in {dtype} and not {list_dtypes(DTYPES)}")
        return dtype

    def group_size(self, width: int, groups: int, named_sizes: Iterable[int]) -> int:
        """Only the config can tell the size if the last group is short."""
        sizes = {size for size in named_sizes if size > 0 and ceil_div(width, size) == groups}
        if width % groups == 0 and (groups == 1 or sizes <= {width // groups}):
            return width // groups
        if len(sizes) != 1:
            raise unsupported(f"groups of an unknown size in {self.name!r}")
        return sizes.pop()

    def check_groups_are_in_order(self, part: str, width: int, group_size: int) -> None:
        """The part, if it is there, has the group of each column."""
        if self.has(part):
            in_order = torch.arange(width, device="cpu") // group_size
            if not torch.equal(self.read(part).long(), in_order):
                raise unsupported(
                    f"groups of scattered columns (desc_act or actorder) in {self._key(part)!r}"
                )


class PackedLayout(NamedTuple):
    bits: int
    features: int
    width: int
    group_size: int
    scale_dtype: torch.dtype
    is_symmetric: bool  # as far as is known without reading the zero points

    def empty(self) -> QuantizedTensor:
        """On the meta device."""
        fields = torch.empty(self.features, self.width, dtype=torch.uint8, device="meta")
        groups = (self.features, ceil_div(self.width, self.group_size))
        scale = fields.new_empty(groups, dtype=self.scale_dtype)
        data = fields.new_empty(self.features, ceil_div(self.width * self.bits, 8))
        offset = None if self.is_symmetric else scale.float()
        return self.tensor_of(data.view(torch.int8) if self.bits == 8 else data, scale, offset)

    def tensor_of(self, data: Tensor, scale: Tensor, offset: Tensor | None) -> QuantizedTensor:
        shape = torch.Size((self.features, self.width))
        format = f"int{self.bits}"
        return QuantizedTensor(data, scale, offset, format, self.group_size, shape, scale.dtype)


class Unpacked(NamedTuple):
    fields: Tensor  # uint8 [features, width]
    scale: Tensor  # [features, groups]
    zero_points: Tensor | None  # uint8 [features, groups]


class PackedFormat(abc.ABC):
    """It is made from a quantization_config, which it refuses if dsops cannot follow it."""

    title: str
    codes_part: str
    scale_part: str
    other_parts: tuple[str, ...]

    @abc.abstractmethod
    def __init__(self, config: Mapping[str, object]) -> None: ...

    @abc.abstractmethod
    def layout(self, layer: PackedLayer) -> PackedLayout:
        """Also checks that the layer's tensors fit together."""

    @abc.abstractmethod
    def unpack(
        self, layer: PackedLayer, layout: PackedLayout, device: torch.device
    ) -> Unpacked: ...

    def read(
        self, layer: PackedLayer, layout: PackedLayout, device: torch.device
    ) -> QuantizedTensor:
        fields, scale, zero_points = self.unpack(layer, layout, device)
        data = pack_codes(to_signed(fields, layout.bits), f"int{layout.bits}")
        offset = None
        if zero_points is not None and (zero_codes := to_signed(zero_points, layout.bits)).any():
            offset = -zero_codes.float() * scale.float()
        return layout.tensor_of(data, scale, offset)
