"""What quantized models need from transformers, which is used only once the program imports it.

`from_pretrained` answers a `quant_method` that it does not know with a warning, and then fills the
quantized layers at random. It raises an error if that key is missing. So dsops saves a
`quantization_config` without the key, and supplies the key while loading: where dsops has not been
imported, the checkpoint does not load.
"""

from dsops._transformers.models import (
    compute_meta_buffers,
    is_only_constructed,
    newly_initialized,
    tie_meta_weights,
    whole_model,
)
from dsops._transformers.registration import register_on_import
from dsops._transformers.saving import update_configs

__all__ = [
    "compute_meta_buffers",
    "is_only_constructed",
    "newly_initialized",
    "register_on_import",
    "tie_meta_weights",
    "update_configs",
    "whole_model",
]
