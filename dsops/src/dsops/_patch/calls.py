"""When a module's call may be skipped, and which tensors the kernels take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Linear, Module, functional
from torch.nn.modules import linear as linear_source
from torch.nn.modules import module as module_source

from dsops._core.launch import DTYPES
from dsops._core.modules import has_hooks

# Keywords that transformers hands from a model's call to each layer and to the loss.
COMMON_KEYWORDS = frozenset(
    (
        *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
        *("use_cache", "is_causal", "position_ids", "cache_position", "token_type_ids"),
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
    )
)
LOSS_KEYWORDS = frozenset(("num_items_in_batch", "ignore_index", "shift_labels"))


def _if_torchs(function: Any, source: Any) -> Any:
    """None if another library has already replaced the function."""
    return function if getattr(function, "__globals__", None) is vars(source) else None


_MODULE_CALL = _if_torchs(Module.__call__, module_source)
_MODULE_CALL_IMPL = _if_torchs(Module._call_impl, module_source)
_LINEAR_FORWARD = _if_torchs(Linear.forward, linear_source)
_LINEAR = torch._C._nn.linear


def only_runs_forward(module: Module) -> bool:
    """Whether calling the module does nothing but run the forward of its class."""
    kind, attributes = type(module), module.__dict__
    return (
        kind.__call__ is _MODULE_CALL
        and kind._call_impl is _MODULE_CALL_IMPL
        and "_compiled_call_impl" not in attributes
        and not has_hooks(attributes)
    )


def called(module: Module) -> Callable[..., Any]:
    """The module, or its forward if a call would only add its microseconds to that."""
    return module.forward if only_runs_forward(module) else module


def linear_is_torchs() -> bool:
    return Linear.forward is _LINEAR_FORWARD and functional.linear is _LINEAR


def plain_parameters(layer: Any) -> dict[str, Any] | None:
    """The weight and the bias, if calling the layer is torch's product with them."""
    if type(layer) is not Linear or not (linear_is_torchs() and only_runs_forward(layer)):
        return None
    attributes = layer.__dict__
    parameters: dict[str, Any] = attributes["_parameters"]
    if "weight" in attributes or "bias" in attributes:
        return None
    return parameters if "weight" in parameters and "bias" in parameters else None


def is_servable(x: Any) -> bool:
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
