"""The table of ops. It registers each with torch, and picks the cheapest right way to call it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsops._core import autocast, autograd, dtensor, modes, plans
from dsops._core.declare import Op, schema
from dsops._core.modes import any_mode_is_active, in_forward_mode, in_transform, is_compiling
from dsops._core.plans import follow, scan

OPS: dict[str, Op] = {}

_library = torch.library.Library("dsops", "DEF")
_HAS_REGISTER_AUTOGRAD = hasattr(torch.library, "register_autograd")  # torch 2.4 and later

_Runner = Callable[[tuple[Any, ...]], Any]


def _register_with_torch(op: Op, run: _Runner, hooks: autograd.Hooks) -> Any:
    """Defines torch.ops.dsops.NAME, and returns it."""
    _library.define(schema(op))
    torch_op = getattr(torch.ops.dsops, op.name).default
    defaults = tuple(argument.default_value for argument in torch_op._schema.arguments)

    def kernel(runner: _Runner, *args: Any) -> Any:
        if in_forward_mode():  # any tangent has been dropped on the way here
            autograd.refuse_forward_mode(op.name)
        return runner(args + defaults[len(args) :])  # the dispatcher omits trailing defaults

    real_kernel = functools.partial(kernel, run)
    fake_kernel = functools.partial(kernel, functools.partial(plans.run_fake, op))
    _library.impl(op.name, real_kernel, "CPU")
    _library.impl(op.name, real_kernel, "CUDA")
    if _HAS_REGISTER_AUTOGRAD:
        name = f"dsops::{op.name}"
        torch.library.register_fake(name, fake_kernel, lib=_library)
        torch.library.register_autograd(
            name, hooks.backward, setup_context=hooks.setup_context, lib=_library
        )
    else:
        _library.impl(op.name, fake_kernel, "Meta")
    return torch_op


def _needs_gradient(args: tuple[Any, ...]) -> bool:
    if not torch.is_grad_enabled():
        return False
    return any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


def _transform_takes_torch_op(args: tuple[Any, ...]) -> bool:
    """Whether the active torch.func transform needs the registered op and no autograd.Function.

    torch.func.grad takes no registered op, so it has to break a compiled graph. vmap need not.
    """
    if is_compiling():
        return any(map(modes.is_batched, args))
    return modes.is_functionalizing()


def define(op: Op) -> Callable[..., Any]:
    """Registers the op, and returns a function that takes all of its arguments by position.

    The parts are closures, because those are quicker to call than methods.
    """
    OPS[op.name] = op
    cache: plans.PlanCache = {}
    run = functools.partial(plans.run, op, cache)
    promote = autocast.promoter(op)
    hooks = autograd.hooks(op)
    setup_context = hooks.setup_context
    torch_op = _register_with_torch(op, run, hooks)

    def call_op(*args: Any) -> Any:
        """Follows a plan, if a like call has left one and torch need not see this call."""
        if is_compiling() or any_mode_is_active() or in_forward_mode():
            return call_without_plan(args)
        scanned = scan(args)
        if scanned is None:
            return call_without_plan(args)
        key, addresses, requires_grad = scanned
        plan = cache.get(key)
        if plan is None:
            return call_without_plan(args)
        if requires_grad and torch.is_grad_enabled():
            return apply_with_plan(*args, (plan, addresses))
        return follow(plan, args[0], addresses)

    def call_without_plan(args: tuple[Any, ...]) -> Any:
        args = promote(args)
        if any(map(dtensor.is_dtensor, args)):
            return dtensor.call_on_shards(op, call_op, args)
        if in_transform():
            if _transform_takes_torch_op(args):
                return torch_op(*args)
            return modes.never_compiled(lambda: apply_in_transform(*args))()
        if is_compiling():
            return torch_op(*args)
        needs_dispatcher = modes.needs_dispatcher(args)
        if needs_dispatcher and _HAS_REGISTER_AUTOGRAD:
            return torch_op(*args)
        if _needs_gradient(args) or in_forward_mode():
            return eager_function.apply(*args, None)
        return torch_op(*args) if needs_dispatcher else run(args)

    def call_below_autograd(*args: Any) -> Any:
        return torch_op(*args) if modes.needs_dispatcher(args) else run(args)

    def eager_forward(ctx: Any, *args_and_plan: Any) -> Any:
        """After the op's arguments comes (plan, addresses), or None."""
        args, planned = args_and_plan[:-1], args_and_plan[-1]
        if planned:
            plan, addresses = planned
            output = follow(plan, args[0], addresses)
        else:
            output = call_below_autograd(*args)
        setup_context(ctx, args, output)
        return output

    eager_function = autograd.function_class(
        op.name, forward=eager_forward, backward=hooks.backward
    )
    # Function.apply only adds care for transforms, and a planned call is under none.
    apply_with_plan = super(torch.autograd.Function, eager_function).apply
    # torch.func takes only this form, whose calls cost tens of microseconds more.
    apply_in_transform = autograd.function_class(
        op.name,
        forward=call_below_autograd,
        setup_context=setup_context,
        backward=hooks.backward,
        vmap=functools.partial(autograd.vmap_by_looping, call_op),
    ).apply
    return call_op
