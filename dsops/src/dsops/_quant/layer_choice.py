"""Decides which of a model's linear layers are quantized, and so frozen."""

from collections import Counter
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Sequential

from dsops._core.modules import unpatched_class
from dsops._quant import pretrained
from dsops._quant.layer import QuantizedLinear

_PEFT_PATTERNS = ("lora_*", "modules_to_save")
_HEAD_PATTERNS = ("*head", "*heads", "classifier")


class Choice(NamedTuple):
    """Names of layers. Those that are skipped or tied are in neither list."""

    to_quantize: list[str]
    left_for_training: list[str]


def wide_weight(layer: Any) -> Tensor | None:
    """The unquantized weight as [features, columns], or None if this is no plain linear layer.

    A subclass may compute anything, so it does not count.
    """
    layer_class = unpatched_class(layer)
    if layer_class is torch.nn.Linear:
        return layer.weight  # type: ignore[no-any-return]
    if (layer_class.__module__, layer_class.__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return layer.weight.T  # type: ignore[no-any-return]
    return None


def _is_within(module_name: str, pattern: str) -> bool:
    """Whether the pattern matches the module or one around it, by whole parts of the name."""
    return fnmatchcase(f".{module_name}.", f"*.{pattern}.*")


def _linear_layers(module: Module) -> set[Module]:
    return {
        layer
        for layer in module.modules()
        if isinstance(layer, QuantizedLinear) or wide_weight(layer) is not None
    }


def _body_layers(model: Module) -> set[Module]:
    """The linear layers of the model's blocks, as opposed to its heads and projections.

    A block is a module in a ModuleList or Sequential. A model with no blocks has the layers that
    it lists directly as its body, and a model with no such list has all of its layers.
    """
    all_layers = _linear_layers(model)
    listed_modules: set[Module] = set()
    for module in model.modules():
        if isinstance(module, ModuleList | Sequential):
            listed_modules.update(module.children())
    layers_in_blocks: set[Module] = set()
    for block in listed_modules - all_layers:
        layers_in_blocks |= _linear_layers(block)

    body = layers_in_blocks or (listed_modules & all_layers) or all_layers
    for name, child in model.named_children():
        if any(fnmatchcase(name, pattern) for pattern in _HEAD_PATTERNS):
            body = body - _linear_layers(child)
    return body


def _output_layer(model: Any) -> Module | None:
    """A language model's projection to its vocabulary."""
    if not hasattr(model, "get_output_embeddings"):
        return None
    layer = model.get_output_embeddings()
    return layer if isinstance(layer, Module) else None


def _check_skip(model: Module, skip: Collection[str]) -> None:
    names = [name for name, _ in model.named_modules()]
    for pattern in skip:
        if not any(_is_within(name, pattern) for name in names):
            raise ValueError(f"skip has {pattern!r}, which is no module of the model")


def _candidates(model: Module, skip: Collection[str] | None) -> dict[str, Any]:
    """By name, the wide linear layers that are not skipped, tied or a part of an adapter."""
    skipped_patterns = (*(skip or ()), *_PEFT_PATTERNS)
    skipped_layer = _output_layer(model) if skip is None else None
    owner_counts: Counter[Any] = Counter()
    for module in model.modules():
        owner_counts.update(module.parameters(recurse=False))

    candidates = {}
    for name, layer in model.named_modules():
        if wide_weight(layer) is None or layer is skipped_layer:
            continue
        is_tied = owner_counts[layer.weight] > 1
        if not is_tied and not any(_is_within(name, pattern) for pattern in skipped_patterns):
            candidates[name] = layer
    return candidates


def _pretrained_layers(model: Module) -> set[Module]:
    """The layers that fine-tuning would not train from scratch, as it does a new classifier."""
    layers = _body_layers(model)
    output_layer = _output_layer(model)
    if output_layer is not None:
        layers.add(output_layer)
    return layers - pretrained.newly_initialized_layers(model)


def choose_layers(model: Module, skip: Collection[str] | None) -> Choice:
    if isinstance(skip, str):
        skip = [skip]
    _check_skip(model, skip or ())
    candidates = _candidates(model, skip)
    names = list(candidates)
    wants_heads_too = skip is not None and len(skip) == 0
    if not wants_heads_too:
        pretrained_layers = _pretrained_layers(model)
        names = [name for name in names if candidates[name] in pretrained_layers]
    # Every weight requires a gradient at first. Once some are frozen, the rest are meant to train.
    frozen_names = [name for name in names if not candidates[name].weight.requires_grad]
    to_quantize = frozen_names or names
    return Choice(to_quantize, left_for_training=sorted(candidates.keys() - set(to_quantize)))
