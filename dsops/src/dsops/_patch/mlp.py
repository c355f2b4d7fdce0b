"""Gated MLPs: down(activation(gate(x)) * up(x))."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter, functional

from dsops._core import autocast as _autocast
from dsops._core import modes as _watchers
from dsops._core.launch import DTYPES
from dsops._ops.gates import GATES
from dsops._patch import dependencies, probe, verify
from dsops._patch.calls import is_servable, plain_parameters
from dsops._patch.guard import Guard
from dsops._patch.swap import Replacement

_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"))
_FEW_ROWS = 2
# Not through torch.nn.functional, whose functions another library may have replaced.
_REFERENCES: dict[str, Callable[..., Tensor]] = {
    "swiglu": lambda gate, up: torch.ops.aten.silu(gate) * up,
    "geglu, tanh": lambda gate, up: torch.ops.aten.gelu(gate, approximate="tanh") * up,
    "geglu, exact": lambda gate, up: torch.ops.aten.gelu(gate) * up,
}
# As under gradient checkpointing, which stops early only if each product saves its own inputs.
_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


class _Lean(torch.autograd.Function):
    """Keeps two of the three wide tensors. The gate's backward kernel writes the third again."""

    @staticmethod
    def forward(ctx: Any, kind: str, x: Tensor, *weights: Tensor) -> Tensor:
        gate, up = functional.linear(x, weights[0]), functional.linear(x, weights[1])
        ctx.kind = kind
        ctx.save_for_backward(x, gate, up, *weights)
        return functional.linear(GATES[kind].forward(gate, up), weights[2])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        *wide, of_gate, of_up, of_down = ctx.saved_tensors
        x, gate, up, dy = (t.reshape(-1, t.shape[-1]) for t in (*wide, dy))
        dgate, dup, hidden = GATES[ctx.kind].backward_and_forward(gate, up, dy @ of_down)
        needed, ddown = ctx.needs_input_grad, dy.T @ hidden
        del hidden
        dx = (dgate @ of_gate).addmm_(dup, of_up).view(wide[0].shape) if needed[1] else None
        return None, dx, dgate.T @ x if needed[2] else None, dup.T @ x if needed[3] else None, ddown


def _lean_inputs(x: Tensor, projections: list[Any]) -> tuple[Tensor, ...] | None:
    """x and the three weights, if `_Lean` saves memory and nothing can tell it from the modules."""
    if _watchers.is_compiling() or _saving_hooks(False) or not x.numel():
        return None
    if not all(plain_parameters(p) and p.bias is None for p in projections):
        return None
    weights = [p.weight for p in projections]
    if not weights[-1].requires_grad or _watchers.of((x, *weights)):
        return None
    x, *weights = _autocast.as_for_matmul(x, *weights)
    gate, up, down = weights if len(weights) == 3 else (*weights[0].chunk(2), weights[1])
    return (x, gate, up, down) if gate.shape == up.shape else None


def _decoding_weights(x: Tensor, projections: list[Any]) -> Sequence[Tensor] | None:
    """Those of the gate and of up, if x has so few rows that launches cost more than products."""
    if (
        not x.is_cuda
        or _watchers.is_compiling()
        or x.numel() > _FEW_ROWS * x.shape[-1]
        or _autocast.is_on(x)
    ):
        return None
    weights = []
    for layer in projections[:-1]:
        parameters = plain_parameters(layer)
        if not parameters or parameters["bias"] is not None:
            return None
        weight = parameters["weight"]
        if type(weight) is not Parameter or not weight.is_contiguous():
            return None
        weights.append(weight)
    gate, up = weights if len(weights) == 2 else weights[0].chunk(2)
    return (gate, up) if gate.shape == up.shape else None


def _project(layer: Any, x: Tensor) -> Any:
    """Decoding waits for the host, and a module's call takes a fifth of a small product's time."""
    if parameters := plain_parameters(layer):
        return functional.linear(x, parameters["weight"], parameters["bias"])
    return layer(x)


def _through(gated: Callable[..., Tensor], layers: list[Any], x: Tensor) -> Any:
    if len(layers) == 3:
        return _project(layers[2], gated(_project(layers[0], x), _project(layers[1], x)))
    return _project(layers[1], gated(*_project(layers[0], x).chunk(2, -1)))


def _methods(original: Any, holds: Guard, kind: str, names: tuple[str, ...]) -> dict[str, Any]:
    def gate_any(gate: Any, up: Any) -> Tensor:
        """A hook or an adapter on a projection may give what the kernel does not take."""
        dtype = gate.dtype
        if dtype in DTYPES and up.dtype is dtype and gate.shape == up.shape:
            return GATES[kind].forward(gate, up)
        return _REFERENCES[kind](gate, up)

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not (is_servable(args[0]) and holds(self)):
            return original.forward(self, *args, **kwargs)
        children = self._modules
        projections = [children[name] for name in names]
        if not torch.is_grad_enabled():
            if weights := _decoding_weights(args[0], projections):
                return _project(projections[-1], GATES[kind].with_projections(args[0], *weights))
        elif inputs := _lean_inputs(args[0], projections):
            return _Lean.apply(kind, *inputs)
        return _through(gate_any, projections, args[0])

    return {"forward": forward}


def _projection(weight: Tensor, bias: Tensor) -> Module:
    return probe.Stub(lambda x: functional.linear(x.float(), weight, bias).to(x.dtype))


def _probe(module: Module, names: tuple[str, ...]) -> str:
    """Which of the gates it has."""
    width, wide = 16, 24
    shapes = {"gate_up_proj": (2 * wide, width), "down_proj": (width, wide)}
    stubs, leaves = {}, []
    for name in names:
        features, columns = shapes.get(name, (wide, width))
        weight, bias = probe.sample(features, columns, size=0.2), probe.sample(features, size=0.2)
        stubs[name] = _projection(weight, bias)
        leaves += [weight, bias]
    candidates: Any = {
        kind: functools.partial(_through, reference, list(stubs.values()))
        for kind, reference in _REFERENCES.items()
    }
    for call, size in itertools.product(probe.calls(module, _modules=stubs), (0.01, 1.5, 100.0)):
        x = probe.sample(2, 5, width, size=size)
        candidates, _ = probe.matching(call, candidates, [x], leaves)
    kind: str = next(iter(candidates))
    for call, dtype in itertools.product(probe.calls(module, _modules=stubs), probe.HALF_DTYPES):
        probe.check_roughly(call, candidates[kind], [probe.sample(2, 5, width).to(dtype)])
    return kind


def gated(module: Module) -> dict[Module, Replacement] | None:
    children: dict[str, Any] = module._modules
    if not (names := next((names for names in _PROJECTIONS if children.keys() >= {*names}), None)):
        return None
    others = [child for name, child in children.items() if name not in names and child is not None]
    if module._parameters or any(next(child.parameters(), None) is not None for child in others):
        raise probe.Unsuitable("it has parameters besides those of its projections")
    dependencies.check_only_calls_children(module)
    state, kind = verify.module(_probe, module, names, names)
    return {module: Replacement(kind, _methods, (kind, names), state)}
