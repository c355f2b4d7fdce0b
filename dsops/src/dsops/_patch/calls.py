"""When a module's call may be skipped, and which tensors the kernels take."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Linear, Module, functional
from torch.nn.modules import linear as linear_source
from torch.nn.modules import module as module_source

from dsops._core.launch import DTYPES
from dsops._core.modules import has_hooks
from dsops._quant.layer import QuantizedLinear

# Keywords that transformers hands from a model's call to each layer and to the loss.
COMMON_KEYWORDS = frozenset(
    (
        "cache_position",
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "is_causal",
        "max_length_k",
        "max_length_q",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "seq_idx",
        "token_type_ids",
        "use_cache",
    )
)
LOSS_KEYWORDS = frozenset(("num_items_in_batch", "ignore_index", "shift_labels"))


def _if_defined_in(python_module: ModuleType, function: Any) -> Any:
    """The function, or None if another library has already put one in the place of torch's."""
    return function if getattr(function, "__globals__", None) is vars(python_module) else None


_MODULE_CALL = _if_defined_in(module_source, Module.__call__)
_MODULE_CALL_IMPL = _if_defined_in(module_source, Module._call_impl)
_LINEAR_FORWARD = _if_defined_in(linear_source, Linear.forward)
_QUANTIZED_FORWARD = QuantizedLinear.forward
FUNCTIONAL_LINEAR = torch._C._nn.linear


def only_runs_forward(module: Module) -> bool:
    """Whether calling the module does nothing but run the forward of its class."""
    module_class, attributes = type(module), module.__dict__
    return (
        module_class.__call__ is _MODULE_CALL
        and module_class._call_impl is _MODULE_CALL_IMPL
        and "_compiled_call_impl" not in attributes
        and not has_hooks(attributes)
    )


def quickest_callable(module: Module) -> Callable[..., Any]:
    """The module, or its forward if a call would only add its microseconds to that."""
    return module.forward if only_runs_forward(module) else module


def linear_is_unmodified() -> bool:
    return Linear.forward is _LINEAR_FORWARD and functional.linear is FUNCTIONAL_LINEAR


def _is_fp8_class(layer_class: Any) -> bool:
    body = layer_class.__dict__
    return "_dsops_trains_in_fp8" in body and body["forward"] is body["_dsops_forward"]


def is_plain_linear(layer: Any) -> bool:
    """Whether calling the layer does nothing but a product, which may be in fp8."""
    is_linear = type(layer) is Linear or _is_fp8_class(type(layer))
    return is_linear and linear_is_unmodified() and only_runs_forward(layer)


def is_plain_fp8_linear(layer: Any) -> bool:
    return type(layer) is not Linear and is_plain_linear(layer) and layer.training


def plain_linear_parameters(layer: Any) -> dict[str, Any] | None:
    """The weight and the bias, if calling the layer does nothing but torch's product."""
    if not is_plain_linear(layer) or (type(layer) is not Linear and layer.training):
        return None
    attributes = layer.__dict__
    parameters: dict[str, Any] = attributes["_parameters"]
    if "weight" in attributes or "bias" in attributes:
        return None
    if "weight" not in parameters or "bias" not in parameters:
        return None
    return parameters


def is_plain_quantized_linear(layer: Any) -> bool:
    """Whether calling the layer does nothing but dsops's product. Calibration observes layers."""
    return (
        type(layer) is QuantizedLinear
        and QuantizedLinear.forward is _QUANTIZED_FORWARD
        and only_runs_forward(layer)
        and not layer._observers
    )


def kernels_accept(x: Any) -> bool:
    """Other input, such as float64 or one with a forward-mode tangent, goes to the model's code."""
    return (
        isinstance(x, Tensor)
        and x.dtype in DTYPES
        and (x.is_cuda or x.is_cpu)
        and x.layout is torch.strided
        and not x.is_nested
        and x.dim() > 0
        and forward_ad._current_level < 0
    )
