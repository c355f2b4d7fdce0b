"""Prepares a quantized model for `save_pretrained`."""

import importlib.util
from collections.abc import Collection
from typing import Any

from torch.nn import Module

from dsops._quant.module import QuantizedModule, stored_name
from dsops._quant.pretrained import models_in

METHOD = "dsops"
CONFIG_VERSION = 1


def without_converters_of(keys: Collection[str], rules: list[Any]) -> list[Any]:
    """transformers' rules, less those that would join or split one of these keys on saving."""
    from transformers.core_model_loading import WeightConverter

    def converts_a_key(rule: Any) -> bool:
        if not isinstance(rule, WeightConverter):
            return False
        reverse = rule.reverse_transform()
        return any(reverse.rename_source_key(key)[1] for key in keys)

    return [rule for rule in rules if not converts_a_key(rule)]


def default_rules(model: Any) -> list[Any]:
    """The rules that save_pretrained reverses for a model that was only constructed."""
    from transformers import core_model_loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    prefix_change = getattr(core_model_loading, "PrefixChange", ())
    rules = get_model_conversion_mapping(model, add_legacy=False)
    return [rule for rule in rules if not isinstance(rule, prefix_change)]


def _keep_quantized_weights_whole(model: Any, code_keys: list[str]) -> None:
    """On saving, transformers joins or splits some weights to match the original checkpoint.

    It would do the same to codes, scales and layouts, so those conversions are dropped.
    """
    if importlib.util.find_spec("transformers.core_model_loading") is None:
        return  # transformers 4 converts nothing
    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = default_rules(model)
    kept = without_converters_of(code_keys, rules)
    if len(kept) < len(rules):
        model._weight_conversions = kept


def _code_keys(model: Module) -> list[str]:
    """The state dict's key for the codes of each quantized weight."""
    return [
        f"{module_name}.{stored_name(name, layout.is_transposed)}.data"
        for module_name, module in model.named_modules()
        if isinstance(module, QuantizedModule)
        for name, layout in module._layouts.items()
    ]


def _mark_model(model: Any, code_keys: list[str]) -> None:
    """Each layer's format is stored beside its codes, so the config only names dsops."""
    entry = {"version": CONFIG_VERSION, "to_load": "import dsops before from_pretrained"}
    existing = dict(getattr(model.config, "quantization_config", None) or {})
    if METHOD in existing:
        entry |= existing[METHOD]
    elif existing:
        entry["also_quantized_by"] = str(existing.get("quant_method"))
    model.config.quantization_config = {METHOD: entry}
    _keep_quantized_weights_whole(model, code_keys)


def update_configs(module: Module) -> None:
    """Marks the config of each transformers model in this module that has a quantized layer.

    A model with none loses the mark, which it has if it shares or copied a quantized one's config.
    """
    for model in reversed(models_in(module)):  # an outer model has the last word on a shared config
        quantization_config = getattr(getattr(model, "config", None), "quantization_config", None)
        if code_keys := _code_keys(model):
            _mark_model(model, code_keys)
        elif isinstance(quantization_config, dict) and METHOD in quantization_config:
            del model.config.quantization_config
