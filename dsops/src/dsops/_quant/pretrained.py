"""Reads and completes the transformers models inside a module."""

import inspect
import sys
from typing import Any

import torch
from torch.nn import Module

from dsops._quant.live_objects import instances_of
from dsops._quant.module import QuantizedModule


def _pretrained_model_class() -> type[Module] | None:
    """PreTrainedModel, if it has been imported."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def models_in(module: Module) -> list[Any]:
    """Outer models come before the models that they contain."""
    model_class = _pretrained_model_class()
    if model_class is None:
        return []
    return [submodule for submodule in module.modules() if isinstance(submodule, model_class)]


def outermost_model(module: Module) -> Module:
    """The largest transformers model that this module is a part of, or else the module.

    A user may quantize only a part, such as the language model, and then save the whole.
    """
    model_class = _pretrained_model_class()
    if model_class is None:
        return module
    constructed = [model for model in instances_of(model_class) if "_modules" in vars(model)]
    enclosing = [model for model in constructed if module in model.modules()]
    return max(enclosing, key=lambda model: len(list(model.modules())), default=module)


def _takes_tokens(model: Any) -> bool:
    if model.main_input_name != "input_ids":
        return False
    try:
        model.get_input_embeddings()
    except NotImplementedError:  # it joins several models, as CLIP does
        return False
    return True


def token_model(module: Module) -> Any:
    """The outermost transformers model in this module that takes tokens, or None."""
    return next(filter(_takes_tokens, models_in(module)), None)


def forward_options(module: Module) -> dict[str, Any]:
    """A block is run twice on each input, so it must not add to a cache."""
    models = models_in(module)
    if not models:
        return {}
    parameters = inspect.signature(module.forward).parameters
    passes_on = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    has_cache = "use_cache" in inspect.signature(models[0].forward).parameters
    return {"use_cache": False} if "use_cache" in parameters or (passes_on and has_cache) else {}


def decoder_tokens(model: Any, ids: Any) -> Any:
    """An encoder's tokens, brought into its decoder's vocabulary, which may be smaller."""
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.Embedding):
            return ids % module.num_embeddings
    return ids


def random_inputs(model: Any, count: int = 4, length: int = 128) -> dict[str, Any]:
    """Keywords for a token model, which are the same each time.

    As in text, a token's frequency falls with its number. A sequence starts as the model expects.
    """
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or 0
    if positions > 0:
        length = min(length, max(positions - 2, 1))  # some models count from 2
    vocabulary = len(model.get_input_embeddings().weight)
    generator = torch.Generator().manual_seed(0)
    exponents = torch.rand(count, length, generator=generator, dtype=torch.float32, device="cpu")
    commonest = min(
        vocabulary, 256
    )  # the first tokens are mostly single bytes, so are not favoured
    ids = (
        (commonest * ((1 + vocabulary / commonest) ** exponents - 1))
        .long()
        .clamp(0, vocabulary - 1)
    )
    first_token = getattr(config, "bos_token_id", None)
    if isinstance(first_token, int) and 0 <= first_token < vocabulary:
        ids[:, 0] = first_token
    inputs = {"input_ids": ids, **forward_options(model)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = decoder_tokens(model, ids)
    return inputs


def kept_in_fp32(module: Module) -> set[str]:
    """The names of the parts that a model's authors found too sensitive for half precision."""
    names: set[str] = set()
    for model in models_in(module):
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
            names.update(getattr(model, attribute, None) or ())
    return names


def _was_loaded(parameter: Any) -> bool:
    """from_pretrained sets this flag on what it reads from the checkpoint."""
    return bool(getattr(parameter, "_is_hf_initialized", False))


def is_only_constructed(module: Module) -> bool:
    """Whether it is a transformers model that did not come from from_pretrained."""
    return bool(models_in(module)) and not any(map(_was_loaded, module.parameters()))


def newly_initialized_layers(module: Module) -> set[Module]:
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


def _initialize_meta_buffers(layer: Module, model: Any, device: torch.device) -> None:
    meta_buffers = {}
    for name in layer._non_persistent_buffers_set:
        buffer = layer._buffers.get(name)
        if buffer is not None and buffer.is_meta:
            meta_buffers[name] = buffer
    if not meta_buffers:
        return
    with torch.inference_mode(False):  # so that `_version` counts the writes
        allocated = {name: torch.empty_like(b, device=device) for name, b in meta_buffers.items()}
        layer._buffers.update(allocated)
        with torch.no_grad():
            model._init_weights(layer)
    for name, buffer in allocated.items():
        if layer._buffers[name] is buffer and buffer._version == 0:
            layer._buffers[name] = meta_buffers[name]  # never pass unwritten memory for values


def compute_meta_buffers(module: Module, device: torch.device) -> None:
    """Gives values to the buffers that no checkpoint holds, such as rotary frequencies."""
    innermost_model = {}
    for model in models_in(module):
        for layer in model.modules():
            innermost_model[layer] = model
    for layer, model in innermost_model.items():
        has_loaded_weights = not all(parameter.is_meta for parameter in layer.parameters())
        # The initializer would overwrite loaded weights, and does not know quantized ones.
        if not has_loaded_weights and not isinstance(layer, torch.nn.Linear | QuantizedModule):
            _initialize_meta_buffers(layer, model, device)
