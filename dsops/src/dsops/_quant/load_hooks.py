"""Makes `load_state_dict` leave a quantized model ready to run."""

from collections import defaultdict
from typing import Any

from torch.nn import Module, Parameter

from dsops._quant import pretrained
from dsops._quant.layer_choice import wide_weight
from dsops._quant.module import QuantizedModule, stored_name
from dsops._quant.quantize import dequantize
from dsops._quant.state_dict import LAYOUT_SUFFIX, pop_weight


def _keys_of_meta_parameters(model: Module, prefix: str) -> dict[Parameter, list[str]]:
    """A tied parameter has several keys."""
    keys: dict[Parameter, list[str]] = defaultdict(list)
    for module_name, module in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter.is_meta:
                keys[parameter].append(f"{module_name}.{name}".removeprefix("."))
    return keys


def _tie_stored_parameters(model: Module, state: dict[str, Any], prefix: str) -> None:
    """A safetensors file has a tied weight under one name, and assign=True would untie it."""
    for parameter, keys in _keys_of_meta_parameters(model, prefix).items():
        stored = [state[key] for key in keys if key in state]
        if len(keys) > 1 and stored and all(stored[0].equal(other) for other in stored[1:]):
            shared = Parameter(stored[0], parameter.requires_grad)
            for key in keys:
                state[key] = shared


def _stored_layers(model: Module, state: dict[str, Any], prefix: str) -> dict[str, QuantizedModule]:
    """The quantized layers that have a weight in the state dict, by its key."""
    layers: dict[str, QuantizedModule] = {}
    for module_name, module in model.named_modules():
        if isinstance(module, QuantizedModule):
            for name, layout in module._layouts.items():
                key = f"{prefix}{module_name}.{stored_name(name, layout.is_transposed)}"
                layers |= dict.fromkeys(state.keys() & {key, f"{key}.data"}, module)
    return layers


def prepare_model(
    model: Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """The hook for a whole model."""
    stored_layers = _stored_layers(model, state, prefix)
    if any(layer._has_default_mode for layer in stored_layers.values()):
        model.eval()  # as from_pretrained does
    if metadata.get("assign_to_params_buffers") and state:
        _tie_stored_parameters(model, state, prefix)
        if stored_layers:
            first_key = next(iter(stored_layers))
            pretrained.compute_meta_buffers(model, state[first_key].device)


def dequantize_stored_weight(layer: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The hook for a layer that was left wide, as the checkpoint may hold it quantized."""
    name = prefix + "weight"
    if name + LAYOUT_SUFFIX not in state or wide_weight(layer) is None:
        return
    weight = dequantize(pop_weight(state, name))
    is_transposed = not hasattr(layer, "in_features")  # GPT-2's Conv1D
    state[name] = weight.T.contiguous() if is_transposed else weight


def _add_once(module: Module, hook: Any) -> None:
    for registered in module._load_state_dict_pre_hooks.values():
        if getattr(registered, "hook", registered) is hook:  # torch keeps it in a wrapper
            return
    module._register_load_state_dict_pre_hook(hook, with_module=True)


def install(model: Module) -> None:
    _add_once(model, prepare_model)
    for layer in model.modules():
        if wide_weight(layer) is not None:
            _add_once(layer, dequantize_stored_weight)
