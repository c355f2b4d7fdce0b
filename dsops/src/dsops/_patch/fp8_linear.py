"""Linear layers whose products run in fp8 while they train."""

import functools
from typing import Any

from torch.nn import Linear, Module

from dsops._core import autocast, modes
from dsops._fp8 import casts, layers, products
from dsops._patch import calls, probe
from dsops._patch.guard import Guard
from dsops._patch.shared_input import SharedInput
from dsops._patch.swap import Methods, Replacement

# Below these, the casts take longer than the products save on the GPU.
MIN_FEATURES = 512
MIN_ROWS = 512


def _reason_to_leave(out_features: int, in_features: int) -> str | None:
    if min(out_features, in_features) < MIN_FEATURES:
        return f"fp8 is no faster with under {MIN_FEATURES} features"
    if out_features % casts.MULTIPLE or in_features % casts.MULTIPLE:
        return f"fp8 needs its features in multiples of {casts.MULTIPLE}"
    return None


def can_multiply(x: Any, weight: Any, width: int) -> bool:
    """Whether fp8 serves a product with x's rows, dtype and device, and `width` columns."""
    if not (calls.kernels_accept(x) and calls.kernels_accept(weight)):
        return False
    if not modes.are_plain_tensors((x, weight)) or modes.in_transform():
        return False
    if weight.dim() != 2 or weight.shape[1] != width or _reason_to_leave(*weight.shape):
        return False
    if x.numel() < max(MIN_ROWS * x.shape[-1], 1) or weight.device != x.device:
        return False
    if weight.dtype is not x.dtype and not autocast.is_enabled_for(x):
        return False
    products.check_device(x)
    return True


def _make_methods(original: Any, _: Guard) -> Methods:
    @functools.wraps(original.forward)
    def forward(self: Any, input: Any) -> Any:
        if not (self.training and calls.linear_is_unmodified()):
            return original.forward(self, input)
        is_shared = isinstance(input, SharedInput)
        x = input.plain() if is_shared else input
        weight = self.weight
        if not (calls.kernels_accept(x) and can_multiply(x, weight, x.shape[-1])):
            return original.forward(self, input)
        if is_shared and input.can_continue():
            return input.fp8_linear(weight, self.bias)
        (x,) = autocast.cast_for_matmul(x)
        return layers.linear(x, weight, self.bias)

    return {"forward": forward, "_dsops_trains_in_fp8": True}


def output_layers(model: Module) -> set[Module]:
    """They include the layer that an adapter wraps."""
    found: set[Module] = set()
    for module in model.modules():
        get_layer: Any = getattr(type(module), "get_output_embeddings", None)
        layer = get_layer(module) if get_layer else None
        if isinstance(layer, Module):
            found.update(layer.modules())
    return found


def match(module: Module) -> dict[Module, Replacement]:
    class_name = type(module).__name__
    if type(module) is not Linear:
        if isinstance(module, Linear) or class_name == "Conv1D":
            raise probe.Unsuitable(f"fp8 takes only a torch.nn.Linear, and this is a {class_name}")
        return {}
    if reason := _reason_to_leave(module.out_features, module.in_features):
        raise probe.Unsuitable(reason)
    return {module: Replacement("fp8 products in training", _make_methods)}
