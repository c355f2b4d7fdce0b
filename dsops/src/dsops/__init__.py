"""Quantizer and transformer kernels for PyTorch, on CPU and GPU."""

from dsops import _old_pickles, nn, optim
from dsops._ops.linear_loss import linear_cross_entropy
from dsops._ops.loss import cross_entropy
from dsops._ops.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from dsops._ops.pointwise import bias_dropout_add, bias_gelu, geglu, swiglu
from dsops._ops.rotary import rotary, rotary_qk
from dsops._ops.softmax import softmax
from dsops._patch import patch, unpatch
from dsops._quant.linear import linear
from dsops._quant.model import quantize_model
from dsops._quant.quantize import add_rms_norm_quantize, dequantize, quantize, swiglu_quantize
from dsops._quant.state_dict import flatten_state_dict, unflatten_state_dict
from dsops._quant.tensor import QuantizedTensor
from dsops._quant.transformers import registration as _registration
from dsops._quant.transformers.exporting import save_compressed_tensors
from dsops._quant.transformers.loading import load_quantized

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
    "load_quantized",
    "nn",
    "optim",
    "patch",
    "quantize",
    "quantize_model",
    "rms_norm",
    "rotary",
    "rotary_qk",
    "save_compressed_tensors",
    "softmax",
    "swiglu",
    "swiglu_quantize",
    "unflatten_state_dict",
    "unpatch",
]

_registration.register_on_import()
_old_pickles.register_names()
