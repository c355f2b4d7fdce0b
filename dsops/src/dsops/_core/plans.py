"""Runs a declared op on real tensors.

What an op checks, allocates and launches depends only on its options and on its tensors' shapes,
strides, dtypes and devices. So the first call with those makes a plan, and a repeat follows it.
`scan` and `follow` run on every call, where each microsecond shows, so they use bare tuples.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsops._core import launch
from dsops._core.declare import Call, Input, Op, Option, bind_and_check, same_dtype
from dsops._core.launch import LOW_ADDRESS, aligned, invoke, is_freed
from dsops._core.modes import PLAIN_TYPES

MAX_PLANS = 1024  # for each op
_MAX_STRIDED_DIMS = 7  # of a view that libdsops reads in place
_OPTION_TYPES = frozenset((type(None), bool, int, float, str, torch.Size, torch.dtype))

# The shape and dtype of a tensor to allocate, or () for those of the first input.
Allocation = tuple[()] | tuple[tuple[int, ...], torch.dtype]


class Plan(NamedTuple):
    kernel: Callable[..., None]
    gpu: int
    allocations: list[Allocation | None]  # the outputs, with None if absent, and then any scratch
    output_count: int


PlanKey = tuple[Any, ...]
PlanCache = dict[PlanKey, Plan]


def scan(args: Sequence[Any]) -> tuple[PlanKey, list[int], bool] | None:
    """Returns a call's key, its tensors' addresses, and whether any of them requires a gradient.

    Returns None if an argument needs more than a plan: a subclass, or a tensor that is lazily
    negated, freed, unaligned, sparse or nested.
    """
    key: list[Any] = []
    addresses = []
    requires_grad = False
    try:
        for arg in args:
            arg_type = type(arg)
            if arg_type in _OPTION_TYPES:
                key.append(arg)
                continue
            if arg_type not in PLAIN_TYPES or arg.is_neg():
                return None
            address = arg.data_ptr()
            if address < LOW_ADDRESS and (address == 0 or is_freed(arg)):
                return None
            # A multiple of 8 suits every dtype, which spares the call of element_size().
            if address & 7 and address % arg.element_size():
                return None
            key += (arg.shape, arg.stride(), arg.dtype, arg.device)
            addresses.append(address)
            requires_grad |= arg.requires_grad
    except RuntimeError:  # sparse or nested, which the op's checks will report
        return None
    return tuple(key), addresses, requires_grad


def allocate(first: Tensor, allocation: Allocation) -> Tensor:
    if not allocation:
        return torch.empty_like(first)
    shape, dtype = allocation
    return first.new_empty(shape, dtype=dtype)


def follow(plan: Plan, first: Tensor, addresses: list[int]) -> Any:
    """Returns the output, or a tuple of outputs with None for those that are absent."""
    kernel, gpu, allocations, output_count = plan
    if len(allocations) == 1 and allocations[0] is not None:  # a shortcut for most calls
        output = allocate(first, allocations[0])
        addresses.append(output.data_ptr())
        invoke(kernel, gpu, addresses)
        return output
    tensors: list[Tensor | None] = []
    for allocation in allocations:
        if allocation is None:
            tensors.append(None)
        else:
            tensor = allocate(first, allocation)
            tensors.append(tensor)
            addresses.append(tensor.data_ptr())
    invoke(kernel, gpu, addresses)
    return tensors[0] if output_count == 1 else tuple(tensors[:output_count])


def make_plan(op: Op, args: Sequence[Any]) -> Plan:
    call = op.bind(args)
    first = call.first
    views = [launch.tensor_view(declared.name, args[i]) for i, declared in op.passed_inputs(args)]
    allocations: list[Allocation | None] = []

    def add_allocation(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        views.append(launch.view(name, shape, dtype))
        is_like_first = shape == first.shape and dtype == first.dtype and first.is_contiguous()
        allocations.append(() if is_like_first else (shape, dtype))

    for output in op.outputs:
        if output.is_present(call):
            add_allocation(output.name, tuple(output.shape(call)), output.dtype(call))
        else:
            allocations.append(None)
    if op.scratch_size and (size := op.scratch_size(call)):
        add_allocation("scratch", (size,), torch.float32)

    numbers = [
        (option.name, option.to_number(value))
        for option, value in zip(op.arguments, args, strict=True)
        if isinstance(option, Option) and option.to_number
    ]
    gpu = first.get_device()
    kernel = launch.shim(gpu).prepare(op.kernel_name or op.name, views, numbers)
    return Plan(kernel, gpu, allocations, len(op.outputs))


def _cached_plan(op: Op, cache: PlanCache, args: Sequence[Any]) -> Plan:
    scanned = scan(args)
    if scanned is None:
        return make_plan(op, args)
    key, _, _ = scanned
    plan = cache.get(key)
    if plan is None:
        if len(cache) >= MAX_PLANS:
            cache.clear()
        plan = cache[key] = make_plan(op, args)
    return plan


def _readable(tensor: Tensor, declared: Input, first: Tensor) -> Tensor:
    """The tensor, or a copy if the kernel cannot read it in place."""
    tensor = aligned(tensor)
    has_too_many_dims = max(first.dim(), tensor.dim()) > _MAX_STRIDED_DIMS
    if declared.layout == "broadcast":
        if has_too_many_dims:
            tensor = tensor.expand(first.shape)
        else:
            tensor = tensor.expand((*tensor.shape[:-1], first.shape[-1]))
    has_gaps_in_rows = tensor.shape[-1] > 1 and tensor.stride(-1) != 1
    if has_gaps_in_rows or has_too_many_dims or declared.layout == "dense":
        tensor = tensor.contiguous()
    return tensor.resolve_neg()


def _outputs_without_kernel(op: Op, call: Call, new_tensor: Callable[..., Tensor]) -> Any:
    tensors = []
    for output in op.outputs:
        if output.is_present(call):
            tensors.append(new_tensor(output.shape(call), dtype=output.dtype(call)))
        else:
            tensors.append(new_tensor(0))
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _has_rows(args: Sequence[Any], inputs: Sequence[tuple[int, Input]]) -> bool:
    """Weights do not count, and rotary_qk's k may have rows when its q has none."""
    for index, declared in inputs:
        if (index == 0 or declared.dtypes is same_dtype) and args[index].numel() > 0:
            return True
    return False


