"""A causal language model: its loss, and the output layer that feeds the loss.

The model gets another loss_function (causal_loss.py). If it only hands its logits to that, its
output layer is patched too, to return logits that are not computed yet (logits.py).
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from dsops._core import autocast, modes
from dsops._core.modules import has_hooks, unpatched_class
from dsops._patch import calls, causal_loss, probe
from dsops._patch.guard import Guard
from dsops._patch.head_probe import LogitsUse, find_logits_use
from dsops._patch.logits import deferred_linear
from dsops._patch.swap import Methods, Replacement, replacement_of
from dsops._patch.verify import verify_function

_FUSED_LOSS = "linear_cross_entropy"


class _ThreadState(threading.local):
    ends_in_our_loss = False  # whether the forward pass that is running will call dsops's loss


_thread = _ThreadState()


def _make_model_methods(original: Any, guard: Guard, model_loss: Callable[..., Any]) -> Methods:
    parameter_names = list(inspect.signature(original.forward).parameters)
    labels_position = parameter_names.index("labels") - 1  # not counting self

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[labels_position] if labels_position < len(args) else kwargs.get("labels")
        if labels is None or modes.is_compiling():
            return original.forward(self, *args, **kwargs)
        outer_value = _thread.ends_in_our_loss
        _thread.ends_in_our_loss = self.loss_function is our_loss
        try:
            return original.forward(self, *args, **kwargs)
        finally:
            _thread.ends_in_our_loss = outer_value

    def our_loss(logits: Any, labels: Any, *args: Any, **kwargs: Any) -> Any:
        options = causal_loss.parse_call(logits, labels, *args, **kwargs)
        if options is None or not guard(None):  # this guard is about the function, not a module
            return model_loss(logits, labels, *args, **kwargs)
        return causal_loss.compute(logits, labels, options)

    def get_loss_function(self: Any) -> Any:
        current = original.loss_function.fget(self)
        return our_loss if current is model_loss else current

    return {"forward": forward, "loss_function": original.loss_function.getter(get_loss_function)}


def _is_plain(layer: Any) -> bool:
    """Hooks and FSDP's views may take the weight away when the layer returns."""
    return (
        not has_hooks(layer.__dict__)
        and calls.linear_is_unmodified()
        and type(layer.weight) is Parameter
        and layer.weight.dim() == 2
        and (layer.bias is None or type(layer.bias) is Parameter)
    )


def _can_multiply(parameter: Tensor, x: Tensor) -> bool:
    if parameter.device != x.device:
        return False
    if parameter.dtype is x.dtype:
        return True
    return autocast.is_enabled_for(x) and calls.kernels_accept(parameter)


def _can_defer(layer: Any, x: Any) -> bool:
    if modes.is_compiling() or not _thread.ends_in_our_loss or not torch.is_grad_enabled():
        return False
    if not (_is_plain(layer) and calls.kernels_accept(x)) or modes.needs_dispatcher((x,)):
        return False
    classes, width = layer.weight.shape
    if x.shape[-1] != width or not _can_multiply(layer.weight, x):
        return False
    if x.numel() <= width * width:  # the logits are no larger than a copy of the weight
        return False
    if x.is_cuda and torch.cuda.is_current_stream_capturing():  # each replay has other logits
        return False
    return layer.bias is None or (layer.bias.shape == (classes,) and _can_multiply(layer.bias, x))


def _make_output_layer_methods(original: Any, _: Guard) -> Methods:
    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and _can_defer(self, args[0]):
            return deferred_linear(args[0], self.weight, self.bias)
        return original.forward(self, *args, **kwargs)

    return {"forward": forward}


def output_layer(model: Any) -> Any:
    return model.get_output_embeddings()


def expects_deferred_logits(module: Module) -> bool:
    """Whether this is a model that was patched together with its output layer."""
    replacement = replacement_of(module)
    return replacement is not None and replacement.description == _FUSED_LOSS


def is_patched_output_layer(module: Module) -> bool:
    replacement = replacement_of(module)
    return replacement is not None and replacement.make_methods is _make_output_layer_methods


def defers_logits(layer: Module) -> bool:
    return is_patched_output_layer(layer) and _is_plain(layer)


def match(module: Module) -> dict[Module, Replacement]:
    model_class: Any = type(module)
    if not isinstance(getattr(model_class, "loss_function", None), property):
        return {}
    if "labels" not in inspect.signature(model_class.forward).parameters:
        return {}
    layer = output_layer(module)
    if layer is None:
        return {}
    if "loss_function" not in inspect.unwrap(model_class.forward).__code__.co_names:
        raise probe.Unsuitable("its forward has a loss of its own, and calls no loss_function")
    model_loss = module.loss_function
    snapshot, _ = verify_function(causal_loss.check_is_equivalent, model_loss)
    with probe.isolated():
        use = find_logits_use(module, layer)
    if use is LogitsUse.UNKNOWN_ARGUMENTS:
        raise probe.Unsuitable("it gives its loss_function arguments that dsops does not know")

    is_linear = unpatched_class(layer) is Linear and "forward" not in vars(layer)
    if use is LogitsUse.LOSS_ONLY and is_linear:
        return {
            module: Replacement(_FUSED_LOSS, _make_model_methods, (model_loss,), snapshot),
            layer: Replacement("logits that are computed when read", _make_output_layer_methods),
        }
    return {module: Replacement("cross_entropy", _make_model_methods, (model_loss,), snapshot)}
