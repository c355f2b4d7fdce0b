"""Modules without children: norms and activations."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from dsops._core import autocast as _autocast
from dsops._ops import norm as _norm
from dsops._ops import reference as _reference
from dsops._ops.pointwise import bias_gelu
from dsops._patch import probe, verify
from dsops._patch.calls import is_servable
from dsops._patch.guard import Guard
from dsops._patch.swap import Replacement

_EPS_NAMES = ("variance_epsilon", "eps", "epsilon")


def _eps(value: float | None) -> float:
    return torch.finfo(torch.float32).eps if value is None else float(value)


def _parameter(module: Module, name: str) -> Tensor | None:
    """Module.__getattr__ is slow, and is needed only for what FSDP or pruning puts in its place."""
    attributes = module.__dict__
    value = attributes["_parameters"].get(name)
    if value is not None and name not in attributes:
        return value  # type: ignore[no-any-return]
    value = getattr(module, name, None)
    return value if isinstance(value, Tensor) else None


def _norm_methods(
    original: Any, holds: Guard, eps: float, center: bool, offset: float, has_bias: bool
) -> dict[str, Any]:
    def arguments(self: Any, x: Any) -> tuple[Any, ...] | None:
        """The op's after x, if it gives what the module would."""
        if not (is_servable(x) and holds(self)):
            return None
        weight, bias = _parameter(self, "weight"), None
        if weight is None or weight.shape != (x.shape[-1],):
            return None
        if has_bias:
            bias = _parameter(self, "bias")
            if bias is None or bias.shape != weight.shape:
                return None
        # With mixed dtypes, and for torch's layer norm under autocast, the result may be wider.
        dtype = x.dtype
        if weight.dtype is not dtype or (bias is not None and bias.dtype is not dtype):
            return None
        if center and dtype is not torch.float32 and _autocast.is_on(x):
            return None
        return weight, bias, eps, center, offset

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and (others := arguments(self, args[0])):
            return _norm.norm(args[0], *others)
        return original.forward(self, *args, **kwargs)

    def add(self: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of their sum, and that sum."""
        others = arguments(self, x)
        if others and x.dtype is residual.dtype and x.shape == residual.shape:
            return _norm.add_norm(x, residual, *others)
        return self.forward(total := residual + x), total

    return {"forward": forward, "_dsops_add": add}


def _reference_norm(
    parameters: dict[str, Tensor], eps: float, center: bool, offset: float, x: Tensor
) -> Tensor:
    wide = x.float()
    if center:
        wide = wide - wide.mean(-1, keepdim=True)
    y = _reference.rms_norm(wide, parameters["weight"].float(), eps, offset)
    return (y + parameters.get("bias", 0)).to(x.dtype)


def _probe_norm(module: Module, names: list[str], width: int, eps: float) -> tuple[bool, float]:
    """Whether it subtracts the mean, and what it adds to its weight."""
    given = {name: probe.sample(width) for name in names}
    candidates: Any = {
        way: functools.partial(_reference_norm, given, eps, *way)
        for way in itertools.product((False, True), (0.0, 1.0))
    }
    for call in probe.calls(module, _parameters=given):
        for rows, size in (((2, 3), 1.0), ((2, 3, 2), eps**0.5 or 1e-9), ((3,), 1e4)):
            x = probe.sample(*rows, width, size=size)
            candidates, _ = probe.matching(call, candidates, [x], list(given.values()))
    center, offset = next(iter(candidates))
    for dtype in probe.HALF_DTYPES:
        half = {name: tensor.to(dtype) for name, tensor in given.items()}
        expected = functools.partial(_reference_norm, half, eps, center, offset)
        for call in probe.calls(module, _parameters=half):
            probe.check_roughly(call, expected, [probe.sample(2, 3, width).to(dtype)])
    return center, offset


def norm(module: Module) -> dict[Module, Replacement] | None:
    parameters = {name: p for name, p in module._parameters.items() if p is not None}
    eps_name = next((name for name in _EPS_NAMES if name in vars(module)), None)
    if not eps_name or module._modules or module._buffers:
        return None
    if parameters.keys() - {"bias"} != {"weight"}:
        return None
    if any(p.dim() != 1 or not len(p) for p in parameters.values()):
        return None
    if not isinstance(vars(module)[eps_name], float | int | None):
        return None
    eps, width = _eps(vars(module)[eps_name]), len(parameters["weight"])
    names = list(parameters)
    state, (center, offset) = verify.module(_probe_norm, module, names, names, width, eps)
    ops = "layer_norm" if center else "rms_norm"
    if offset:
        ops += ", with 1 + weight"
    settings = (eps, center, offset, "bias" in parameters)
    return {module: Replacement(ops, _norm_methods, settings, state)}


def _activation_methods(original: Any, holds: Guard, approximate: str) -> dict[str, Any]:
    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and is_servable(args[0]) and holds(self):
            return bias_gelu(args[0], None, approximate)
        return original.forward(self, *args, **kwargs)

    return {"forward": forward}


def _probe_activation(module: Module) -> str | None:
    """Which GELU it is, or None if it takes one op, as torch's own kernel is as fast."""
    candidates: Any = {
        way: functools.partial(torch.ops.aten.gelu, approximate=way) for way in ("tanh", "none")
    }
    for call, size in itertools.product(probe.calls(module), (0.01, 1.5, 100.0)):
        candidates, ops = probe.matching(call, candidates, [probe.sample(2, 3, 64, size=size)])
    if ops == 1:
        return None
    approximate: str = next(iter(candidates))
    for call, dtype in itertools.product(probe.calls(module), probe.HALF_DTYPES):
        probe.check_roughly(call, candidates[approximate], [probe.sample(2, 3, 64).to(dtype)])
    return approximate


def activation(module: Module) -> dict[Module, Replacement] | None:
    if "gelu" not in type(module).__name__.lower() or module._modules or module._parameters:
        return None
    state, approximate = verify.module(_probe_activation, module, ())
    if approximate is None:
        return None
    return {module: Replacement("bias_gelu", _activation_methods, (approximate,), state)}
