"""Reads and completes the transformers models inside a module."""

import sys
from typing import Any

import torch
from torch.nn import Module

from dsops._quant.live_objects import instances_of


def _model_class() -> type[Module] | None:
    """PreTrainedModel, if it has been imported."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def models_in(module: Module) -> list[Any]:
    """Outer models come before the models that they contain."""
    kind = _model_class()
    if kind is None:
        return []
    return [each for each in module.modules() if isinstance(each, kind)]


def whole_model(module: Module) -> Module:
    """The outermost transformers model that this module is a part of, or else the module.

    A user may quantize only a part, such as the language model, and then save the whole.
    """
    kind = _model_class()
    if kind is None:
        return module
    constructed = [model for model in instances_of(kind) if "_modules" in vars(model)]
    around = [model for model in constructed if module in model.modules()]
    return max(around, key=lambda model: len(list(model.modules())), default=module)


def _was_loaded(parameter: Any) -> bool:
    """from_pretrained sets this flag on what it reads from the checkpoint."""
    return bool(getattr(parameter, "_is_hf_initialized", False))


def is_only_constructed(module: Module) -> bool:
    """Whether it is a transformers model that did not come from from_pretrained."""
    return bool(models_in(module)) and not any(map(_was_loaded, module.parameters()))


def newly_initialized(module: Module) -> set[Module]:
    """The layers of a loaded model whose weights were not in its checkpoint."""
    layers = set()
    for model in models_in(module):
        if any(map(_was_loaded, model.parameters())):
            for layer in model.modules():
                weight = layer._parameters.get("weight")
                if weight is not None and not _was_loaded(weight):
                    layers.add(layer)
    return layers


def tie_meta_weights(module: Module) -> None:
    """Some ways of constructing a model on the meta device leave its tied weights apart."""
    for model in models_in(module):
        if all(parameter.is_meta for parameter in model.parameters()):
            model.tie_weights()


def compute_meta_buffers(module: Module, device: torch.device) -> None:
    """Gives values to the buffers that no checkpoint holds, such as rotary frequencies."""
    closest_model = {layer: model for model in models_in(module) for layer in model.modules()}
    for layer, model in closest_model.items():
        buffers = {name: layer._buffers.get(name) for name in layer._non_persistent_buffers_set}
        on_meta = {name: b for name, b in buffers.items() if b is not None and b.is_meta}
        has_loaded_weights = not all(parameter.is_meta for parameter in layer.parameters())
        # The initializer would overwrite loaded weights, and does not know dsops's own layers.
        if not on_meta or has_loaded_weights or isinstance(layer, torch.nn.Linear):
            continue
        with torch.inference_mode(False):  # so that writes are counted
            empty = {name: torch.empty_like(b, device=device) for name, b in on_meta.items()}
            layer._buffers.update(empty)
            with torch.no_grad():
                model._init_weights(layer)
        for name, buffer in empty.items():
            if layer._buffers[name] is buffer and buffer._version == 0:
                layer._buffers[name] = on_meta[name]  # never pass unwritten memory for values
