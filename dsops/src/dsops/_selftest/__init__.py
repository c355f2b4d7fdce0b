"""Checks every op, and its gradients, against its plain-torch reference."""

from collections.abc import Iterator
from functools import partial

import torch

from dsops._core.launch import DTYPES
from dsops._selftest import adamw, models, quantizers, transformer_ops
from dsops._selftest.adamw import check_adamw
from dsops._selftest.compare import TOLERANCE, Check, is_float, outputs_and_gradients
from dsops._selftest.quantizers import check_fused, check_quantizer
from dsops._selftest.transformer_ops import cases, check_op

__all__ = [
    "TOLERANCE",
    "cases",
    "check_adamw",
    "check_fused",
    "check_op",
    "check_quantizer",
    "checks",
    "is_float",
    "outputs_and_gradients",
]

_WIDTHS = (256, 77)  # the first takes the aligned kernels, and the second the general ones
_VOCABULARY = 50257  # GPT-2's


def _checks_of_wide_rows(dtype: torch.dtype, device: str) -> Iterator[Check]:
    torch.manual_seed(0)
    logits = torch.randn(2, _VOCABULARY, device=device).to(dtype)
    target = torch.tensor([_VOCABULARY - 1, 3], device=device)
    yield "softmax", partial(check_op, "softmax", (logits,))
    yield "cross_entropy", partial(models.check_cross_entropy, logits, target, reduction="sum")


def _checks_of_every_op(width: int, dtype: torch.dtype, device: str) -> Iterator[Check]:
    torch.manual_seed(width)
    yield from transformer_ops.checks(width, dtype, device)
    yield from models.checks(width, dtype, device)
    x = torch.randn(9, width, device=device).to(dtype)
    yield from quantizers.checks(x)
    yield from adamw.checks(x)


def checks(device: str) -> Iterator[Check]:
    for dtype, dtype_name in DTYPES.items():
        for label, check in _checks_of_wide_rows(dtype, device):
            yield f"{label}, {dtype_name}, a vocabulary's width", check
    for dtype, dtype_name in DTYPES.items():
        for width in _WIDTHS:
            for label, check in _checks_of_every_op(width, dtype, device):
                yield f"{label}, {dtype_name}, width {width}", check
