"""Loads the quantized weights of a checkpoint in another library's format."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch

from dsops._quant.tensor import QuantizedTensor
from dsops._quant.transformers.checkpoint import Checkpoint
from dsops._quant.transformers.conversions import Conversion, Rules
from dsops._quant.transformers.loader import StoredLoader, StoredWeight
from dsops._quant.transformers.packed import compressed_tensors
from dsops._quant.transformers.packed.awq import Awq
from dsops._quant.transformers.packed.format import (
    PackedFormat,
    PackedLayer,
    PackedLayout,
    unsupported,
)
from dsops._quant.transformers.packed.gptq import Gptq
from dsops._quant.transformers.packed.rows import Rows, llama4_rules, numbered_rows, rows_in

_FORMATS: dict[str, type[PackedFormat]] = {
    compressed_tensors.METHOD: compressed_tensors.CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
}


def format_of(config: Mapping[str, Any]) -> PackedFormat:
    method = config.get("quant_method")
    if method not in _FORMATS:
        raise ValueError(
            f"the checkpoint was quantized by the method {method!r}, and dsops reads only "
            f"{', '.join(_FORMATS)} and its own. Load the unquantized model instead."
        )
    return _FORMATS[method](config)


def _joined(pieces: list[QuantizedTensor]) -> QuantizedTensor:
    """One piece after another. A piece has no offsets if its own were all zero."""
    if any(q.offset is not None for q in pieces):
        for q in pieces:
            if q.offset is None:
                q.offset = torch.zeros_like(q.scale, dtype=torch.float32)
    return torch.cat(pieces)  # type: ignore[arg-type,return-value]


class PackedLoader(StoredLoader):
    def __init__(
        self, format: PackedFormat, model: Any, checkpoint: Checkpoint, rules: Rules
    ) -> None:
        self.format, self.checkpoint = format, checkpoint
        self.rules = [*rules.all, *llama4_rules(model)]
        self.converter = Rules(model, self.rules)
        suffix = f".{format.codes_part}"
        # By the key that its wide weight would have.
        self.layers = {
            key.removesuffix(suffix) + ".weight": PackedLayer(checkpoint, key.removesuffix(suffix))
            for key in checkpoint
            if key.endswith(suffix)
        }
        if not self.layers:
            raise ValueError(f"the config names {format.title}, and no key ends in {suffix!r}")
        parts = (format.codes_part, format.scale_part, *format.other_parts)
        self.keys = {f"{layer.name}.{part}" for layer in self.layers.values() for part in parts}

        conversions = self.converter.conversions({*self.layers, *(checkpoint.keys() - self.keys)})
        used_keys = {key for conversion in conversions.values() for key in conversion.patterns}
        self._check_leftovers(checkpoint.keys() - self.keys - used_keys, used_keys)
        weights = {
            name: self._stored_weight(model, name, conversion)
            for name, conversion in conversions.items()
            if self.layers.keys() & conversion.patterns.keys()
        }
        super().__init__(model, weights)
        self.provided = conversions.keys()
        self.check_unused([self.layers[key].name for key in self.layers.keys() - used_keys])

    def _check_leftovers(self, unused_keys: Collection[str], used_keys: Collection[str]) -> None:
        """A tensor that has no place in the model may still be needed for the right result."""
        for key in sorted(unused_keys):
            layer_name, _, part = key.rpartition(".")
            wide_key = f"{layer_name}.weight"
            is_of_a_used_layer = wide_key in self.layers and wide_key in used_keys
            if is_of_a_used_layer and part == "bias" and not self.checkpoint[key].any():
                self.keys.add(key)  # some writers give every layer a bias
            elif is_of_a_used_layer:
                raise unsupported(f"the tensor {key!r} in a quantized layer")
            elif part == self.format.scale_part:
                raise unsupported(f"scales outside a packed layer, as for activations, in {key!r}")

    def _trace(self, name: str, conversion: Conversion, layouts: list[PackedLayout]) -> Rows:
        numbered, first = {}, 0
        for key, layout in zip(conversion.patterns, layouts, strict=True):
            numbered[key] = numbered_rows([layout.features], first)
            first += layout.features
        refusal = unsupported(f"quantized layers that transformers reshapes into {name!r}")
        try:
            rows = rows_in(self.converter.convert(conversion, name, numbered.__getitem__))
        except (IndexError, KeyError, RuntimeError, ValueError) as error:
            raise refusal from error
        if rows is None:
            raise refusal
        return rows

    def _stored_weight(self, model: Any, name: str, conversion: Conversion) -> StoredWeight:
        if isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Embedding):
            raise unsupported(f"a quantized embedding in {name!r}")
        if wide_keys := conversion.patterns.keys() - self.layers.keys():
            raise unsupported(f"{min(wide_keys)!r} wide and other parts of {name!r} quantized")
        layers = [self.layers[key] for key in conversion.patterns]
        layouts = [self.format.layout(layer) for layer in layers]
        first = layouts[0]
        if first.bits == 4 and first.group_size % 2 and first.group_size < first.width:
            raise unsupported(f"int4 in groups of {first.group_size}, an odd size, in {name!r}")
        if conversion.converter is None:
            return StoredWeight(
                first.empty(), False, lambda device: self.format.read(layers[0], first, device)
            )
        if len({(x.bits, x.width, x.group_size, x.scale_dtype) for x in layouts}) > 1:
            raise unsupported(f"different schemes in the parts of {name!r}")

        def read(device: torch.device) -> QuantizedTensor:
            numbers = self._trace(name, conversion, layouts).numbers.to(device)
            pieces = zip(layers, layouts, strict=True)
            return _joined([self.format.read(*piece, device) for piece in pieces])[numbers]

        numbers, is_transposed = self._trace(name, conversion, layouts)
        empty = first._replace(features=numbers.numel()).empty()
        empty = empty._map_parts(lambda part: part.unflatten(0, numbers.shape))
        shape = torch.Size((*numbers.shape, first.width))
        return StoredWeight(dataclasses.replace(empty, shape=shape), is_transposed, read)
