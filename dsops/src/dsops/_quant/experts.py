"""Modules that hold a stack of experts, and whose forward can become one grouped product.

A module is taken for one of these only if it computes the same on small weights.
"""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from dsops._core.modules import unpatched_class
from dsops._quant.module import QuantizedModule

# Called as product(weight's name, rows, each row's expert).
_Product = Callable[[str, Tensor, Tensor], Tensor]
_PROBE_WIDTH, _PROBE_ROWS = 16, 6


def _routed_forward(
    module: Any, product: _Product, count: int, x: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    def project(name: str, rows: Tensor) -> Tensor:
        y = product(name, rows, experts)
        bias = module._parameters.get(f"{name}_bias")
        return y if bias is None else y + bias[experts.clamp(0, count - 1)]

    tokens, top_k = chosen.shape
    experts, order = chosen.flatten().long(), None
    if tokens * top_k > count:  # each expert's rows go together, to share the reading of it
        experts, order = experts.sort(stable=True)
        rows = x[order.div(top_k, rounding_mode="floor")]
    else:
        rows = x[:, None].expand(-1, top_k, -1).flatten(0, 1)

    if module.has_gate:
        hidden = module._apply_gate(project("gate_up_proj", rows))
    else:
        hidden = module.act_fn(project("up_proj", rows))
    y = project("down_proj", hidden)
    if order is not None:
        y = torch.empty_like(y).index_copy(0, order, y)
    y = y.view(tokens, top_k, y.shape[-1])
    return torch.bmm(shares[:, None].to(y.dtype), y)[:, 0].to(x.dtype)


def _sorted_forward(product: _Product, x: Tensor, sizes: Sequence[int]) -> Tensor:
    experts = torch.repeat_interleave(torch.as_tensor(sizes, device="cpu"))
    return product("weight", x, experts.to(x.device))


class RoutedExperts(QuantizedModule):
    """Whole gated MLPs, called with the router's choices. This is transformers' usual form."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        x, chosen, shares = _in_order(super().forward, args, kwargs)
        count = self._layouts["down_proj"].shape[0]
        return _routed_forward(self, self.multiply_by_experts, count, x, chosen, shares)


class SortedExperts(QuantizedModule):
    """One matrix for each expert, called with rows that are sorted, and the number for each."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        x, sizes = _in_order(super().forward, args, kwargs)
        return _sorted_forward(self.multiply_by_experts, x, sizes)


def _in_order(original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Each family has its own names for the arguments."""
    return inspect.signature(original).bind(*args, **kwargs).args if kwargs else args


class ExpertsForm(NamedTuple):
    base: type[QuantizedModule]
    names: tuple[str, ...]
    is_transposed: bool


def _sample(*shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _computes_the_same(
    module: Module,
    parameters: Mapping[str, Tensor],
    is_transposed: bool,
    ours: Callable[..., Tensor],
    args: tuple[Any, ...],
) -> bool:
    """`ours` is called with a stand-in for the module, a product, and the arguments."""

    def product(name: str, rows: Tensor, experts: Tensor) -> Tensor:
        weights = parameters[name].mT if is_transposed else parameters[name]
        return (weights[experts] @ rows[..., None])[..., 0]

    if module._parameters.keys() - parameters.keys():
        return False
    stand_in: Any = copy.copy(module)
    stand_in.__class__ = unpatched_class(module)
    vars(stand_in).pop("forward", None)
    stand_in._parameters = dict(parameters)
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            expected, actual = stand_in.forward(*args), ours(stand_in, product, *args)
        return bool(expected.shape == actual.shape and torch.allclose(actual, expected, 1e-3, 1e-3))
    except Exception:  # it is some other kind of module
        return False


def _as_routed(module: Any) -> ExpertsForm | None:
    has_gate = getattr(module, "has_gate", None)
    names = ("gate_up_proj" if has_gate else "up_proj", "down_proj")
    if has_gate is None or any(module._parameters.get(name) is None for name in names):
        return None
    count, is_transposed = len(module.down_proj), bool(getattr(module, "is_transposed", False))
    parameters = {}
    for name, features in zip(names, ((1 + has_gate) * _PROBE_WIDTH, _PROBE_WIDTH), strict=True):
        weight = _sample(count, features, _PROBE_WIDTH) / 4
        parameters[name] = weight.mT.contiguous() if is_transposed else weight
        if f"{name}_bias" in module._parameters:
            parameters[f"{name}_bias"] = _sample(count, features)
    shares, chosen = _sample(_PROBE_ROWS, count).topk(min(count, 2))

    def ours(stand_in: Any, product: _Product, *args: Any) -> Tensor:
        return _routed_forward(stand_in, product, count, *args)

    args = (_sample(_PROBE_ROWS, _PROBE_WIDTH), chosen, shares)
    # A router may choose among more experts than have weights, such as ones that do nothing.
    has_weights_for_all = getattr(module, "num_experts", count) == count
    if has_weights_for_all and _computes_the_same(module, parameters, is_transposed, ours, args):
        return ExpertsForm(RoutedExperts, names, is_transposed)
    return None


def _as_sorted(module: Any) -> ExpertsForm | None:
    if list(module._parameters) != ["weight"] or module._modules:
        return None
    count = len(module.weight)
    sizes = [(1 + expert) % 3 for expert in range(count)]
    parameters = {"weight": _sample(count, 2 * _PROBE_WIDTH, _PROBE_WIDTH)}

    def ours(_: Any, product: _Product, *args: Any) -> Tensor:
        return _sorted_forward(product, *args)

    if _computes_the_same(
        module, parameters, False, ours, (_sample(sum(sizes), _PROBE_WIDTH), sizes)
    ):
        return ExpertsForm(SortedExperts, ("weight",), is_transposed=False)
    return None


def stack_size(module: Module) -> int | None:
    """The first dimension of the module's own parameter with three dimensions, if it has one."""
    if not isinstance(module, torch.nn.modules.conv._ConvNd):
        for parameter in module.parameters(recurse=False):
            if parameter.dim() == 3:
                return len(parameter)
    return None


def experts_form(module: Module) -> ExpertsForm | None:
    """How a module that is not yet quantized holds its experts, if dsops can group them."""
    if not stack_size(module):
        return None
    return _as_routed(module) or _as_sorted(module)
