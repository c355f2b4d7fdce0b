"""Modules without children: norms and activations."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from dsops import _autocast, _norm, _reference
from dsops._patch import probe
from dsops._patch.swap import Replacement, is_servable
from dsops._pointwise import bias_gelu

_EPS_NAMES = ("variance_epsilon", "eps", "epsilon")


def _eps(value: float | None) -> float:
    return torch.finfo(torch.float32).eps if value is None else float(value)


def _norm_methods(
    original: Any, eps: str, center: bool, offset: float, has_bias: bool
) -> dict[str, Any]:
    def arguments(self: Any, x: Any) -> tuple[Any, ...] | None:
        """The op's after x, if it gives what the module would."""
        own = self._parameters  # Module.__getattr__ is slow, and needed only for FSDP's views
        if (weight := own.get("weight")) is None:
            weight = self.weight
        if (bias := own.get("bias")) is None and has_bias:
            bias = self.bias
        if not is_servable(x) or x.shape[-1] != weight.shape[0]:
            return None
        # With mixed dtypes, and for torch's layer norm under autocast, the result may be wider.
        dtype = x.dtype
        if weight.dtype is not dtype or (bias is not None and bias.dtype is not dtype):
            return None
        if center and dtype is not torch.float32 and _autocast.is_on(x):
            return None
        return weight, bias, _eps(getattr(self, eps)), center, offset

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and (others := arguments(self, args[0])):
            return _norm.norm(args[0], *others)
        return original.forward(self, *args, **kwargs)

    def add(self: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of their sum, and that sum."""
        if (
            x.dtype is residual.dtype
            and x.shape == residual.shape
            and (others := arguments(self, x))
        ):
            return _norm.add_norm(x, residual, *others)
        return self.forward(total := residual + x), total

    return {"forward": forward, "_dsops_add": add}


def norm(module: Module) -> dict[Module, Replacement] | None:
    own = {name: p for name, p in module._parameters.items() if p is not None}
    eps = next((name for name in _EPS_NAMES if name in vars(module)), None)
    if not eps or module._modules or module._buffers or own.keys() - {"bias"} != {"weight"}:
        return None
    if any(p.dim() != 1 or not len(p) for p in own.values()):
        return None
    if not isinstance(value := vars(module)[eps], float | int | None):
        return None

    def reference(center: bool, offset: float, x: Any) -> Any:
        x = x - x.mean(-1, keepdim=True) if center else x
        return _reference.rms_norm(x, given["weight"], _eps(value), offset) + given.get("bias", 0)

    ways = itertools.product((False, True), (0.0, 1.0))
    found: Any = {way: functools.partial(reference, *way) for way in ways}
    with probe.isolated():
        given = {name: probe.sample(len(p)) for name, p in own.items()}
        for call in probe.calls(module, _parameters=given):
            for rows, size in (((2, 3), 1.0), ((2, 3, 2), _eps(value) ** 0.5 or 1e-9), ((3,), 1e4)):
                x = probe.sample(*rows, len(own["weight"]), size=size)
                found, _ = probe.matching(call, found, [x], list(given.values()))
    center, offset = next(iter(found))
    ops = ("layer_norm" if center else "rms_norm") + ", with 1 + weight" * bool(offset)
    return {module: Replacement(ops, _norm_methods, (eps, center, offset, "bias" in own))}


def _activation_methods(original: Any, approximate: str) -> dict[str, Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and is_servable(args[0]):
            return bias_gelu(args[0], None, approximate)
        return original.forward(self, *args, **kwargs)

    return {"forward": forward}


def activation(module: Module) -> dict[Module, Replacement] | None:
    if "gelu" not in type(module).__name__.lower() or module._modules or module._parameters:
        return None
    found: Any = {
        way: functools.partial(_reference.bias_gelu, bias=None, approximate=way)
        for way in ("tanh", "none")
    }
    with probe.isolated():
        for call, size in itertools.product(probe.calls(module), (0.01, 1.5, 100.0)):
            found, ops = probe.matching(call, found, [probe.sample(2, 3, 64, size=size)])
    if ops == 1:  # torch's own kernel is as fast
        return None
    return {module: Replacement("bias_gelu", _activation_methods, tuple(found)[:1])}
