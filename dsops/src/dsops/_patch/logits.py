"""A linear layer's result that is computed only if somebody reads it.

It is a real tensor in autograd's graph, so whatever a model or its caller does with it is right.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map

from dsops._launch import is_freed

aten = torch.ops.aten
Step = tuple[Any, tuple[Any, ...], dict[str, Any]]  # an op, and its arguments after the logits


@dataclasses.dataclass(eq=False)
class Layer:
    tensors: list[Any]  # x, the weight, and the bias or None
    versions: list[int | None] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.versions = self._versions()

    def _versions(self) -> list[int | None]:
        return [None if t is None else t._version for t in self.tensors]

    def is_unchanged(self) -> bool:
        return self.versions == self._versions() and not is_freed(self.tensors[1])

    def copy_parameters(self) -> None:
        """Before an optimizer changes them."""
        if self.is_unchanged():
            x, *parameters = self.tensors
            is_trained = [p is not None and p.requires_grad and p.is_leaf for p in parameters]
            kept = zip(parameters, is_trained, strict=True)
            self.tensors = [x, *(p.detach().clone() if copied else p for p, copied in kept)]
            self.versions = self._versions()


@dataclasses.dataclass(eq=False)
class Recipe:
    layer: Layer | None  # until the value is made
    steps: tuple[Step, ...] = ()
    made: Tensor | None = None

    def value(self) -> Tensor:
        if self.layer:
            if not self.layer.is_unchanged():
                raise RuntimeError(
                    "dsops.patch computes these logits when they are first read, and the output "
                    "layer or its input has changed since the forward pass. Read them sooner."
                )
            device = self.layer.tensors[0].device.type
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(device, enabled=False),
            ):
                self.made = functional.linear(*self.layer.tensors)
                for op, args, kwargs in self.steps:
                    self.made = op(self.made, *args, **kwargs)
            self.layer = None
        assert self.made is not None
        return self.made


def _can_wait(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """What models do between their head and their loss, and accelerate after it."""
    if op in (aten.mul.Tensor, aten.div.Tensor):
        return type(args[1]) in (int, float)
    return op is aten.tanh.default or (op is aten._to_copy.default and kwargs.keys() == {"dtype"})


def _of_value(name: str) -> Callable[..., Any]:
    """For a method that does not go through the dispatcher."""

    def method(self: "Logits", *args: Any, **kwargs: Any) -> Any:
        value = self.recipe.value().detach().requires_grad_(self.requires_grad)
        return getattr(value, name)(*args, **kwargs)

    return method


class Logits(Tensor):
    recipe: Recipe

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, recipe: Recipe, shape: Any, dtype: torch.dtype, device: Any) -> Any:
        logits = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        logits.recipe = recipe
        return logits

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, cls):
            recipe = first.recipe
            if op is aten.detach.default:
                return cls(recipe, first.shape, first.dtype, first.device)
            if recipe.layer and _can_wait(op, args, kwargs):
                longer = Recipe(recipe.layer, (*recipe.steps, (op, args[1:], kwargs)))
                return cls(longer, first.shape, kwargs.get("dtype", first.dtype), first.device)
            if torch.Tag.inplace_view in op.tags:
                raise RuntimeError(f"a patched model's logits do not take {op}. Clone them first.")
        args, kwargs = tree_map(
            lambda a: a.recipe.value() if isinstance(a, cls) else a, (args, kwargs)
        )
        return op(*args, **kwargs)


for _name in (
    *("numpy", "tolist", "data_ptr", "untyped_storage"),
    *("__repr__", "__reduce_ex__", "__deepcopy__", "__dlpack__"),
):
    setattr(Logits, _name, _of_value(_name))


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        recipe = Recipe(Layer([x, weight, bias]))
        return Logits(recipe, (*x.shape[:-1], len(weight)), x.dtype, x.device)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        rows = dy.reshape(-1, len(weight))
        return (
            dy @ weight if needed[0] else None,
            rows.T @ x.reshape(len(rows), -1) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
        )


deferred: Callable[..., Tensor] = _Deferred.apply


def unread(logits: Tensor) -> tuple[Layer, float | None] | None:
    """The layer and the soft cap, if that is all there is to these logits."""
    if not (isinstance(logits, Logits) and logits.grad_fn and (layer := logits.recipe.layer)):
        return None
    steps = [
        (op, *args)
        for op, args, kwargs in logits.recipe.steps
        if kwargs != {"dtype": torch.float32}
    ]
    cap: Any = steps[0][1] if steps and steps[0][0] is aten.div.Tensor else None
    capping = [(aten.div.Tensor, cap), (aten.tanh.default,), (aten.mul.Tensor, cap)]
    is_known = not steps or (steps == capping and cap > 0)
    return (layer, cap) if is_known and layer.is_unchanged() else None
