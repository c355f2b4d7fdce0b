"""Ops on DTensors. Each process runs the kernel on the rows that it holds.

torch.distributed is imported inside the functions, because it is slow to import and may be absent.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dsops._core.declare import SEED, Call, Input, Op, bind_and_check


def is_dtensor(arg: Any) -> bool:
    return isinstance(arg, Tensor) and hasattr(arg, "placements")


def _row_placements(op: Op, call: Call, mesh: Any) -> list[Any]:
    """The first input's placements, except that dimensions which must stay whole are gathered."""
    from torch.distributed.tensor import Replicate, Shard

    first: Any = call.first
    if not is_dtensor(first):
        return [Replicate()] * mesh.ndim
    splittable_dims = first.dim() - op.unsharded_dims(call)
    placements: list[Any] = []
    for placement in first.placements:
        if type(placement) is Shard and 0 <= placement.dim < splittable_dims:
            placements.append(placement)
        else:
            placements.append(Replicate())
    return placements


def _shared_dims(declared: Input, tensor: Tensor, call: Call) -> Mapping[int, int]:
    if declared.shared_dims:
        return declared.shared_dims(call)
    missing_dims = call.first.dim() - tensor.dim()
    return {
        dim + missing_dims: dim
        for dim, size in enumerate(tensor.shape)
        if size == call.first.shape[dim + missing_dims]
    }


def _local_seed(seed: Tensor, mesh: Any, row_placements: Sequence[Any]) -> Tensor:
    """A seed that is the same in the replicas of a shard, and differs between shards."""
    from torch.distributed.tensor import DTensor, Replicate

    common = DTensor.from_local(seed, mesh, [Replicate()] * mesh.ndim, run_check=True).to_local()
    shard_index = 0
    for mesh_dim, placement in enumerate(row_placements):
        if placement.is_shard():
            shard_index = shard_index * mesh.size(mesh_dim) + mesh.get_local_rank(mesh_dim)
    return common ^ shard_index


def _local_input(
    declared: Input, tensor: Any, call: Call, mesh: Any, row_placements: Sequence[Any]
) -> Any:
    """The part of an input that goes with this process's rows."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not is_dtensor(tensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    elif tensor.device_mesh != mesh:
        raise ValueError(f"{declared.name} is on {tensor.device_mesh}; expected {mesh}")
    shared_dims = _shared_dims(declared, tensor, call)
    placements: list[Any] = []
    grad_placements: list[Any] = []
    for row_placement in row_placements:
        if not isinstance(row_placement, Shard):
            placements.append(Replicate())
            grad_placements.append(Replicate())
        elif row_placement.dim in shared_dims:
            placements.append(Shard(shared_dims[row_placement.dim]))
            grad_placements.append(Shard(shared_dims[row_placement.dim]))
        else:  # every shard uses all of it, so its gradient is the sum of theirs
            placements.append(Replicate())
            grad_placements.append(Partial())
    return tensor.redistribute(mesh, placements).to_local(grad_placements=grad_placements)


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * max(size, 1))
    return tuple(strides)


def call_on_shards(op: Op, call_locally: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """The first input's rows stay where they are. A plain tensor counts as replicated."""
    from torch.distributed.tensor import DTensor

    if op.gradient is None:
        raise TypeError(
            f"dsops's {op.name} takes no DTensor. Call it on to_local() or full_tensor()."
        )
    call = bind_and_check(op, args)
    mesh = next(arg.device_mesh for arg in args if is_dtensor(arg))
    placements = _row_placements(op, call, mesh)
    local_args = list(args)
    for index, declared in op.passed_inputs(args):
        if declared.name == SEED.name:
            local_args[index] = _local_seed(args[index], mesh, placements)
        else:
            local_args[index] = _local_input(declared, args[index], call, mesh, placements)

    result = call_locally(*local_args)
    local_outputs = result if isinstance(result, tuple) else (result,)
    outputs = []
    for output, local in zip(op.outputs, local_outputs, strict=True):
        shape = torch.Size(output.shape(call))
        strides = _dense_strides(shape)
        outputs.append(
            DTensor.from_local(
                local, mesh, placements, run_check=False, shape=shape, stride=strides
            )
        )
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
