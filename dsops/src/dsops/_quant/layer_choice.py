"""Decides which of a model's weights are quantized, and so frozen, and says why others are not."""

import functools
from collections import Counter
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter, Sequential

from dsops._core.launch import DTYPES
from dsops._core.modules import unpatched_class
from dsops._quant import experts, pretrained, weight_use
from dsops._quant.layer import QuantizedLinear
from dsops._quant.module import QuantizedModule

_PEFT_PATTERNS = ("lora_*", "modules_to_save")
_HEAD_PATTERNS = ("*head", "*heads", "classifier")
_SMALLEST_MATRIX_SIDE = 16  # below this, a parameter that is no layer's weight is left alone

# Why a weight stays wide. The first three are the user's own choice.
SKIPPED, TRAINABLE, ADAPTER = "named in skip", "trainable beside frozen ones", "part of an adapter"
_EMBEDDING, _CONVOLUTION, _ROUTER = "an embedding", "a convolution", "a router"
_TIED, _OUTPUT_LAYER = "tied to another weight", "the output layer"
_OUTSIDE_BLOCKS, NEW = "outside the blocks", "not in the checkpoint"
_NOT_MULTIPLIED = "used outside matrix products"
_SENSITIVE = "kept in fp32 by the model"
_NOT_SEEN = "no linear layer's, and not seen in use"


class Target(NamedTuple):
    """A module, and those of its own weights that are to be quantized."""

    module_name: str
    base: type[QuantizedModule]  # a QuantizedLinear replaces the module; others are mixed in
    is_transposed: dict[str, bool]  # by weight

    def weight_names(self) -> list[str]:
        return [f"{self.module_name}.{name}" for name in self.is_transposed]


class Choice(NamedTuple):
    targets: list[Target]
    reasons: dict[str, str]  # by name, for each matrix that stays wide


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


def _own_matrices(module: Module) -> dict[str, Any]:
    if wide_weight(module) is not None:
        return {"weight": module.weight}
    is_layer = isinstance(module, torch.nn.Linear | torch.nn.Embedding)
    return {
        name: parameter
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dim() >= 2
        and (is_layer or sorted(parameter.shape)[-2] >= _SMALLEST_MATRIX_SIDE)
    }


def _layers(module: Module) -> set[Module]:
    """The modules in this one that may multiply by a matrix of their own."""
    return {
        layer
        for layer in module.modules()
        if isinstance(layer, QuantizedModule) or (_own_matrices(layer) and not _other_kind(layer))
    }


def _other_kind(module: Module) -> str | None:
    if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
        return _EMBEDDING
    if isinstance(module, torch.nn.modules.conv._ConvNd):
        return _CONVOLUTION
    return None


def _body_layers(model: Module) -> set[Module]:
    """The layers of the model's blocks, as opposed to its heads and projections.

    A block is a module in a ModuleList or Sequential. A model with no blocks has the layers that
    it lists directly as its body, and a model with no such list has all of its layers.
    """
    all_layers = _layers(model)
    listed_modules: set[Module] = set()
    for module in model.modules():
        if isinstance(module, ModuleList | Sequential):
            listed_modules.update(module.children())
    layers_in_blocks: set[Module] = set()
    for block in listed_modules:
        if block._modules.keys() - {"parametrizations"}:  # a layer with those is still bare
            layers_in_blocks |= _layers(block)

    body = layers_in_blocks or (listed_modules & all_layers) or all_layers
    for name, child in model.named_children():
        if any(fnmatchcase(name, pattern) for pattern in _HEAD_PATTERNS):
            body = body - _layers(child)
    return body


def _expert_counts(module: Module) -> Iterator[int]:
    for name, child in module.named_children():
        if isinstance(child, ModuleList | torch.nn.ModuleDict) and "expert" in name:
            yield len(child)
        elif isinstance(child, QuantizedModule):
            yield from (shape[0] for _, _, shape, _ in child._layouts.values() if len(shape) == 3)
        elif count := experts.stack_size(child):
            yield count


def _routers(model: Module) -> set[Module]:
    """A small error in a router's scores sends a token to other experts, and routers are small.

    One is known by its name, or as a lone matrix beside experts, with a score for each or for one.
    """
    routers: set[Module] = set()
    for parent in model.modules():
        counts = set(_expert_counts(parent))
        for name, child in parent.named_children():
            matrices = [parameter for parameter in child.parameters() if parameter.dim() >= 2]
            is_lone_matrix = len(matrices) == 1 and matrices[0].dim() == 2
            if "router" in name or (counts and is_lone_matrix and len(matrices[0]) in {1, *counts}):
                routers.update(child.modules())
    return routers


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


