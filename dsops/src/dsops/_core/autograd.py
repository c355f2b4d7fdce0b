"""An op's gradient, in the forms that autograd and torch.func take."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from dsops._core.declare import Op

Body = Callable[..., Any]


def refuse_forward_mode(name: str) -> NoReturn:
    raise NotImplementedError(f"dsops's {name} has no forward-mode derivative (jvp)")


def hooks(op: Op) -> tuple[Body, Body]:
    """setup_context and backward."""
    save, backward, takes_none = op.gradient or (None, None, False)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if save:
            tensors, ctx.others = save(output, *inputs)
            ctx.save_for_backward(*tensors)
        if takes_none:
            ctx.set_materialize_grads(False)

    def gradients(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        if backward is None:
            raise NotImplementedError(
                f"dsops has no second derivatives ({op.name} has no gradient)"
            )
        needed = ctx.needs_input_grad
        leading = backward(ctx.saved_tensors, ctx.others, needed, *output_gradients)
        return *leading, *[None] * (len(needed) - len(leading))

    return setup_context, gradients


def function(name: str, **methods: Body) -> Any:
    methods["jvp"] = lambda *_: refuse_forward_mode(name)
    static = {key: staticmethod(method) for key, method in methods.items()}
    return type(f"dsops_{name}", (torch.autograd.Function,), static)


def one_by_one(call: Body, info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
    """A rule for vmap. Each sample may have its own weights and seed, so each gets a launch."""

    def sample(arg: Any, dim: int | None, index: int) -> Any:
        if not isinstance(dim, int):
            return arg
        return arg.select(dim, index) if info.batch_size else arg.sum(dim, dtype=arg.dtype)

    def stacked(parts: Any) -> Tensor:
        if any(part is None for part in parts):  # absent: empty at first, and None in repeats
            return torch.empty(info.batch_size, 0)
        return torch.stack(parts)[: info.batch_size]

    results = [
        call(*(sample(arg, dim, index) for arg, dim in zip(args, dims, strict=True)))
        for index in range(info.batch_size or 1)  # an empty batch has shapes too
    ]
    if isinstance(results[0], Tensor):
        return stacked(results), 0
    return tuple(map(stacked, zip(*results, strict=True))), 0
