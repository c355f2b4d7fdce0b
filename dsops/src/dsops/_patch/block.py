"""A pre-norm decoder block, whose first addition joins the norm that follows it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module

from dsops._patch import calls, dependencies, norm, probe
from dsops._patch.guard import Guard
from dsops._patch.swap import Methods, Replacement, replacement_of
from dsops._patch.verify import verify_module

_FIRST_NORM = "input_layernorm"
_SECOND_NORM = "post_attention_layernorm"
_CHILDREN = {_FIRST_NORM, "self_attn", _SECOND_NORM, "mlp"}


def _can_fuse_addition(norm_layer: Any) -> bool:
    norm_class = type(norm_layer)
    return (
        hasattr(norm_class, "_dsops_add_and_norm")
        and norm_class.forward is norm_class._dsops_forward
        and calls.only_runs_forward(norm_layer)
    )


def _make_methods(
    original: Any, guard: Guard, defaults: dict[str, Any], known_keywords: frozenset[str]
) -> Methods:
    def knows_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        for name in kwargs:
            if name not in known_keywords:
                return False
        return len(args) == 1

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (knows_arguments(args, kwargs) and guard(self)):
            return original.forward(self, *args, **kwargs)
        x = args[0]
        children = self._modules
        normalized = calls.quickest_callable(children[_FIRST_NORM])(x)
        attention = calls.quickest_callable(children["self_attn"])
        attended, _ = attention(hidden_states=normalized, **{**defaults, **kwargs})
        second_norm = children[_SECOND_NORM]
        if _can_fuse_addition(second_norm):
            normalized, total = second_norm._dsops_add_and_norm(attended, x)
        else:
            total = x + attended
            normalized = second_norm(total)
        return total + calls.quickest_callable(children["mlp"])(normalized)

    return {"forward": forward}


def _random_layer() -> Callable[[Tensor], Tensor]:
    weight = probe.sample(8, 8, scale=0.3).detach()
    return lambda x: (x.float() @ weight).tanh().to(x.dtype)


def _are_same_objects(received: dict[str, Any], sent: dict[str, Any]) -> bool:
    return received.keys() == sent.keys() and all(received[name] is sent[name] for name in sent)


def _probe(module: Module, defaults: dict[str, Any], known_keywords: frozenset[str]) -> None:
    layers = {name: _random_layer() for name in sorted(_CHILDREN)}
    attention_keywords: dict[str, Any] = {}

    def attention(*, hidden_states: Tensor, **keywords: Any) -> tuple[Tensor, None]:
        attention_keywords.clear()
        attention_keywords.update(keywords)
        return layers["self_attn"](hidden_states), None

    def expected(x: Tensor) -> Tensor:
        total = x + layers["self_attn"](layers[_FIRST_NORM](x))
        return total + layers["mlp"](layers[_SECOND_NORM](total))

    stubs = {name: probe.Stub(layer) for name, layer in layers.items()}
    stubs["self_attn"] = probe.Stub(attention)
    every_keyword = {name: probe.Opaque() for name in known_keywords}
    for forward in probe.forwards(module, children=stubs):
        for keywords in ({}, every_keyword):
            x = probe.sample(2, 3, 8)
            probe.check_matches(functools.partial(forward, **keywords), expected, [x])
            if not _are_same_objects(attention_keywords, defaults | keywords):
                raise probe.Unsuitable("it does not hand its attention just its own arguments")
        for dtype in probe.HALF_DTYPES:
            probe.check_half_precision(forward, expected, [probe.sample(2, 3, 8).to(dtype)])


def _norm_replacement(norm_layer: Module) -> Replacement | None:
    """The replacement that the norm has, or will get when its turn comes."""
    return replacement_of(norm_layer) or norm.match(norm_layer).get(norm_layer)


def match(module: Module) -> dict[Module, Replacement]:
    """An unpatched block loses next to nothing, so this gives no reason for leaving one."""
    if module._modules.keys() != _CHILDREN or module._parameters or module._buffers:
        return {}
    parameters = inspect.signature(type(module).forward).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    if not all(value is None or isinstance(value, bool) for value in defaults.values()):
        return {}
    known_keywords = calls.COMMON_KEYWORDS | calls.LOSS_KEYWORDS | frozenset(defaults)
    settings = (defaults, known_keywords)
    try:
        norm_replacement = _norm_replacement(getattr(module, _SECOND_NORM))
        if norm_replacement is None:
            return {}
        dependencies.check_only_calls_children(module)
        snapshot, _ = verify_module(_probe, module, *settings, inputs=_CHILDREN)
    except probe.Unsuitable:
        return {}
    description = f"add_{norm_replacement.description}"
    return {module: Replacement(description, _make_methods, settings, snapshot)}
