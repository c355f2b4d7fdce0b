"""Gated MLPs: down(activation(gate(x)) * up(x)).

`projections` are the linear layers in that order: three, or two if gate and up share one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter, functional

from dsops._core import autocast, modes
from dsops._core.launch import DTYPES
from dsops._fp8 import layers as fp8_layers
from dsops._ops.gates import GATES
from dsops._ops.matmul import as_rows
from dsops._patch import dependencies, fp8_linear, probe
from dsops._patch.calls import (
    is_plain_fp8_linear,
    is_plain_quantized_linear,
    kernels_accept,
    plain_linear_parameters,
)
from dsops._patch.guard import Guard
from dsops._patch.swap import Methods, Replacement
from dsops._patch.verify import verify_module
from dsops._quant import gated_linear
from dsops._quant.tensor import QuantizedTensor

_PROJECTION_NAMES = (("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"))
_MAX_DECODING_ROWS = 2
# By the keys of GATES. They avoid torch.nn.functional, which another library may have changed.
TORCH_GATES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "swiglu": lambda gate, up: torch.ops.aten.silu(gate) * up,
    "geglu, tanh": lambda gate, up: torch.ops.aten.gelu(gate, approximate="tanh") * up,
    "geglu, exact": lambda gate, up: torch.ops.aten.gelu(gate) * up,
}
_saved_tensor_hooks = getattr(
    torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None
)


class _MemorySavingMLP(torch.autograd.Function):
    """Keeps two of the three wide tensors. The gate's backward kernel writes the third again."""

    @staticmethod
    def forward(
        ctx: Any,
        gate_name: str,
        x: Tensor,
        gate_weight: Tensor,
        up_weight: Tensor,
        down_weight: Tensor,
        residual: Tensor | None,
    ) -> Tensor:
        gate = functional.linear(x, gate_weight)
        up = functional.linear(x, up_weight)
        ctx.gate_name = gate_name
        ctx.save_for_backward(x, gate, up, gate_weight, up_weight, down_weight)
        hidden = GATES[gate_name].forward(gate, up)
        if residual is None:
            return functional.linear(hidden, down_weight)
        y = residual.new_empty(residual.shape)
        torch.addmm(as_rows(residual), as_rows(hidden), down_weight.T, out=as_rows(y))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, gate_weight, up_weight, down_weight = ctx.saved_tensors
        _, needs_dx, needs_dgate_weight, needs_dup_weight, _, needs_dresidual = ctx.needs_input_grad
        dresidual = dy if needs_dresidual else None
        x_rows, dy = as_rows(x), as_rows(dy)
        dgate, dup, hidden = GATES[ctx.gate_name].backward_and_forward(
            as_rows(gate), as_rows(up), dy @ down_weight
        )
        ddown_weight = dy.T @ hidden
        del hidden  # before the other gradients are allocated
        dx = (dgate @ gate_weight).addmm_(dup, up_weight).view(x.shape) if needs_dx else None
        dgate_weight = dgate.T @ x_rows if needs_dgate_weight else None
        dup_weight = dup.T @ x_rows if needs_dup_weight else None
        return None, dx, dgate_weight, dup_weight, ddown_weight, dresidual


def _memory_saving_inputs(x: Tensor, projections: list[Any]) -> tuple[Tensor, ...] | None:
    """x and the three weights, if _MemorySavingMLP helps and can pass for the layers."""
    if modes.is_compiling() or x.numel() == 0:
        return None
    # Gradient checkpointing sets these, and stops early only if each product saves its inputs.
    if _saved_tensor_hooks(False):
        return None
    if not all(plain_linear_parameters(layer) and layer.bias is None for layer in projections):
        return None
    weights = [layer.weight for layer in projections]
    if not weights[-1].requires_grad or modes.needs_dispatcher((x, *weights)):
        return None
    x, *weights = autocast.cast_for_matmul(x, *weights)
    gate, up = weights[:2] if len(weights) == 3 else weights[0].chunk(2)
    if gate.shape != up.shape:
        return None
    return x, gate, up, weights[-1]