def _reasons_by_place(model: Module, skip: Collection[str] | None) -> dict[Module, str]:
    """The modules that stay wide because of what or where they are."""
    wants_heads_too = skip is not None and len(skip) == 0
    output_layer, body, routers = _output_layer(model), _body_layers(model), _routers(model)
    new_layers = pretrained.newly_initialized_layers(model)
    reasons = {}
    for name, module in model.named_modules():
        if any(_is_within(name, pattern) for pattern in skip or ()):
            reasons[module] = SKIPPED
        elif any(_is_within(name, pattern) for pattern in _PEFT_PATTERNS):
            reasons[module] = ADAPTER
        elif kind := _other_kind(module):
            reasons[module] = kind
        elif module in routers:
            reasons[module] = _ROUTER
        elif module is output_layer and skip is None:
            reasons[module] = _OUTPUT_LAYER
        elif module is not output_layer and module not in body and not wants_heads_too:
            reasons[module] = _OUTSIDE_BLOCKS
        elif module in new_layers and not wants_heads_too:
            reasons[module] = NEW
    return reasons


class _Chooser:
    def __init__(self, model: Module, skip: Collection[str] | None) -> None:
        self.model = model
        self.reasons_by_place = _reasons_by_place(model, skip)
        self.owner_counts: Counter[Any] = Counter()
        for module in model.modules():
            self.owner_counts.update(module.parameters(recurse=False))

    @functools.cached_property
    def uses(self) -> dict[Parameter, weight_use.Use]:
        """Most models have only linear layers and known experts, and need not be run."""
        return weight_use.observe(pretrained.outermost_model(self.model)) or {}

    def _reason_by_use(self, name: str, parameter: Parameter) -> str | None:
        if any(_is_within(name, pattern) for pattern in pretrained.kept_in_fp32(self.model)):
            return _SENSITIVE
        use = self.uses.get(parameter, weight_use.Use())
        if use.otherwise:
            return _NOT_MULTIPLIED
        is_plain = type(parameter) is Parameter and parameter.dtype in DTYPES
        return None if use.in_products and is_plain else _NOT_SEEN

    def choose(self, name: str, module: Any) -> tuple[Target | None, dict[str, str]]:
        """What is quantized of a module's own matrices, and the reason for each of the others."""
        matrices = _own_matrices(module)
        if self.reasons_by_place.get(module) == _ROUTER:  # which may be smaller than any other
            matrices = {key: p for key, p in module.named_parameters(recurse=False) if p.dim() == 2}
        if module in self.reasons_by_place:
            return None, dict.fromkeys(matrices, self.reasons_by_place[module])
        if isinstance(module, QuantizedModule):
            layouts = module._layouts if module._was_rewritten else {}
            orders = {key: layout.is_transposed for key, layout in layouts.items()}
            return Target(name, type(module), orders) if orders else None, {}
        if any(self.owner_counts[parameter] > 1 for parameter in matrices.values()):
            return None, dict.fromkeys(matrices, _TIED)
        if wide_weight(module) is not None:
            is_conv1d = not isinstance(module, torch.nn.Linear)
            return Target(name, QuantizedLinear, {"weight": is_conv1d}), {}
        if form := experts.experts_form(module):
            return Target(name, form.base, dict.fromkeys(form.names, form.is_transposed)), {}

        orders, reasons = {}, {}
        for key, parameter in matrices.items():
            if reason := self._reason_by_use(f"{name}.{key}", parameter):
                reasons[key] = reason
            else:
                orders[key] = self.uses[parameter].is_transposed
        return Target(name, QuantizedModule, orders) if orders else None, reasons


def _is_frozen(model: Module, target: Target) -> bool:
    module = model.get_submodule(target.module_name)
    return not any(getattr(module, name).requires_grad for name in target.is_transposed)


def choose_weights(model: Module, skip: Collection[str] | None) -> Choice:
    if isinstance(skip, str):
        skip = [skip]
    _check_skip(model, skip or ())
    chooser = _Chooser(model, skip)
    targets, reasons = [], {}
    for module_name, module in model.named_modules():
        target, own_reasons = chooser.choose(module_name, module)
        if target:
            targets.append(target)
        for name, reason in own_reasons.items():
            reasons[f"{module_name}.{name}".removeprefix(".")] = reason

    # Every weight requires a gradient at first. Once some are frozen, the rest are meant to train.
    frozen_targets = [target for target in targets if _is_frozen(model, target)]
    for target in targets:
        if frozen_targets and not _is_frozen(model, target):
            reasons |= dict.fromkeys(target.weight_names(), TRAINABLE)
    return Choice(frozen_targets or targets, reasons)
