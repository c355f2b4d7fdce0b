"""Quantizer and transformer kernels for PyTorch, on CPU and GPU."""

from dsops import _transformers, nn, optim
from dsops._linear import linear
from dsops._loss import cross_entropy, linear_cross_entropy
from dsops._norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from dsops._patch import patch, unpatch
from dsops._pointwise import bias_dropout_add, bias_gelu, geglu, swiglu
from dsops._quantize import add_rms_norm_quantize, dequantize, quantize, swiglu_quantize
from dsops._quantize_model import quantize_model
from dsops._quantized import QuantizedTensor
from dsops._rotary import rotary, rotary_qk
from dsops._softmax import softmax
from dsops._state import flatten_state_dict, unflatten_state_dict

__version__ = "0.1.0"

__all__ = [
    "QuantizedTensor",
    "add_layer_norm",
    "add_rms_norm",
    "add_rms_norm_quantize",
    "bias_dropout_add",
    "bias_gelu",
    "cross_entropy",
    "dequantize",
    "flatten_state_dict",
    "geglu",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "nn",
    "optim",
    "patch",
    "quantize",
    "quantize_model",
    "rms_norm",
    "rotary",
    "rotary_qk",
    "softmax",
    "swiglu",
    "swiglu_quantize",
    "unflatten_state_dict",
    "unpatch",
]

_transformers.register_on_import()