def _fp8_weights(x: Tensor, projections: list[Any]) -> Sequence[Tensor] | None:
    """The weights of gate, up and down, if all three run in fp8 and can pass for their layers."""
    if not all(is_plain_fp8_linear(layer) and layer.bias is None for layer in projections):
        return None
    weights = [layer.weight for layer in projections]
    if not modes.are_plain_tensors(weights):
        return None
    gate, up = weights[:2] if len(weights) == 3 else weights[0].chunk(2)
    down = weights[-1]
    if gate.shape != up.shape or gate.dtype is not up.dtype:
        return None
    widths = ((gate, x.shape[-1]), (up, x.shape[-1]), (down, gate.shape[0]))
    if not all(fp8_linear.can_multiply(x, weight, width) for weight, width in widths):
        return None
    return gate, up, down


def _decoding_weights(x: Tensor, projections: list[Any]) -> Sequence[Tensor] | None:
    """The weights of gate and up, if x has so few rows that launches cost more than products."""
    if (
        not x.is_cuda
        or modes.is_compiling()
        or x.numel() > _MAX_DECODING_ROWS * x.shape[-1]
        or autocast.is_enabled_for(x)
    ):
        return None
    weights = []
    for layer in projections[:-1]:
        parameters = plain_linear_parameters(layer)
        if not parameters or parameters["bias"] is not None:
            return None
        weight = parameters["weight"]
        if type(weight) is not Parameter or not weight.is_contiguous():
            return None
        weights.append(weight)
    gate, up = weights if len(weights) == 2 else weights[0].chunk(2)
    if gate.shape != up.shape:
        return None
    return gate, up


def _quantized_weights(x: Tensor, projections: list[Any]) -> Sequence[QuantizedTensor] | None:
    """The same for quantized layers, if one launch can multiply by both."""
    if not x.is_cuda or modes.is_compiling() or autocast.is_enabled_for(x):
        return None
    weights = []
    for layer in projections[:-1]:
        if not is_plain_quantized_linear(layer) or layer.bias is not None:
            return None
        weights.append(layer.quantized_weight())
    if len(weights) == 1:
        features = weights[0].shape[0] // 2
        weights = [weights[0][:features], weights[0][features:]]
    return weights if gated_linear.is_fast(x, *weights) else None


def _project(layer: Any, x: Tensor) -> Any:
    """Decoding waits for the host, and a module's call takes a fifth of a small product's time."""
    if parameters := plain_linear_parameters(layer):
        return functional.linear(x, parameters["weight"], parameters["bias"])
    return layer(x)


def _run_layers(apply_gate: Callable[..., Tensor], projections: list[Any], x: Tensor) -> Any:
    # gate and up get no names here, so that they are freed before the last product.
    if len(projections) == 3:
        hidden = apply_gate(_project(projections[0], x), _project(projections[1], x))
    else:
        hidden = apply_gate(*_project(projections[0], x).chunk(2, -1))
    return _project(projections[-1], hidden)


