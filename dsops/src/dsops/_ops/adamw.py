"""The AdamW kernel, which updates many parameters in one launch."""

import array
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dsops._core.launch import dense_address, invoke, shim, view

# Positions in Update.tensors.
_PARAMETER, _GRAD, _FIRST_MOMENT = 0, 1, 2
_TENSORS_WITH_AMSGRAD = 5


class Update(NamedTuple):
    """One parameter's part in a step."""

    tensors: list[Tensor]  # the parameter, its gradient, and two moments, or three with amsgrad
    step: Tensor
    position: int  # the parameter's place in the optimizer, which seeds its rounding


class Settings(NamedTuple):
    """What the parameters of a group share."""

    numbers: Mapping[str, float]  # by the names that the kernel reads
    gpu_lr: Tensor | None  # a learning rate on the GPU, which takes the place of numbers["lr"]


def _address_range(tensor: Tensor) -> tuple[int, int]:
    start, elements = tensor.data_ptr(), tensor.numel()
    if elements > 0 and not tensor.is_contiguous():
        dims = zip(tensor.shape, tensor.stride(), strict=True)
        elements = 1 + sum((size - 1) * stride for size, stride in dims)
    return start, start + elements * tensor.element_size()


def _overlapping_indices(updates: list[Update]) -> set[int]:
    ranges = sorted(
        (*_address_range(update.tensors[_PARAMETER]), index) for index, update in enumerate(updates)
    )
    overlapping: set[int] = set()
    highest_end, index_with_highest_end = 0, 0
    for start, end, index in ranges:
        if start < highest_end:
            overlapping.update((index, index_with_highest_end))
        if end > highest_end:
            highest_end, index_with_highest_end = end, index
    return overlapping


def split_into_launches(updates: list[Update]) -> list[list[Update]]:
    """Parameters that share memory, as tied ones can, take turns as they do in torch."""
    overlapping = _overlapping_indices(updates)
    independent = [update for index, update in enumerate(updates) if index not in overlapping]
    launches = [independent] if independent else []
    return launches + [[updates[index]] for index in sorted(overlapping)]


def _in_memory_order(tensors: list[Tensor]) -> list[Tensor]:
    """The update is elementwise, so a layout such as channels_last needs no copy."""
    parameter = tensors[_PARAMETER]
    if parameter.is_contiguous():
        return tensors
    order = sorted(range(parameter.dim()), key=parameter.stride, reverse=True)
    return [tensor.permute(order) for tensor in tensors]


class _Table(NamedTuple):
    rows: "array.array[int]"  # one AdamWTensor, as csrc/adamw declares it, for each parameter
    temporaries: list[Tensor]  # the rows point into these, so they must outlive the launch
    write_backs: list[tuple[Tensor, Tensor]]  # a tensor, and the dense copy that the kernel updates


def _build_table(updates: list[Update]) -> _Table:
    rows = array.array("q")
    temporaries: list[Tensor] = []
    write_backs = []
    for tensors, step, position in updates:
        size = tensors[_PARAMETER].numel()
        if size == 0:
            continue
        for index, tensor in enumerate(_in_memory_order(tensors)):
            copies_before = len(temporaries)
            rows.append(dense_address(tensor, temporaries))
            if len(temporaries) > copies_before and index != _GRAD:
                write_backs.append((tensor, temporaries[-1]))
        if len(tensors) < _TENSORS_WITH_AMSGRAD:
            rows.append(0)
        # The step is given either by its address on the GPU or by its value.
        if step.is_cuda:
            rows.extend((dense_address(step, temporaries), 0, size, position))
        else:
            rows.extend((0, int(step), size, position))
    return _Table(rows, temporaries, write_backs)


def launch(updates: list[Update], settings: Settings) -> None:
    """Updates parameters of one dtype and device, whose steps have already been counted."""
    table = _build_table(updates)
    parameter = updates[0].tensors[_PARAMETER]
    if not table.rows or parameter.is_meta:
        return
    table_address, table_length = table.rows.buffer_info()
    views = [view("like", (0,), parameter.dtype), view("tensors", (table_length,), torch.int64)]
    addresses = [0, table_address]
    if settings.gpu_lr is not None:
        lr = settings.gpu_lr.to(parameter.device)
        views.append(view("device_lr", (1,), torch.float32))
        addresses.append(lr.data_ptr())
    has_wider_moments = updates[0].tensors[_FIRST_MOMENT].dtype != parameter.dtype
    numbers = [*settings.numbers.items(), ("fp32_moments", has_wider_moments)]
    gpu = parameter.get_device()
    invoke(shim(gpu).prepare("adamw", views, numbers), gpu, addresses)
    for tensor, copy in table.write_backs:
        tensor.copy_(copy)
