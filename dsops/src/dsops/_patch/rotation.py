"""The forms that a model's rotary function can take, and how the kernel computes each."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsops._core import autocast
from dsops._core.launch import DTYPES
from dsops._ops.rotary import rotate_each
from dsops._patch.calls import kernels_accept

# rotate_each, or its reference: (tensors, cos, sin, interleaved, heads_first, per_column)
Rotate = Callable[[Sequence[Tensor], Tensor, Tensor, bool, bool, bool], Sequence[Tensor]]


class Arguments(enum.Enum):
    Q_K_COS_SIN = enum.auto()
    Q_K_COMPLEX = enum.auto()  # one table, of cos + i sin
    X_COS_SIN = enum.auto()
    X_SIN_COS = enum.auto()


class Pairs(enum.Enum):
    HALVES = enum.auto()  # pair i is columns (i, half + i)
    INTERLEAVED = enum.auto()  # (2 i, 2 i + 1)
    INTERLEAVED_TO_HALVES = enum.auto()  # interleaved in the input, and halves in the result


class Table(enum.Enum):
    PER_COLUMN = enum.auto()  # an entry for each rotated column
    FIRST_HALF = enum.auto()  # as wide, but only the first half is read, an entry for each pair
    PER_PAIR = enum.auto()


class Form(NamedTuple):
    arguments: Arguments
    heads_first: bool
    pairs: Pairs
    table: Table
    is_backwards: bool
    allows_partial: bool = False  # narrower tables rotate the first columns
    allows_fp32_tables: bool = False  # they leave the result in the dtype of the input


class Operands(NamedTuple):
    tensors: Sequence[Any]  # q and k, or x
    cos: Any
    sin: Any


def parse_call(arguments: Arguments, args: Sequence[Any]) -> Operands | None:
    if arguments is Arguments.Q_K_COS_SIN:
        return Operands(args[:2], args[2], args[3]) if len(args) == 4 else None
    if len(args) != 3:
        return None
    if arguments is Arguments.X_COS_SIN:
        return Operands(args[:1], args[1], args[2])
    if arguments is Arguments.X_SIN_COS:
        return Operands(args[:1], args[2], args[1])
    table = args[2]
    if not isinstance(table, Tensor) or table.dtype is not torch.complex64:
        return None
    return Operands(args[:2], table.real, table.imag)


def _table_dtype_fits(form: Form, x: Tensor, dtype: torch.dtype) -> bool:
    if dtype is x.dtype or (form.allows_fp32_tables and dtype is torch.float32):
        return True
    return dtype in DTYPES and autocast.is_enabled_for(x)


def kernel_can_rotate(form: Form, operands: Operands) -> bool:
    """The tensors may differ only in their heads. The tables must be [batch or 1, seq, columns]."""
    (x, *others), cos, sin = operands
    if not (kernels_accept(x) and x.dim() == 4):
        return False
    seq_dim = 2 if form.heads_first else 1
    shape = x.shape
    batch, seq, width = shape[0], shape[seq_dim], shape[3]
    for other in others:
        if not isinstance(other, Tensor) or other.dim() != 4 or other.dtype is not x.dtype:
            return False
        shape = other.shape
        if (shape[0], shape[seq_dim], shape[3]) != (batch, seq, width):
            return False
    if not (isinstance(cos, Tensor) and isinstance(sin, Tensor)):
        return False
    table_shape = cos.shape
    if len(table_shape) != 3 or sin.shape != table_shape or sin.dtype is not cos.dtype:
        return False
    table_batch, table_seq, columns = table_shape
    rotated = 2 * columns if form.table is Table.PER_PAIR else columns
    return (
        (table_batch == 1 or table_batch == batch)
        and table_seq == seq
        and rotated % 2 == 0
        and (rotated == width or (form.allows_partial and rotated < width))
        and cos.device == sin.device == x.device
        and _table_dtype_fits(form, x, cos.dtype)
        and not (cos.requires_grad or sin.requires_grad)
    )


def _to_halves(x: Tensor) -> Tensor:
    return torch.unflatten(x, -1, (x.shape[-1] // 2, 2)).transpose(-1, -2).flatten(-2)


def compute(form: Form, operands: Operands, rotate: Rotate = rotate_each) -> Any:
    """What a function of this form returns."""
    tensors, cos, sin = operands
    if form.table is Table.FIRST_HALF:
        half = cos.shape[-1] // 2
        cos, sin = cos[..., :half], sin[..., :half]
    if form.is_backwards:
        sin = -sin
    interleaved = form.pairs is Pairs.INTERLEAVED
    per_column = form.table is Table.PER_COLUMN
    # Attention's result is laid out like q, and the next projection wants the heads last. For one
    # token that makes no difference.
    moves_heads = form.heads_first and cos.shape[1] != 1
    if moves_heads:
        tensors = [x.transpose(1, 2) for x in tensors]
    if form.pairs is Pairs.INTERLEAVED_TO_HALVES:
        tensors = [_to_halves(x) for x in tensors]
    heads_first = form.heads_first and not moves_heads
    results = rotate(tensors, cos, sin, interleaved, heads_first, per_column)
    if moves_heads:
        results = [y.transpose(1, 2) for y in results]
    return results[0] if len(results) == 1 else tuple(results)
