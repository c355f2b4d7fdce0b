"""The table of ops. It registers each with torch, and picks the cheapest right way to call it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsops._core import autocast as _autocast
from dsops._core import autograd as _autograd
from dsops._core import dtensor as _sharded
from dsops._core import modes as _watchers
from dsops._core import plans as _plans
from dsops._core.autograd import Body
from dsops._core.declare import Op, schema
from dsops._core.modes import anywhere, in_forward_mode, in_transform, is_compiling
from dsops._core.plans import follow, scan

OPS: dict[str, Op] = {}

_library = torch.library.Library("dsops", "DEF")
_HAS_REGISTER_AUTOGRAD = hasattr(torch.library, "register_autograd")  # torch 2.4 and later


def _register(op: Op, run: Body, setup_context: Body, gradients: Body) -> Any:
    _library.define(schema(op))
    registered = getattr(torch.ops.dsops, op.name).default
    defaults = tuple(argument.default_value for argument in registered._schema.arguments)

    def kernel(body: Callable[..., Any], *args: Any) -> Any:
        if in_forward_mode():  # any tangent has been dropped on the way here
            _autograd.refuse_forward_mode(op.name)
        return body(args + defaults[len(args) :])  # the dispatcher leaves those out

    real = functools.partial(kernel, run)
    fake = functools.partial(kernel, functools.partial(_plans.shapes_only, op))
    _library.impl(op.name, real, "CPU")
    _library.impl(op.name, real, "CUDA")
    if _HAS_REGISTER_AUTOGRAD:
        name = f"dsops::{op.name}"
        torch.library.register_fake(name, fake, lib=_library)
        torch.library.register_autograd(name, gradients, setup_context=setup_context, lib=_library)
    else:
        _library.impl(op.name, fake, "Meta")
    return registered


def define(op: Op) -> Callable[..., Any]:
    """Enters the op in the table and as torch.ops.dsops.NAME. Gives a function of its arguments."""
    OPS[op.name] = op
    plans: _plans.Plans = {}
    run, promoted = functools.partial(_plans.run, op, plans), _autocast.promoter(op)
    setup_context, gradients = _autograd.hooks(op)
    registered = _register(op, run, setup_context, gradients)

    def below_autograd(*args: Any) -> Any:
        return registered(*args) if _watchers.of(args) else run(args)

    def forward(ctx: Any, *args: Any) -> Any:
        """After the op's arguments comes its plan with the addresses, or None."""
        planned, args = args[-1], args[:-1]
        output = follow(planned[0], args[0], planned[1]) if planned else below_autograd(*args)
        setup_context(ctx, args, output)
        return output

    def call(*args: Any) -> Any:
        is_compiled = is_compiling()
        is_direct = not (is_compiled or anywhere() or in_forward_mode())
        if is_direct and (scanned := scan(args)) and (plan := plans.get(scanned[0])):
            if scanned[2] and torch.is_grad_enabled():
                return planned_differentiable(*args, (plan, scanned[1]))
            return follow(plan, args[0], scanned[1])
        args = promoted(args)
        if any(map(_sharded.is_dtensor, args)):
            return _sharded.call(op, call, args)
        # torch.func.grad takes no registered op, so it has to break a compiled graph.
        if is_compiled and (not in_transform() or any(map(_watchers.is_batched, args))):
            return registered(*args)
        if in_transform():
            if not is_compiled and _watchers.is_functionalizing():
                return registered(*args)
            return _watchers.uncompiled(lambda: transformable(*args))()
        is_watched = _watchers.of(args)
        if is_watched and _HAS_REGISTER_AUTOGRAD:
            return registered(*args)
        if _needs_gradient(args) or in_forward_mode():
            return differentiable.apply(*args, None)
        return registered(*args) if is_watched else run(args)

    differentiable = _autograd.function(op.name, forward=forward, backward=gradients)
    # Function.apply only adds care for transforms, and a planned call is under none.
    planned_differentiable = super(torch.autograd.Function, differentiable).apply
    # torch.func takes only this form, whose calls cost tens of microseconds more.
    transformable = _autograd.function(
        op.name,
        forward=below_autograd,
        setup_context=setup_context,
        backward=gradients,
        vmap=functools.partial(_autograd.one_by_one, call),
    ).apply
    return call


def _needs_gradient(args: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in args)
