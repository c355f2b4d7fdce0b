"""Makes `load_state_dict` leave a quantized model ready to run."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch.nn import Module, Parameter

from dsops._quant import pretrained
from dsops._quant import state_dict as _state
from dsops._quant.layer import QuantizedLinear
from dsops._quant.layer_choice import wide_weight
from dsops._quant.quantize import dequantize


def _assign_tied_parameters(model: Module, state: dict[str, Any], prefix: str) -> None:
    """A safetensors file has a tied weight under one name, and assign=True would untie it."""
    keys_by_parameter: dict[Parameter, list[str]] = defaultdict(list)
    for module_name, module in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter.is_meta:
                keys_by_parameter[parameter].append(f"{module_name}.{name}".removeprefix("."))
    for parameter, keys in keys_by_parameter.items():
        stored = [state[key] for key in keys if key in state]
        if len(keys) > 1 and stored and all(stored[0].equal(other) for other in stored[1:]):
            state.update(dict.fromkeys(keys, Parameter(stored[0], parameter.requires_grad)))


def _prepare_model(
    model: Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    loaded_layers = {
        key: layer
        for name, layer in model.named_modules()
        if isinstance(layer, QuantizedLinear)
        for key in (f"{prefix}{name}.weight.data", f"{prefix}{name}.weight")
        if key in state
    }
    if any(layer._has_default_mode for layer in loaded_layers.values()):
        model.eval()  # as from_pretrained does
    if metadata.get("assign_to_params_buffers") and state:
        _assign_tied_parameters(model, state, prefix)
        if loaded_layers:
            pretrained.compute_meta_buffers(model, state[next(iter(loaded_layers))].device)


def _dequantize_stored_weight(layer: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The checkpoint may come from a model in which this layer was quantized."""
    name = prefix + "weight"
    if name + _state.LAYOUT_SUFFIX not in state or wide_weight(layer) is None:
        return
    parts = {key: state.pop(key) for key in list(state) if key.startswith(name + ".")}
    weight = dequantize(_state.unflatten_state_dict(parts)[name])
    is_transposed = not hasattr(layer, "in_features")  # GPT-2's Conv1D
    state[name] = weight.T.contiguous() if is_transposed else weight


def _add_once(module: Module, hook: Any) -> None:
    installed = [getattr(each, "hook", each) for each in module._load_state_dict_pre_hooks.values()]
    if hook not in installed:
        module._register_load_state_dict_pre_hook(hook, with_module=True)


def install(model: Module, left_for_training: Collection[str] = ()) -> None:
    _add_once(model, _prepare_model)
    for name in left_for_training:
        _add_once(model.get_submodule(name), _dequantize_stored_weight)
