"""The quantizer through which `from_pretrained` loads a model that dsops quantized.

Before loading, each layer that the checkpoint holds quantized is replaced by a placeholder whose
state_dict has the checkpoint's keys. transformers fills and places those like any other tensors,
and afterwards each placeholder becomes a QuantizedLinear.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module, Parameter
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from dsops._quant import frozen, load_hooks
from dsops._quant.layer import QuantizedLinear
from dsops._quant.layer_choice import wide_weight
from dsops._quant.pretrained import models_in
from dsops._quant.state_dict import flatten_state_dict, unflatten_state_dict
from dsops._quant.tensor import QuantizedTensor, check_same_layout
from dsops._quant.transformers.checkpoint import quantized_weights
from dsops._quant.transformers.saving import METHOD, update_configs


class _StoredParts(Module):
    """Has a buffer for each tensor that a quantized weight is stored as."""

    _is_hf_initialized = True  # so the initializer of a module around it does not write to it

    def __init__(self, q: QuantizedTensor) -> None:
        super().__init__()
        self.shape, self.dtype = q.shape, q.dtype
        for key, part in flatten_state_dict({"": q}).items():
            self.register_buffer(key.removeprefix("."), part.to("meta"))


class _Placeholder(Module):
    # accelerate's hooks keep the forward that they find, so this is already the final one.
    forward = QuantizedLinear.forward

    def __init__(self, q: QuantizedTensor, bias: Parameter | None) -> None:
        super().__init__()
        self.expected = q
        self.out_features, self.in_features = q.shape
        self.weight = _StoredParts(q)
        self.register_parameter("bias", bias)

    def become_layer(self, name: str) -> None:
        """In place, so that the hooks of a device_map stay on it."""
        parts = {f"{name}.{key}": part for key, part in self.weight.named_buffers()}
        if any(part.is_meta for part in parts.values()):
            raise ValueError(
                f"the quantized weight of {name!r} was not loaded. It cannot be offloaded, so "
                "leave out offload_buffers=True."
            )
        q = unflatten_state_dict(parts)[name]
        check_same_layout(q, self.expected)
        q = q.to(self.expected.dtype)
        del self.weight, self.expected
        layer: Any = self
        layer.__class__ = QuantizedLinear
        layer.set_weight("weight", q)


def _key_translator(model: Any) -> Callable[[str], str]:
    """From a checkpoint's key to the model's, for a tensor that is not joined or split."""
    conversions = get_model_conversion_mapping(model)
    renamings = [rule for rule in conversions if isinstance(rule, WeightRenaming)]
    model_keys = dict.fromkeys(model.state_dict(), True)
    model_keys |= {f"{key}.data": True for key in model_keys}

    def translate(key: str) -> str:
        renamed, _ = rename_source_key(key, renamings, [], model.base_model_prefix, model_keys)
        if renamed not in model_keys and key in model_keys:
            return key
        return str(renamed)

    return translate


def _insert_placeholders(model: Any, paths: list[str]) -> None:
    stored = quantized_weights(paths)
    translate = _key_translator(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    unused = []
    for stored_name, q in stored.items():
        name = translate(f"{stored_name}.data").removesuffix(".weight.data")
        if name not in modules:
            unused.append(stored_name)  # such as a head that this class lacks
            continue
        weight = wide_weight(modules[name])
        if weight is None or weight.shape != q.shape:
            raise ValueError(
                f"the checkpoint has a quantized weight of shape {list(q.shape)} for {name!r}, "
                "which is no linear layer of that shape. Load it with the config that it was "
                "saved with."
            )
        placeholder = _Placeholder(q.to(weight.dtype), modules[name].bias)
        parent_name, _, child_name = name.rpartition(".")
        setattr(modules[parent_name], child_name, placeholder)
    if unused and len(unused) == len(stored):
        raise ValueError(
            f"{type(model).__name__} has none of the checkpoint's quantized layers, such as "
            f"{min(unused)!r}. Load it with the class that it was saved from."
        )


def _check_shapes(model: Any, shapes: dict[str, torch.Size]) -> None:
    """Under a quantizer, transformers compares no shapes."""
    for name, parameter in model.named_parameters():
        if parameter.shape != shapes.get(name, parameter.shape):
            raise ValueError(
                f"the checkpoint has {name!r} in shape {list(parameter.shape)}; expected "
                f"{list(shapes[name])}. Load it with the config that it was saved with, and then "
                "replace that layer."
            )


def _check_biases_were_loaded(placeholders: dict[str, _Placeholder]) -> None:
    """transformers initializes no layer of ours, so a missing bias would be unwritten memory."""
    for name, layer in placeholders.items():
        if layer.bias is None or hasattr(layer, "_hf_hook"):  # accelerate copies without the flag
            continue
        if not getattr(layer.bias, "_is_hf_initialized", False):
            raise ValueError(f"state lacks '{name}.bias'")


@register_quantization_config(METHOD)
class DsopsConfig(QuantizationConfigMixin):  # type: ignore[misc,unused-ignore]
    def __init__(self, **stored: Any) -> None:
        vars(self).update(stored)


@register_quantizer(METHOD)
class DsopsQuantizer(HfQuantizer):  # type: ignore[misc,unused-ignore]
    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        paths = kwargs.get("checkpoint_files")
        if not paths:
            raise ValueError(
                "from_pretrained needs the files of a model that dsops quantized. For a state "
                "dict, use from_config, dsops.quantize_model and load_state_dict."
            )
        _insert_placeholders(model, paths)
        self.shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        # The placeholders declare their dtypes. With this flag set, transformers would instead
        # ignore the requested dtype for every tensor that it renames.
        self.pre_quantized = False
        return model

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        _check_shapes(model, self.shapes)
        layers = {name: m for name, m in model.named_modules() if isinstance(m, _Placeholder)}
        _check_biases_were_loaded(layers)
        for name, placeholder in layers.items():
            placeholder.become_layer(name)

        # From here on it is what quantize_model gives. transformers would refuse to cast a model
        # that has a quantizer, or to train its head, and would ignore the state_dict given to save.
        model.is_quantized = False
        for attribute in ("hf_quantizer", "quantization_method"):
            vars(model).pop(attribute, None)
        for submodel in models_in(model):
            vars(submodel.config).pop("quantization_config", None)
        update_configs(model)
        frozen.guard_layers(model, layers.values())
        load_hooks.install(model)
        return model
