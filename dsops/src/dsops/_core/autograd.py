"""An op's gradient, in the forms that autograd and torch.func take."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from dsops._core.declare import Op


class Hooks(NamedTuple):
    """Two methods of an autograd.Function, which torch.library.register_autograd takes too."""

    setup_context: Callable[..., None]
    backward: Callable[..., tuple[Tensor | None, ...]]


def refuse_forward_mode(op_name: str) -> NoReturn:
    raise NotImplementedError(f"dsops's {op_name} has no forward-mode derivative (jvp)")


def _hooks_that_refuse(op_name: str) -> Hooks:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    def backward(ctx: Any, *output_gradients: Tensor) -> NoReturn:
        raise NotImplementedError(f"dsops has no second derivatives ({op_name} has no gradient)")

    return Hooks(setup_context, backward)


def hooks(op: Op) -> Hooks:
    if op.gradient is None:
        return _hooks_that_refuse(op.name)
    save, compute_gradients, accepts_none = op.gradient

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors, ctx.constants = save(output, *inputs)
        ctx.save_for_backward(*tensors)
        if accepts_none:
            ctx.set_materialize_grads(False)

    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        needs_grad = ctx.needs_input_grad
        gradients = compute_gradients(
            ctx.saved_tensors, ctx.constants, needs_grad, *output_gradients
        )
        padding = [None] * (len(needs_grad) - len(gradients))
        return *gradients, *padding

    return Hooks(setup_context, backward)


def function_class(op_name: str, **methods: Callable[..., Any]) -> Any:
    """A subclass of autograd.Function with these static methods."""
    methods["jvp"] = lambda *_: refuse_forward_mode(op_name)
    body = {name: staticmethod(method) for name, method in methods.items()}
    return type(f"dsops_{op_name}", (torch.autograd.Function,), body)


def _select_sample(arg: Any, batch_dim: int | None, index: int) -> Any:
    if not isinstance(batch_dim, int):
        return arg
    if arg.shape[batch_dim] == 0:
        return arg.sum(batch_dim, dtype=arg.dtype)  # zeros in the shape of one sample
    return arg.select(batch_dim, index)


def _stack_samples(outputs: Sequence[Any], batch_size: int) -> Tensor:
    # An absent output has no elements in a first call, and is None when the plan is reused.
    if any(output is None for output in outputs):
        return torch.empty(batch_size, 0)
    return torch.stack(list(outputs))[:batch_size]


def vmap_by_looping(
    function: Callable[..., Any], info: Any, batch_dims: tuple[Any, ...], *args: Any
) -> tuple[Any, int]:
    """A rule for vmap. Samples may differ in their weights and seed, so each gets a launch."""
    results = []
    for index in range(max(info.batch_size, 1)):  # an empty batch still needs the output's shape
        sample = [_select_sample(arg, d, index) for arg, d in zip(args, batch_dims, strict=True)]
        results.append(function(*sample))
    if isinstance(results[0], Tensor):
        return _stack_samples(results, info.batch_size), 0
    by_output = zip(*results, strict=True)
    return tuple(_stack_samples(outputs, info.batch_size) for outputs in by_output), 0
