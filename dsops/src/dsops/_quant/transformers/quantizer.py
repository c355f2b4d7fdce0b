"""The quantizer through which `from_pretrained` loads a model with quantized weights.

1. The model is on the meta device. A Loader finds its targets, which become quantized modules.
2. transformers loads everything else. It is shown neither the quantized weights nor their keys in
   the checkpoint. To it they are buffers without stored values, so it only gives them a device.
3. The Loader fills them.
"""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.nn import Module
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from dsops._quant.layer import QuantizedLinear
from dsops._quant.pretrained import models_in
from dsops._quant.replace import Replacer
from dsops._quant.transformers.checkpoint import Checkpoint
from dsops._quant.transformers.conversions import Rules
from dsops._quant.transformers.loader import Loader
from dsops._quant.transformers.own_loader import OwnLoader
from dsops._quant.transformers.saving import METHOD

_HIDDEN_KEY = "loaded_by_dsops"


class _HideKeys(WeightRenaming):  # type: ignore[misc,unused-ignore]
    """Gives these keys a name that transformers is told to ignore."""

    def __init__(self, keys: Collection[str]) -> None:
        super().__init__(_HIDDEN_KEY, _HIDDEN_KEY)
        self.hidden_keys = keys

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return _HIDDEN_KEY if source_key in self.hidden_keys else source_key, None


def _apply_dtype_plan(model: Any) -> None:
    """Some models keep a few layers in fp32, which transformers arranges only as it loads them."""
    plan = model._get_dtype_plan(model.config.dtype) if hasattr(model, "_get_dtype_plan") else {}
    for pattern, dtype in plan.items():
        for name, parameter in model.named_parameters():
            if parameter.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                parameter.data = parameter.data.to(dtype)


def _insert_empty_weights(model: Any, loader: Loader) -> None:
    replacer = Replacer(model)
    empty_weights = [loader.empty_weights(target) for target in loader.targets]
    for target, weights in zip(loader.targets, empty_weights, strict=True):
        module: Any = replacer.replace(target, weights)
        module._save_to_state_dict = functools.partial(Module._save_to_state_dict, module)
        # With offload_buffers=True, accelerate would fail on a missing offset.
        module._non_persistent_buffers_set -= {k for k, b in module._buffers.items() if b is None}
        if isinstance(module, QuantizedLinear):
            module._is_hf_initialized = True  # so that no initializer works on its weight
            bias_name = f"{target.module_name}.bias"
            if module.bias is not None and bias_name not in loader.provided:
                raise ValueError(f"state lacks {bias_name!r}")


def _check_shapes(model: Any, shapes: dict[str, torch.Size]) -> None:
    """Under a quantizer, some versions of transformers compare no shapes."""
    for name, parameter in model.named_parameters():
        if parameter.shape != shapes.get(name, parameter.shape):
            raise ValueError(
                f"the checkpoint has {name!r} in shape {list(parameter.shape)}; expected "
                f"{list(shapes[name])}. Load it with the config that it was saved with, and then "
                "replace that layer."
            )


def _remove_quantizer(model: Any) -> None:
    """Makes the model like one from quantize_model.

    transformers would refuse to cast a model that has a quantizer, or to train its head, and would
    ignore the state_dict given to save.
    """
    model.is_quantized = False
    for attribute in ("hf_quantizer", "quantization_method"):
        vars(model).pop(attribute, None)
    for submodel in models_in(model):
        vars(submodel.config).pop("quantization_config", None)


@register_quantization_config(METHOD)
class DsopsConfig(QuantizationConfigMixin):  # type: ignore[misc,unused-ignore]
    def __init__(self, **stored: Any) -> None:
        vars(self).update(stored)

    def make_loader(self, model: Any, checkpoint: Checkpoint, rules: Rules) -> Loader:
        return OwnLoader(model, checkpoint, rules)


def config_with(make_loader: Callable[[Any, Checkpoint, Rules], Loader]) -> Any:
    """A `quantization_config` with which `from_pretrained` uses another Loader."""

    class Config(DsopsConfig):
        def make_loader(self, model: Any, checkpoint: Checkpoint, rules: Rules) -> Loader:
            return make_loader(model, checkpoint, rules)

    return Config(quant_method=METHOD)


@register_quantizer(METHOD)
class DsopsQuantizer(HfQuantizer):  # type: ignore[misc,unused-ignore]
    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self.model, self.paths = model, kwargs.get("checkpoint_files")
        if not self.paths:
            raise ValueError(
                "from_pretrained needs the files of a model that dsops quantized. For a state "
                "dict, use from_config, dsops.quantize_model and load_state_dict."
            )
        # Otherwise transformers would ignore the requested dtype for each key that it renames.
        self.pre_quantized = False
        return model

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """Step 1. In the hook above, torch's defaults and tie_weights are still overridden."""
        model, config = self.model, self.quantization_config
        assert isinstance(config, DsopsConfig) and self.paths
        _apply_dtype_plan(model)
        rules = Rules(model, weight_conversions)
        self.loader = config.make_loader(model, Checkpoint(self.paths), rules)
        _insert_empty_weights(model, self.loader)
        self.shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self.ignored_keys = model._keys_to_ignore_on_load_unexpected
        collection = (
            set if isinstance(self.ignored_keys, set) else list
        )  # it depends on the version
        model._keys_to_ignore_on_load_unexpected = collection(
            [*(self.ignored_keys or ()), _HIDDEN_KEY]
        )
        return [_HideKeys(self.loader.keys), *self.loader.rules]

    def get_weight_conversions(self) -> list[Any]:
        """The first releases of transformers 5 call this instead, and only add what it returns."""
        return self.update_weight_conversions(get_model_conversion_mapping(self.model))[:1]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        _check_shapes(model, self.shapes)
        _remove_quantizer(model)
        model._keys_to_ignore_on_load_unexpected = self.ignored_keys
        if used_rules := getattr(model, "_weight_conversions", None):
            model._weight_conversions = [r for r in used_rules if not isinstance(r, _HideKeys)]
        for target in self.loader.targets:
            vars(model.get_submodule(target.module_name)).pop("_save_to_state_dict", None)
        with torch.no_grad():
            self.loader.fill()
        return model
