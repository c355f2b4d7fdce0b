"""A decoder block, whose first addition joins the norm that follows it."""

import functools
import inspect
from typing import Any

from torch import Tensor
from torch.nn import Linear, Module

from dsops._patch import layers, probe
from dsops._patch.swap import Replacement, called, is_unobserved, replacement_of

_FIRST, _SECOND = "input_layernorm", "post_attention_layernorm"
_CHILDREN = {_FIRST, "self_attn", _SECOND, "mlp"}


def _methods(original: Any, defaults: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    keywords = dict(defaults)

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        children = self._modules
        norm = children[_SECOND]
        if len(args) != 1 or not (hasattr(type(norm), "_dsops_add") and is_unobserved(norm)):
            return original.forward(self, *args, **kwargs)
        normal = called(children[_FIRST])(args[0])
        attended, _ = called(children["self_attn"])(hidden_states=normal, **{**keywords, **kwargs})
        normal, total = norm._dsops_add(attended, args[0])
        return total + called(children["mlp"])(normal)

    return {"forward": forward}


class _Token:
    """Stands for an argument that the block must only pass on."""

    def __bool__(self) -> bool:
        raise probe.Unsuitable("it depends on its other arguments")


class _Stub(Linear):
    def __init__(self) -> None:
        super().__init__(8, 8, device="cpu", dtype=probe.DTYPE)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).tanh()


class _Attention(_Stub):
    def forward(self, *, hidden_states: Tensor, **given: Any) -> Any:  # type: ignore[override]
        self.given = given
        return super().forward(hidden_states), None


def _probe(module: Module, defaults: dict[str, Any]) -> None:
    stubs = {name: _Attention() if name == "self_attn" else _Stub() for name in sorted(_CHILDREN)}

    def expected(x: Tensor) -> Tensor:
        total = x + _Stub.forward(stubs["self_attn"], stubs[_FIRST](x))
        return total + stubs["mlp"](stubs[_SECOND](total))  # type: ignore[no-any-return]

    for call in probe.calls(module, _modules=stubs):
        for given in ({}, {name: _Token() for name in (*defaults, "any_other")}):
            probe.matching(
                functools.partial(call, **given), {None: expected}, [probe.sample(2, 3, 8)]
            )
            if stubs["self_attn"].given != defaults | given:
                raise probe.Unsuitable("it does not hand its attention just its own arguments")


def pre_norm(module: Module) -> dict[Module, Replacement] | None:
    """Other blocks lose next to nothing, so they get no reason."""
    if module._modules.keys() != _CHILDREN or module._parameters or module._buffers:
        return None
    norm, parameters = getattr(module, _SECOND), inspect.signature(type(module).forward).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    if not all(value is None or isinstance(value, bool) for value in defaults.values()):
        return None
    try:
        if not (own := replacement_of(norm) or (layers.norm(norm) or {}).get(norm)):
            return None
        with probe.isolated():
            _probe(module, defaults)
    except probe.Unsuitable:
        return None
    return {module: Replacement(f"add_{own.ops}", _methods, (tuple(defaults.items()),))}
