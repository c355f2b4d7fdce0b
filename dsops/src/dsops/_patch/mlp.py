"""Gated MLPs: down(activation(gate(x)) * up(x))."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter, functional

from dsops import _autocast, _reference, _watchers
from dsops._gates import GATES
from dsops._patch import probe
from dsops._patch.swap import Replacement, is_servable, is_unobserved, own_class

_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"))
_FEW_ROWS = 2
_REFERENCES: dict[str, Callable[..., Tensor]] = {
    "swiglu": _reference.swiglu,
    "geglu, tanh": _reference.geglu,
    "geglu, exact": functools.partial(_reference.geglu, approximate="none"),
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
    if not all(type(p) is Linear and p.bias is None and is_unobserved(p) for p in projections):
        return None
    weights = [p.weight for p in projections]
    if not weights[-1].requires_grad or _watchers.of((x, *weights)):
        return None
    x, *weights = _autocast.as_for_matmul(x, *weights)
    return (x, *weights) if len(weights) == 3 else (x, *weights[0].chunk(2), weights[1])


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
        own = layer._parameters
        if type(layer) is not Linear or own.get("bias", 0) is not None or not is_unobserved(layer):
            return None
        if type(weight := own.get("weight")) is not Parameter or not weight.is_contiguous():
            return None
        weights.append(weight)
    return weights if len(weights) == 2 else weights[0].chunk(2)


def _project(layer: Any, x: Tensor) -> Any:
    """Decoding waits for the host, and a module's call takes a fifth of a small product's time."""
    if (
        type(layer) is Linear
        and len(own := vars(layer)["_parameters"]) == 2
        and is_unobserved(layer)
    ):
        return functional.linear(x, own["weight"], own["bias"])
    return layer(x)


def _through(gated: Callable[..., Tensor], layers: list[Any], x: Tensor) -> Any:
    if len(layers) == 3:
        return _project(layers[2], gated(_project(layers[0], x), _project(layers[1], x)))
    return _project(layers[1], gated(*_project(layers[0], x).chunk(2, -1)))


def _methods(original: Any, kind: str, names: tuple[str, ...], skipped: Any) -> dict[str, Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        children = self._modules
        is_served = len(args) == 1 and not kwargs and is_servable(args[0])
        for name, probed in skipped:
            child = children.get(name)
            is_served = is_served and isinstance(child, probed) and is_unobserved(child)
        if not is_served:
            return original.forward(self, *args, **kwargs)
        projections = [children[name] for name in names]
        if not torch.is_grad_enabled():
            if weights := _decoding_weights(args[0], projections):
                return _project(projections[-1], GATES[kind].with_projections(args[0], *weights))
        elif inputs := _lean_inputs(args[0], projections):
            return _Lean.apply(kind, *inputs)
        return _through(GATES[kind].forward, projections, args[0])

    return {"forward": forward}


def _projection(columns: int, features: int) -> Module:
    layer = Linear(columns, features, device="cpu", dtype=probe.DTYPE)
    layer.weight.data.normal_(std=columns**-0.5)
    return layer


def gated(module: Module) -> dict[Module, Replacement] | None:
    children: dict[str, Any] = module._modules
    if not (names := next((names for names in _PROJECTIONS if children.keys() >= {*names}), None)):
        return None
    others = {name: child for name, child in children.items() if name not in names}
    if module._parameters or any(
        next(child.parameters(), None) is not None for child in others.values()
    ):
        raise probe.Unsuitable("it has parameters besides those of its projections")
    with probe.isolated():
        width, wide = 16, 24
        shapes = {"gate_up_proj": (width, 2 * wide), "down_proj": (wide, width)}
        small = {name: _projection(*shapes.get(name, (width, wide))) for name in names}
        weights = [p for layer in small.values() for p in layer.parameters()]
        found: Any = {
            kind: functools.partial(_through, reference, list(small.values()))
            for kind, reference in _REFERENCES.items()
        }
        for call, size in itertools.product(
            probe.calls(module, _modules=small), (0.01, 1.5, 100.0)
        ):
            found, _ = probe.matching(call, found, [probe.sample(2, 5, width, size=size)], weights)
    skipped = tuple((name, own_class(child)) for name, child in others.items())
    kind = next(iter(found))
    return {module: Replacement(kind, _methods, (kind, names, skipped))}
