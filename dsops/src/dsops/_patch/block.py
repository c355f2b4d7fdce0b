"""A pre-norm decoder block, whose additions join the kernels and products beside them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from dsops._core import autocast, modes
from dsops._fp8 import layers as fp8_layers
from dsops._patch import calls, dependencies, norm, probe
from dsops._patch.guard import Guard
from dsops._patch.swap import Methods, Replacement, replacement_of
from dsops._patch.verify import verify_module

_FIRST_NORM = "input_layernorm"
_SECOND_NORM = "post_attention_layernorm"
_CHILDREN = {_FIRST_NORM, "self_attn", _SECOND_NORM, "mlp"}


def _can_call_instead(module: Any, method_name: str) -> bool:
    """Whether the module is patched, has this method, and would do nothing more when called."""
    module_class = type(module)
    return (
        hasattr(module_class, method_name)
        and module_class.forward is module_class._dsops_forward
        and calls.only_runs_forward(module)
    )


def _norm_and_residual(norm_layer: Any, x: Tensor) -> Any:
    if torch.is_grad_enabled() and _can_call_instead(norm_layer, "_dsops_norm_and_residual"):
        return norm_layer._dsops_norm_and_residual(x)
    return calls.quickest_callable(norm_layer)(x), x


def _add_and_norm(norm_layer: Any, attended: Tensor, x: Tensor) -> Any:
    if _can_call_instead(norm_layer, "_dsops_add_and_norm"):
        return norm_layer._dsops_add_and_norm(attended, x)
    total = x + attended
    return norm_layer(total), total


def _second_half_in_fp8(norm_layer: Any, mlp: Any, attended: Tensor, x: Tensor) -> Tensor | None:
    """The block's result, if its MLP runs in fp8 and the norm's kernel can make the cast."""
    if not _can_call_instead(mlp, "_dsops_fp8_arguments"):
        return None
    mlp_arguments = mlp._dsops_fp8_arguments(x)
    if not (mlp_arguments and _can_call_instead(norm_layer, "_dsops_plain_rms_arguments")):
        return None
    norm_arguments = norm_layer._dsops_plain_rms_arguments(x)
    if not (norm_arguments and modes.are_plain_tensors((attended, norm_arguments[0]))):
        return None
    if attended.shape != x.shape or not (attended.dtype is x.dtype is autocast.matmul_dtype(x)):
        return None
    return fp8_layers.add_norm_and_mlp(attended, x, *norm_arguments, *mlp_arguments)


def _second_half(norm_layer: Any, mlp: Any, attended: Tensor, x: Tensor, is_training: bool) -> Any:
    if is_training and (y := _second_half_in_fp8(norm_layer, mlp, attended, x)) is not None:
        return y
    normalized, total = _add_and_norm(norm_layer, attended, x)
    if torch.is_grad_enabled() and _can_call_instead(mlp, "_dsops_plus_residual"):
        return mlp._dsops_plus_residual(normalized, total)
    return total + calls.quickest_callable(mlp)(normalized)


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
        children = self._modules
        normalized, x = _norm_and_residual(children[_FIRST_NORM], args[0])
        attention = calls.quickest_callable(children["self_attn"])
        attended, _ = attention(hidden_states=normalized, **{**defaults, **kwargs})
        return _second_half(children[_SECOND_NORM], children["mlp"], attended, x, self.training)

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
