"""A GELU that is written in several ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from dsops._ops.pointwise import bias_gelu
from dsops._patch import probe
from dsops._patch.calls import kernels_accept
from dsops._patch.guard import Guard
from dsops._patch.swap import Methods, Replacement
from dsops._patch.verify import verify_module


def _make_methods(original: Any, guard: Guard, approximate: str) -> Methods:
    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and kernels_accept(args[0]) and guard(self):
            return bias_gelu(args[0], None, approximate)
        return original.forward(self, *args, **kwargs)

    return {"forward": forward}


def _probe(module: Module) -> str | None:
    """Which approximation it is, or None if it takes one op, as torch's kernel is as fast."""
    candidates: dict[str, Callable[..., Tensor]] = {
        approximate: functools.partial(torch.ops.aten.gelu, approximate=approximate)
        for approximate in ("tanh", "none")
    }
    for forward in probe.forwards(module):
        for scale in probe.ACTIVATION_SCALES:
            x = probe.sample(2, 3, 64, scale=scale)
            candidates, op_count = probe.narrow_down(forward, candidates, [x])
    if op_count == 1:
        return None
    approximate = next(iter(candidates))
    for forward in probe.forwards(module):
        for dtype in probe.HALF_DTYPES:
            x = probe.sample(2, 3, 64).to(dtype)
            probe.check_half_precision(forward, candidates[approximate], [x])
    return approximate


def match(module: Module) -> dict[Module, Replacement]:
    if "gelu" not in type(module).__name__.lower() or module._modules or module._parameters:
        return {}
    snapshot, approximate = verify_module(_probe, module)
    if approximate is None:
        return {}
    return {module: Replacement("bias_gelu", _make_methods, (approximate,), snapshot)}
