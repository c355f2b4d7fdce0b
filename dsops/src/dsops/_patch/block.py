"""A decoder block, whose first addition joins the norm that follows it."""

import functools
import inspect
from typing import Any

from torch import Tensor
from torch.nn import Module

from dsops._patch import calls, dependencies, layers, probe, verify
from dsops._patch.guard import Guard
from dsops._patch.swap import Replacement, replacement_of

_FIRST, _SECOND = "input_layernorm", "post_attention_layernorm"
_CHILDREN = {_FIRST, "self_attn", _SECOND, "mlp"}


def _can_add(norm: Any) -> bool:
    kind = type(norm)
    is_patched = hasattr(kind, "_dsops_add") and kind.forward is kind._dsops_forward
    return is_patched and calls.only_runs_forward(norm)


def _methods(
    original: Any, holds: Guard, defaults: dict[str, Any], keywords: frozenset[str]
) -> dict[str, Any]:
    def understands(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        for name in kwargs:
            if name not in keywords:
                return False
        return len(args) == 1

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (understands(args, kwargs) and holds(self)):
            return original.forward(self, *args, **kwargs)
        children, x = self._modules, args[0]
        normal = calls.called(children[_FIRST])(x)
        attention = calls.called(children["self_attn"])
        attended, _ = attention(hidden_states=normal, **{**defaults, **kwargs})
        norm = children[_SECOND]
        if _can_add(norm):
            normal, total = norm._dsops_add(attended, x)
        else:
            total = x + attended
            normal = norm(total)
        return total + calls.called(children["mlp"])(normal)

    return {"forward": forward}


def _layer() -> Any:
    weight = probe.sample(8, 8, size=0.3).detach()
    return lambda x: (x.float() @ weight).tanh().to(x.dtype)


def _probe(module: Module, defaults: dict[str, Any], keywords: frozenset[str]) -> None:
    functions = {name: _layer() for name in sorted(_CHILDREN)}
    received: dict[str, Any] = {}

    def attention(*, hidden_states: Tensor, **others: Any) -> Any:
        received.clear()
        received.update(others)
        return functions["self_attn"](hidden_states), None

    def expected(x: Tensor) -> Any:
        total = x + functions["self_attn"](functions[_FIRST](x))
        return total + functions["mlp"](functions[_SECOND](total))

    stubs = {name: probe.Stub(function) for name, function in functions.items()}
    stubs["self_attn"] = probe.Stub(attention)
    for call in probe.calls(module, _modules=stubs):
        for given in ({}, {name: probe.Token() for name in keywords}):
            probe.matching(
                functools.partial(call, **given), {None: expected}, [probe.sample(2, 3, 8)]
            )
            sent = defaults | given
            if received.keys() != sent.keys() or any(received[k] is not sent[k] for k in sent):
                raise probe.Unsuitable("it does not hand its attention just its own arguments")
        for dtype in probe.HALF_DTYPES:
            probe.check_roughly(call, expected, [probe.sample(2, 3, 8).to(dtype)])


def pre_norm(module: Module) -> dict[Module, Replacement] | None:
    """Other blocks lose next to nothing, so they get no reason."""
    if module._modules.keys() != _CHILDREN or module._parameters or module._buffers:
        return None
    norm, parameters = getattr(module, _SECOND), inspect.signature(type(module).forward).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    if not all(value is None or isinstance(value, bool) for value in defaults.values()):
        return None
    keywords = calls.COMMON_KEYWORDS | calls.LOSS_KEYWORDS | frozenset(defaults)
    try:
        if not (norm_replacement := replacement_of(norm) or (layers.norm(norm) or {}).get(norm)):
            return None
        dependencies.check_only_calls_children(module)
        state, _ = verify.module(_probe, module, _CHILDREN, defaults, keywords)
    except probe.Unsuitable:
        return None
    ops = f"add_{norm_replacement.ops}"
    return {module: Replacement(ops, _methods, (defaults, keywords), state)}
