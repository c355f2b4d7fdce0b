"""Ops on DTensors. Each process runs the kernel on its own rows."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dsops._core.declare import SEED, Args, Input, Op, checked


def is_dtensor(arg: Any) -> bool:
    return isinstance(arg, Tensor) and hasattr(arg, "placements")


def _axes(declared: Input, tensor: Tensor, a: Args) -> Mapping[int, int]:
    if declared.axes:
        return declared.axes(a)
    extra = a.first.dim() - tensor.dim()
    return {
        dim + extra: dim
        for dim, size in enumerate(tensor.shape)
        if size == a.first.shape[dim + extra]
    }


def _own_seed(seed: Tensor, mesh: Any, places: list[Any]) -> Tensor:
    """The same in copies of a shard, and another in each shard."""
    from torch.distributed.tensor import DTensor, Replicate

    common = DTensor.from_local(seed, mesh, [Replicate()] * mesh.ndim, run_check=True).to_local()
    shard = 0
    for dim, place in enumerate(places):
        if place.is_shard():
            shard = shard * mesh.size(dim) + mesh.get_local_rank(dim)
    return common ^ shard


def _dense_strides(shape: Any) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * max(size, 1))
    return tuple(strides)


def call(op: Op, local_call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """The first input's rows stay where they are. A plain tensor counts as replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if op.gradient is None:
        raise TypeError(
            f"dsops's {op.name} takes no DTensor. Call it on to_local() or full_tensor()."
        )
    a = checked(op, args)
    mesh = next(arg.device_mesh for arg in args if is_dtensor(arg))
    everywhere, splittable = [Replicate()] * mesh.ndim, a.first.dim() - op.whole_dims(a)
    places = [
        place if type(place) is Shard and 0 <= place.dim < splittable else Replicate()
        for place in (a.first.placements if is_dtensor(a.first) else everywhere)
    ]
    local = list(args)
    for index, declared in op.inputs(args):
        tensor = args[index]
        if declared.name == SEED.name:
            local[index] = _own_seed(tensor, mesh, places)
            continue
        if not is_dtensor(tensor):
            tensor = DTensor.from_local(tensor, mesh, everywhere, run_check=False)
        elif tensor.device_mesh != mesh:
            raise ValueError(f"{declared.name} is on {tensor.device_mesh}; expected {mesh}")
        axes, own, of_gradient = _axes(declared, tensor, a), [], []
        for place in places:
            dim = axes.get(place.dim) if isinstance(place, Shard) else None
            own.append(Replicate() if dim is None else Shard(dim))
            # What serves every shard has the sum of their gradients.
            of_gradient.append(Partial() if place.is_shard() and dim is None else own[-1])
        local[index] = tensor.redistribute(mesh, own).to_local(grad_placements=of_gradient)

    result = local_call(*local)
    results = result if isinstance(result, tuple) else (result,)
    shapes = [torch.Size(output.shape(a)) for output in op.outputs]
    outputs = [
        DTensor.from_local(
            y, mesh, places, run_check=False, shape=shape, stride=_dense_strides(shape)
        )
        for y, shape in zip(results, shapes, strict=True)
    ]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
