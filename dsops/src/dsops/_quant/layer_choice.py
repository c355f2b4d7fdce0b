"""Decides which of a model's linear layers are quantized, and so frozen."""

from collections import Counter
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Sequential

from dsops._core.modules import own_class
from dsops._quant import pretrained
from dsops._quant.layer import QuantizedLinear

_PEFT_LAYERS = ("lora_*", "modules_to_save")
_HEAD_NAMES = ("*head", "*heads", "classifier")


class Choice(NamedTuple):
    """Names of layers. Those that are skipped or tied are in neither list."""

    to_quantize: list[str]
    left_for_training: list[str]


def wide_weight(layer: Any) -> Tensor | None:
    """As [features, columns]. A subclass may compute anything, so it does not count."""
    kind = own_class(layer)
    if kind is torch.nn.Linear:
        return layer.weight  # type: ignore[no-any-return]
    is_gpt2s = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
    return layer.weight.T if is_gpt2s else None


def _is_within(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _linear_layers(module: Module) -> set[Module]:
    return {
        layer
        for layer in module.modules()
        if isinstance(layer, QuantizedLinear) or wide_weight(layer) is not None
    }


def _body(model: Module) -> set[Module]:
    """The linear layers of the model's blocks, as opposed to its heads and projections.

    A block is a module in a ModuleList or Sequential. A model with no blocks has the layers that
    it lists directly as its body, and a model with no such list has all of its layers.
    """
    layers = _linear_layers(model)
    lists = [module for module in model.modules() if isinstance(module, ModuleList | Sequential)]
    items = {item for each_list in lists for item in each_list.children()}
    in_blocks = {layer for block in items - layers for layer in _linear_layers(block)}
    body = in_blocks or (items & layers) or layers
    for name, child in model.named_children():
        if any(fnmatchcase(name, pattern) for pattern in _HEAD_NAMES):
            body = body - _linear_layers(child)
    return body


def _output_layers(model: Any) -> list[Module]:
    """A language model's projection to its vocabulary."""
    layer = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return [layer] if isinstance(layer, Module) else []


def _not_skipped(model: Module, skip: Collection[str] | None) -> dict[str, Any]:
    """By name, the wide linear layers that are not skipped, tied or a part of an adapter."""
    modules = dict(model.named_modules())
    for pattern in skip or ():
        if not any(_is_within(name, pattern) for name in modules):
            raise ValueError(f"skip has {pattern!r}, which is no module of the model")
    patterns = (*(skip or ()), *_PEFT_LAYERS)
    skipped_by_default = _output_layers(model) if skip is None else []
    owner_counts = Counter(
        parameter for module in modules.values() for parameter in module.parameters(recurse=False)
    )
    return {
        name: layer
        for name, layer in modules.items()
        if wide_weight(layer) is not None
        and owner_counts[layer.weight] <= 1
        and layer not in skipped_by_default
        and not any(_is_within(name, pattern) for pattern in patterns)
    }


def choose(model: Module, skip: Collection[str] | None) -> Choice:
    skip = [skip] if isinstance(skip, str) else skip
    candidates = _not_skipped(model, skip)
    names = list(candidates)
    if skip is None or len(skip) > 0:
        trained = _body(model) | set(_output_layers(model))
        trained -= pretrained.newly_initialized(model)
        names = [name for name in names if candidates[name] in trained]
    # Every weight requires a gradient at first. Once some are frozen, the rest are meant to train.
    frozen_names = [name for name in names if not candidates[name].weight.requires_grad]
    to_quantize = frozen_names or names
    return Choice(to_quantize, sorted(candidates.keys() - set(to_quantize)))
