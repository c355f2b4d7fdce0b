"""Layer norms and RMS norms."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from dsops._core import autocast, modes
from dsops._ops import reference
from dsops._ops.norm import add_norm_op, norm_and_input, norm_op
from dsops._patch import probe
from dsops._patch.calls import kernels_accept
from dsops._patch.guard import Guard
from dsops._patch.swap import Methods, Replacement
from dsops._patch.verify import verify_module

_EPS_NAMES = ("variance_epsilon", "eps", "epsilon")


class _Variant(NamedTuple):
    center: bool  # whether it subtracts the mean
    weight_offset: float  # 1 for Gemma's 1 + weight


_VARIANTS = (_Variant(False, 0.0), _Variant(False, 1.0), _Variant(True, 0.0), _Variant(True, 1.0))


def _get_parameter(module: Module, name: str) -> Tensor | None:
    """Module.__getattr__ is slow, and is needed only for what FSDP or pruning puts in its place."""
    attributes = module.__dict__
    value = attributes["_parameters"].get(name)
    if value is not None and name not in attributes:
        return value  # type: ignore[no-any-return]
    value = getattr(module, name, None)
    return value if isinstance(value, Tensor) else None


def _make_methods(
    original: Any, guard: Guard, eps: float, center: bool, weight_offset: float, has_bias: bool
) -> Methods:
    def op_arguments(self: Any, x: Any) -> tuple[Any, ...] | None:
        """The op's arguments after x, or None if it would not give what the module does."""
        if not (kernels_accept(x) and guard(self)):
            return None
        # With mixed dtypes, and for torch's layer norm under autocast, the result may be wider.
        dtype = x.dtype
        weight = _get_parameter(self, "weight")
        if weight is None or weight.shape != (x.shape[-1],) or weight.dtype is not dtype:
            return None
        bias = None
        if has_bias:
            bias = _get_parameter(self, "bias")
            if bias is None or bias.shape != weight.shape or bias.dtype is not dtype:
                return None
        if center and dtype is not torch.float32 and autocast.is_enabled_for(x):
            return None
        return weight, bias, eps, center, weight_offset

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and (arguments := op_arguments(self, args[0])):
            return norm_op(args[0], *arguments)
        return original.forward(self, *args, **kwargs)

    def add_and_norm(self: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of their sum, and that sum."""
        arguments = op_arguments(self, x)
        if arguments and x.dtype is residual.dtype and x.shape == residual.shape:
            return add_norm_op(x, residual, *arguments)
        total = residual + x
        return self.forward(total), total

    def norm_and_residual(self: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of x, and what to use for x in the residual connection."""
        arguments = None if modes.is_compiling() else op_arguments(self, x)
        if arguments and x.requires_grad and not modes.needs_dispatcher((x, *arguments)):
            return norm_and_input(x, *arguments)
        return self.forward(x), x

    def plain_rms_arguments(self: Any, x: Tensor) -> tuple[Tensor, float] | None:
        """The weight and eps, if it is an RMS norm with nothing else."""
        if center or weight_offset or has_bias:
            return None
        arguments = op_arguments(self, x)
        return (arguments[0], eps) if arguments else None

    # A patched block calls all but the first.
    return {
        "forward": forward,
        "_dsops_add_and_norm": add_and_norm,
        "_dsops_norm_and_residual": norm_and_residual,
        "_dsops_plain_rms_arguments": plain_rms_arguments,
    }


def _reference_norm(
    parameters: dict[str, Tensor], eps: float, variant: _Variant, x: Tensor
) -> Tensor:
    wide = x.float()
    if variant.center:
        wide = wide - wide.mean(-1, keepdim=True)
    y = reference.rms_norm(wide, parameters["weight"].float(), eps, variant.weight_offset)
    return (y + parameters.get("bias", 0)).to(x.dtype)


def _probe(module: Module, parameter_names: list[str], width: int, eps: float) -> _Variant:
    parameters = {name: probe.sample(width) for name in parameter_names}
    candidates: dict[_Variant, Callable[..., Tensor]] = {
        variant: functools.partial(_reference_norm, parameters, eps, variant)
        for variant in _VARIANTS
    }
    scale_of_eps = eps**0.5 or 1e-9  # at which it shows where eps is added
    for forward in probe.forwards(module, parameters=parameters):
        for leading_dims, scale in (((2, 3), 1.0), ((2, 3, 2), scale_of_eps), ((3,), 1e4)):
            x = probe.sample(*leading_dims, width, scale=scale)
            candidates, _ = probe.narrow_down(forward, candidates, [x], list(parameters.values()))
    variant = next(iter(candidates))
    for dtype in probe.HALF_DTYPES:
        half_parameters = {name: tensor.to(dtype) for name, tensor in parameters.items()}
        expected = functools.partial(_reference_norm, half_parameters, eps, variant)
        for forward in probe.forwards(module, parameters=half_parameters):
            probe.check_half_precision(forward, expected, [probe.sample(2, 3, width).to(dtype)])
    return variant


def _find_eps(module: Module) -> float | None:
    for name in _EPS_NAMES:
        if name in vars(module):
            eps = vars(module)[name]
            if eps is None:  # torch.nn.RMSNorm's default
                return torch.finfo(torch.float32).eps
            return float(eps) if isinstance(eps, float | int) else None
    return None


def match(module: Module) -> dict[Module, Replacement]:
    eps = _find_eps(module)
    if eps is None or module._modules or module._buffers:
        return {}
    parameters = {name: p for name, p in module._parameters.items() if p is not None}
    if set(parameters) not in ({"weight"}, {"weight", "bias"}):
        return {}
    if any(p.dim() != 1 or len(p) == 0 for p in parameters.values()):
        return {}
    names, width = list(parameters), len(parameters["weight"])
    snapshot, variant = verify_module(_probe, module, names, width, eps, inputs=names)
    description = "layer_norm" if variant.center else "rms_norm"
    if variant.weight_offset:
        description += ", with 1 + weight"
    settings = (eps, variant.center, variant.weight_offset, "bias" in parameters)
    return {module: Replacement(description, _make_methods, settings, snapshot)}