def _make_methods(
    original: Any, guard: Guard, gate_name: str, projection_names: tuple[str, ...]
) -> Methods:
    def apply_gate(gate: Any, up: Any) -> Tensor:
        """A hook or an adapter on a projection may give what the kernel does not take."""
        dtype = gate.dtype
        if dtype in DTYPES and up.dtype is dtype and gate.shape == up.shape:
            return GATES[gate_name].forward(gate, up)
        return TORCH_GATES[gate_name](gate, up)

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        projections = checked_projections(self, args[0]) if len(args) == 1 else None
        if kwargs or not projections:
            return original.forward(self, *args, **kwargs)
        x = args[0]
        if self.training and (fp8_weights := _fp8_weights(x, projections)):
            (x,) = autocast.cast_for_matmul(x)
            return fp8_layers.gated_mlp(x, fp8_weights, gate_name)
        if torch.is_grad_enabled():
            if inputs := _memory_saving_inputs(x, projections):
                return _MemorySavingMLP.apply(gate_name, *inputs, None)
        elif weights := _decoding_weights(x, projections):
            hidden = GATES[gate_name].with_projections(x, *weights)
            return _project(projections[-1], hidden)
        elif quantized := _quantized_weights(x, projections):
            gate, up = quantized
            hidden = gated_linear.gated_linear(x, gate, up, GATES[gate_name].activation)
            return _project(projections[-1], hidden)
        return _run_layers(apply_gate, projections, x)

    def checked_projections(self: Any, x: Any) -> list[Any] | None:
        if not (kernels_accept(x) and guard(self)):
            return None
        return [self._modules[name] for name in projection_names]

    def plus_residual(self: Any, x: Any, residual: Tensor) -> Any:
        """residual + self(x), where the last product does the addition."""
        projections = checked_projections(self, x)
        if projections and (inputs := _memory_saving_inputs(x, projections)):
            down_weight = inputs[-1]
            is_like_result = residual.shape == (*x.shape[:-1], len(down_weight))
            if is_like_result and residual.dtype is down_weight.dtype and type(residual) is Tensor:
                return _MemorySavingMLP.apply(gate_name, *inputs, residual)
            return residual + _MemorySavingMLP.apply(gate_name, *inputs, None)
        return residual + self.forward(x)

    def fp8_arguments(self: Any, x: Any) -> tuple[Sequence[Tensor], str] | None:
        """The weights and the gate, if it would run in fp8 on an input like x."""
        projections = checked_projections(self, x)
        if projections and (weights := _fp8_weights(x, projections)):
            return weights, gate_name
        return None

    # A patched block calls all but the first.
    return {
        "forward": forward,
        "_dsops_plus_residual": plus_residual,
        "_dsops_fp8_arguments": fp8_arguments,
    }


def _projection_stub(weight: Tensor, bias: Tensor) -> Module:
    return probe.Stub(lambda x: functional.linear(x.float(), weight, bias).to(x.dtype))


def _probe(module: Module, projection_names: tuple[str, ...]) -> str:
    """Which of GATES it has."""
    width, hidden_width = 16, 24
    weight_shapes = {
        "gate_proj": (hidden_width, width),
        "up_proj": (hidden_width, width),
        "gate_up_proj": (2 * hidden_width, width),
        "down_proj": (width, hidden_width),
    }
    stubs, parameters = {}, []
    for name in projection_names:
        weight = probe.sample(*weight_shapes[name], scale=0.2)
        bias = probe.sample(len(weight), scale=0.2)
        stubs[name] = _projection_stub(weight, bias)
        parameters += [weight, bias]

    candidates: dict[str, Callable[..., Tensor]] = {
        gate_name: functools.partial(_run_layers, gate, list(stubs.values()))
        for gate_name, gate in TORCH_GATES.items()
    }
    for forward in probe.forwards(module, children=stubs):
        for scale in probe.ACTIVATION_SCALES:
            x = probe.sample(2, 5, width, scale=scale)
            candidates, _ = probe.narrow_down(forward, candidates, [x], parameters)
    gate_name = next(iter(candidates))
    for forward in probe.forwards(module, children=stubs):
        for dtype in probe.HALF_DTYPES:
            x = probe.sample(2, 5, width).to(dtype)
            probe.check_half_precision(forward, candidates[gate_name], [x])
    return gate_name


def _find_projection_names(module: Module) -> tuple[str, ...] | None:
    for names in _PROJECTION_NAMES:
        if all(name in module._modules for name in names):
            return names
    return None


def _has_other_parameters(module: Module, projection_names: tuple[str, ...]) -> bool:
    for name, child in module._modules.items():
        if name not in projection_names and child is not None and list(child.parameters()):
            return True
    return bool(module._parameters)


def match(module: Module) -> dict[Module, Replacement]:
    names = _find_projection_names(module)
    if names is None:
        return {}
    if _has_other_parameters(module, names):
        raise probe.Unsuitable("it has parameters besides those of its projections")
    dependencies.check_only_calls_children(module)
    snapshot, gate_name = verify_module(_probe, module, names, inputs=names)
    return {module: Replacement(gate_name, _make_methods, (gate_name, names), snapshot)}