def _check_and_run(op: Op, cache: PlanCache, args: Sequence[Any]) -> Any:
    call = bind_and_check(op, args)
    first = call.first
    if first.is_meta:
        return _outputs_without_kernel(op, call, first.new_zeros)
    inputs = list(op.passed_inputs(args))
    for index, _ in inputs:
        launch.refuse_freed(args[index])
    result = op.composite(call)
    if result is not None:
        return result
    if not _has_rows(args, inputs):
        return _outputs_without_kernel(op, call, first.new_zeros)  # a sum over no rows is 0

    args = list(args)
    for index, declared in inputs:
        args[index] = _readable(args[index], declared, first)
    addresses = [args[index].data_ptr() for index, _ in inputs]
    return follow(_cached_plan(op, cache, args), args[0], addresses)


def run(op: Op, cache: PlanCache, args: Sequence[Any]) -> Any:
    """Runs any call. An absent output has no elements, as torch's dispatcher needs a tensor."""
    plan = None
    scanned = scan(args)
    if scanned:
        key, addresses, _ = scanned
        plan = cache.get(key)
    result = follow(plan, args[0], addresses) if plan else _check_and_run(op, cache, args)
    if type(result) is not tuple:
        return result
    return tuple(args[0].new_empty(0) if output is None else output for output in result)


def run_fake(op: Op, args: Sequence[Any]) -> Any:
    """Checks a call and gives outputs of the right shapes, for tracing."""
    call = bind_and_check(op, args)
    return _outputs_without_kernel(op, call, call.first.new_empty)


def run_into(op: Op, args: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    """Runs a kernel for a composite op, on dense arguments that need no check."""
    plan = make_plan(op, args)
    inputs = [aligned(args[index]) for index, _ in op.passed_inputs(args)]
    invoke(plan.kernel, plan.gpu, [tensor.data_ptr() for tensor in (*inputs, *outputs)])
