"""Registers dsops with transformers, whichever of the two packages is imported first.

Three functions are wrapped. Each acts as before on any model that dsops has not quantized.
"""

import functools
import importlib.abc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dsops._quant.module import QuantizedModule
from dsops._quant.state_dict import LAYOUT_SUFFIX
from dsops._quant.transformers.saving import CONFIG_VERSION, METHOD, update_configs

_MODELING_MODULE = "transformers.modeling_utils"


def import_transformers(function_name: str) -> Any:
    """For a function of dsops that cannot do without it."""
    try:
        transformers = importlib.import_module("transformers")
    except ModuleNotFoundError as error:
        raise ImportError(f"{function_name} needs transformers. Install it.") from error
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise RuntimeError(
            f"transformers is {transformers.__version__}; {function_name} needs version 5 or later "
            "for a quantized model. Upgrade transformers."
        )
    return transformers


def _select_our_quantizer(quantization_config: dict[str, Any]) -> None:
    """Makes a config that dsops saved into one that selects dsops's quantizer."""
    import_transformers("from_pretrained")
    stored_version = quantization_config[METHOD].get("version")
    if stored_version != CONFIG_VERSION:
        raise ValueError(
            f"this model's quantization_config has version {stored_version}, and this dsops reads "
            f"version {CONFIG_VERSION}. Upgrade dsops."
        )
    if other_method := quantization_config[METHOD].get("also_quantized_by"):
        raise ValueError(
            f"this model was quantized by {other_method} and by dsops, and from_pretrained can use "
            "only one quantizer. Load the original model and quantize it again."
        )
    importlib.import_module("dsops._quant.transformers.quantizer")  # which registers it
    quantization_config["quant_method"] = METHOD


def _wrap_quantizer_lookup() -> None:
    registry = sys.modules.get("transformers.quantizers.auto")
    auto_quantizer: Any = getattr(registry, "AutoHfQuantizer", None)
    transformers_check = getattr(auto_quantizer, "supports_quant_method", None)
    if transformers_check is None:
        return  # this transformers refuses the checkpoint by itself

    def supports_quant_method(quantization_config_dict: Any) -> Any:
        if isinstance(quantization_config_dict, dict) and METHOD in quantization_config_dict:
            _select_our_quantizer(quantization_config_dict)
        return transformers_check(quantization_config_dict)

    auto_quantizer.supports_quant_method = staticmethod(supports_quant_method)


def _wrap_save_pretrained(model_class: Any) -> None:
    """Layers may have been added or removed by hand since quantize_model marked the config."""
    transformers_save = model_class.save_pretrained

    @functools.wraps(transformers_save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        update_configs(self)
        return transformers_save(self, *args, **kwargs)

    model_class.save_pretrained = save_pretrained


def _ignored_quantized_weights(model: Any, loading_info: dict[str, Any]) -> bool:
    has_layouts = any(key.endswith(LAYOUT_SUFFIX) for key in loading_info["unexpected_keys"])
    return has_layouts and not any(isinstance(m, QuantizedModule) for m in model.modules())


def _our_quantization_config() -> Any:
    stored: dict[str, Any] = {METHOD: {"version": CONFIG_VERSION}}
    _select_our_quantizer(stored)
    return sys.modules["dsops._quant.transformers.quantizer"].DsopsConfig(**stored)


def _wrap_from_pretrained(model_class: Any) -> None:
    """Quantized weights may come with a config that does not name dsops, such as the wide model's.

    transformers then fills their layers at random, so the load is repeated with our quantizer.
    """
    transformers_load = model_class.from_pretrained.__func__

    @functools.wraps(transformers_load)
    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        wants_info = kwargs.pop("output_loading_info", False)
        model, info = transformers_load(cls, *args, output_loading_info=True, **kwargs)
        if _ignored_quantized_weights(model, info):
            if kwargs.get("quantization_config") is not None:
                raise ValueError("dsops quantized this model, so leave out quantization_config.")
            del model
            kwargs["quantization_config"] = _our_quantization_config()
            model, info = transformers_load(cls, *args, output_loading_info=True, **kwargs)
        return (model, info) if wants_info else model

    model_class.from_pretrained = classmethod(from_pretrained)


def _register(modeling: ModuleType) -> None:
    _wrap_quantizer_lookup()
    _wrap_save_pretrained(modeling.PreTrainedModel)
    _wrap_from_pretrained(modeling.PreTrainedModel)


class _RegisteringLoader:
    """Runs the module's real loader, and then registers."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _register(module)


class _ModelingFinder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != _MODELING_MODULE:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(fullname, path, target)
            if spec is not None:
                loader: Any = _RegisteringLoader(spec.loader)
                spec.loader = loader
                return spec
        return None


def register_on_import() -> None:
    """Importing transformers' models takes seconds, so this waits until transformers does."""
    if modeling := sys.modules.get(_MODELING_MODULE):
        _register(modeling)
    else:
        sys.meta_path.insert(0, _ModelingFinder())
