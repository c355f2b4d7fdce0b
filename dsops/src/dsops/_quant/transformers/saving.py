"""Prepares a quantized model for `save_pretrained`."""

import importlib.util
from typing import Any

from torch.nn import Module

from dsops._quant.layer import QuantizedLinear
from dsops._quant.pretrained import models_in

METHOD = "dsops"
CONFIG_VERSION = 1


def _keep_quantized_weights_whole(model: Any, layer_names: list[str]) -> None:
    """On saving, transformers joins or splits some weights to match the original checkpoint.

    It would do the same to codes, scales and layouts, so those conversions are dropped.
    """
    if importlib.util.find_spec("transformers.core_model_loading") is None:
        return  # transformers 4 converts nothing
    from transformers import core_model_loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:  # these are what save_pretrained would use
        prefix_change = getattr(core_model_loading, "PrefixChange", ())
        conversions = [
            conversion
            for conversion in get_model_conversion_mapping(model, add_legacy=False)
            if not isinstance(conversion, prefix_change)
        ]

    def converts_a_quantized_weight(conversion: Any) -> bool:
        if not isinstance(conversion, core_model_loading.WeightConverter):
            return False
        reverse = conversion.reverse_transform()
        return any(reverse.rename_source_key(f"{name}.weight.data")[1] for name in layer_names)

    kept = [conversion for conversion in conversions if not converts_a_quantized_weight(conversion)]
    if len(kept) < len(conversions):
        model._weight_conversions = kept


def _mark_model(model: Any, layer_names: list[str]) -> None:
    """Each layer's format is stored beside its codes, so the config only names dsops."""
    entry = {"version": CONFIG_VERSION, "to_load": "import dsops before from_pretrained"}
    existing = dict(getattr(model.config, "quantization_config", None) or {})
    if METHOD in existing:
        entry |= existing[METHOD]
    elif existing:
        entry["also_quantized_by"] = str(existing.get("quant_method"))
    model.config.quantization_config = {METHOD: entry}
    _keep_quantized_weights_whole(model, layer_names)


def update_configs(module: Module) -> None:
    """Marks the config of each transformers model in this module that has a quantized layer.

    A model with none loses the mark, which it has if it shares or copied a quantized one's config.
    """
    for model in reversed(models_in(module)):  # an outer model has the last word on a shared config
        names = [name for name, m in model.named_modules() if isinstance(m, QuantizedLinear)]
        quantization_config = getattr(getattr(model, "config", None), "quantization_config", None)
        if names:
            _mark_model(model, names)
        elif isinstance(quantization_config, dict) and METHOD in quantization_config:
            del model.config.quantization_config
