"""Runs a declared op on real tensors.

What an op checks, allocates and launches depends only on its options and on its tensors' shapes,
strides, dtypes and devices. So a plan is made for each such call, and a repeat only follows it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsops._core import launch as _launch
from dsops._core.declare import Args, Input, Op, Option, checked, own_dtype
from dsops._core.launch import LOW_ADDRESS, aligned, invoke, is_freed
from dsops._core.modes import PLAIN

_CONSTANTS = frozenset((type(None), bool, int, float, str, torch.Size, torch.dtype))
MOST_PLANS = 1024  # for each op
_MOST_STRIDED_DIMS = 7  # of a view that libdsops reads in place

Spec = tuple[()] | tuple[tuple[int, ...], torch.dtype]  # empty: like the first input


class Plan(NamedTuple):
    kernel: Callable[..., None]
    gpu: int
    arrays: list[Spec | None]  # the outputs, with None for an absent one, and then any scratch
    outputs: int


Plans = dict[tuple[Any, ...], Plan]


def scan(args: Sequence[Any]) -> tuple[tuple[Any, ...], list[int], bool] | None:
    """A call's key, its tensors' addresses and whether one wants a gradient, if all are plain."""
    key: list[Any] = []
    addresses, wants_gradient = [], False
    try:
        for arg in args:
            if (kind := type(arg)) in _CONSTANTS:
                key.append(arg)
                continue
            if kind not in PLAIN or arg.is_neg():
                return None
            if (at := arg.data_ptr()) < LOW_ADDRESS and (not at or is_freed(arg)):
                return None
            if at & 7 and at % arg.element_size():
                return None
            key += (arg.shape, arg.stride(), arg.dtype, arg.device)
            addresses.append(at)
            wants_gradient |= arg.requires_grad
    except RuntimeError:  # sparse or nested, which the op's checks will say
        return None
    return tuple(key), addresses, wants_gradient


def empty(first: Tensor, spec: Spec) -> Tensor:
    return first.new_empty(spec[0], dtype=spec[1]) if spec else torch.empty_like(first)


def follow(plan: Plan, first: Tensor, addresses: list[int]) -> Any:
    """The output, or a tuple of them with None for those that are absent."""
    kernel, gpu, arrays, outputs = plan
    if len(arrays) == 1 and arrays[0] is not None:  # most calls, in which each microsecond shows
        addresses.append((output := empty(first, arrays[0])).data_ptr())
        invoke(kernel, gpu, addresses)
        return output
    made: list[Tensor | None] = []
    for spec in arrays:
        if spec is None:
            made.append(None)
        else:
            made.append(array := empty(first, spec))
            addresses.append(array.data_ptr())
    invoke(kernel, gpu, addresses)
    return made[0] if outputs == 1 else tuple(made[:outputs])


def _plan(op: Op, args: Sequence[Any]) -> Plan:
    a = op.named(args)
    views = [_launch.view_of(declared.name, args[index]) for index, declared in op.inputs(args)]
    wanted = [(o.name, (tuple(o.shape(a)), o.dtype(a)) if o.when(a) else None) for o in op.outputs]
    if op.scratch:
        wanted.append(("scratch", ((op.scratch(a),), torch.float32)))
    views += [_launch.view(name, *spec) for name, spec in wanted if spec]
    numbers = [
        (option.name, option.number(value))
        for option, value in zip(op.arguments, args, strict=True)
        if isinstance(option, Option) and option.number
    ]
    gpu = a.first.get_device()
    like_first = (a.first.shape, a.first.dtype) if a.first.is_contiguous() else ()
    arrays = [() if spec == like_first else spec for _, spec in wanted]
    kernel = _launch.shim(gpu).prepare(op.kernel or op.name, views, numbers)
    return Plan(kernel, gpu, arrays, len(op.outputs))


def _readable(tensor: Tensor, declared: Input, first: Tensor) -> Tensor:
    """The tensor, or a copy if the kernel cannot read it in place."""
    tensor = aligned(tensor)
    is_deep = max(first.dim(), tensor.dim()) > _MOST_STRIDED_DIMS
    if declared.layout == "broadcast":
        tensor = tensor.expand(first.shape if is_deep else (*tensor.shape[:-1], first.shape[-1]))
    has_gaps = tensor.shape[-1] > 1 and tensor.stride(-1) != 1
    if has_gaps or is_deep or declared.layout == "dense":
        tensor = tensor.contiguous()
    return tensor.resolve_neg()


def _placeholders(op: Op, a: Args, make: Callable[..., Tensor]) -> Any:
    outputs = [make(o.shape(a), dtype=o.dtype(a)) if o.when(a) else make(0) for o in op.outputs]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def shapes_only(op: Op, args: Sequence[Any]) -> Any:
    """The op's fake kernel."""
    a = checked(op, args)
    return _placeholders(op, a, a.first.new_empty)


def run_into(op: Op, args: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    """For `in_torch`: runs a kernel on dense arguments that are known to be right."""
    plan, inputs = _plan(op, args), [aligned(args[index]) for index, _ in op.inputs(args)]
    invoke(plan.kernel, plan.gpu, [tensor.data_ptr() for tensor in (*inputs, *outputs)])


def run(op: Op, plans: Plans, args: Sequence[Any]) -> Any:
    """Checks any call, and runs it. An absent output has no elements."""
    scanned = scan(args)
    if scanned and (plan := plans.get(scanned[0])):
        result = follow(plan, args[0], scanned[1])
    else:
        a, args = checked(op, args), list(args)
        inputs = list(op.inputs(args))
        if not a.first.is_meta:
            for index, _ in inputs:
                _launch.refuse_freed(args[index])
            if (result := op.in_torch(a)) is not None:
                return result
        has_rows = (args[i].numel() for i, d in inputs if i == 0 or d.dtypes is own_dtype)
        if a.first.is_meta or not any(has_rows):
            return _placeholders(op, a, a.first.new_zeros)  # a sum over no rows is 0
        for index, declared in inputs:
            args[index] = _readable(args[index], declared, a.first)
        key = scanned[0] if (scanned := scan(args)) else ()
        plan = plans.get(key) or _plan(op, args)
        if key:
            if len(plans) >= MOST_PLANS:
                plans.clear()
            plans[key] = plan
        result = follow(plan, args[0], [args[index].data_ptr() for index, _ in inputs])
    if type(result) is not tuple:
        return result
    return tuple(args[0].new_empty(0) if output is None else output for output in result)
