"""The private names that earlier releases wrote into pickles of whole models.

A pickle names each class and function by its module. When one of those moves or is renamed, add its
old name here. Quantized tensors and state dicts name only `dsops.QuantizedTensor`.
"""

import sys
import types

from dsops._patch import patcher, swap
from dsops._quant import frozen, load_hooks
from dsops._quant.layer import QuantizedLinear


def _ignored() -> None:
    """Old pickles name the function that made a patched module's methods. It is probed anew."""


_OLD_NAMES: dict[str, dict[str, object]] = {
    "dsops._quantized_linear": {"QuantizedLinear": QuantizedLinear},
    "dsops._frozen": {"_check_unfrozen_blocks": frozen.check_unfrozen_blocks},
    "dsops._load_hooks": {
        "_prepare_model": load_hooks.prepare_model,
        "_dequantize_stored_weight": load_hooks.dequantize_stored_weight,
    },
    "dsops._patch.swap": {"_revived": patcher.new_patched_module, "Replacement": swap.Replacement},
    "dsops._patch.attention": {"_methods": _ignored},
    "dsops._patch.block": {"_methods": _ignored},
    "dsops._patch.head": {"_model_methods": _ignored, "_head_methods": _ignored},
    "dsops._patch.layers": {"_norm_methods": _ignored, "_activation_methods": _ignored},
    "dsops._patch.mlp": {"_methods": _ignored},
}


def register_names() -> None:
    """Pickle imports `dsops` before any module inside it, and then finds these in sys.modules."""
    for module_name, names in _OLD_NAMES.items():
        module = sys.modules.setdefault(module_name, types.ModuleType(module_name))
        vars(module).update(names)
