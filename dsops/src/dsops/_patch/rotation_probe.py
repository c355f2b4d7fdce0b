"""Finds the form of a model's rotary function.

Every entry of the tables is random, so no form passes because of how a model fills them.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsops._ops import reference
from dsops._patch import probe, rotation
from dsops._patch.rotation import Arguments, Form, Pairs, Table

# By the value of the keyword `unsqueeze_dim`, which says where the heads are. None is no keyword.
Forms = dict[int | None, Form]


class _Size(NamedTuple):
    table_batch: int
    seq: int
    width: int


_SMALL = _Size(table_batch=2, seq=5, width=16)
_WIDE = _Size(table_batch=1, seq=1, width=640)  # wider than a number of columns in a model's code


def _inputs(
    form: Form,
    size: _Size,
    is_partial: bool = False,
    dtype: torch.dtype = probe.DTYPE,
    table_dtype: torch.dtype = probe.DTYPE,
) -> tuple[Tensor, ...]:
    def sample(heads: int) -> Tensor:
        middle = (heads, size.seq) if form.heads_first else (size.seq, heads)
        return probe.sample(2, *middle, size.width).to(dtype)

    rotated = size.width // 2 if is_partial else size.width
    columns = rotated // 2 if form.table is Table.PER_PAIR else rotated
    tables = probe.sample(2, size.table_batch, size.seq, columns).detach()
    if form.arguments is Arguments.Q_K_COMPLEX:
        return sample(4), sample(2), torch.complex(*tables)
    if form.arguments is Arguments.Q_K_COS_SIN:
        return sample(4), sample(2), *tables.to(table_dtype)
    return sample(4), *tables.to(table_dtype)


def _rotate_with_torch(
    tensors: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    heads_first: bool,
    per_column: bool,
) -> list[Tensor]:
    def rotate(x: Tensor) -> Tensor:
        if per_column:
            return reference.rotary_per_column(
                x, x, cos.float(), sin.float(), heads_first, interleaved
            )[0]
        return reference.rotary(x, cos.float(), sin.float(), interleaved, None, heads_first)

    return [rotate(x.float()).to(x.dtype) for x in tensors]


def _expected(form: Form) -> Callable[..., Any]:
    def function(*args: Tensor) -> Any:
        operands: Any = rotation.parse_call(form.arguments, args)
        return rotation.compute(form, operands, _rotate_with_torch)

    return function


def _runs(function: Callable[..., Any], inputs: Sequence[Tensor]) -> bool:
    try:
        with torch.no_grad():
            function(*inputs)
    except Exception:
        return False
    return True


def _forms_by_inputs() -> Iterator[list[Form]]:
    """Every form. Those in one list take inputs of the same shapes."""
    table_groups = ((Table.PER_COLUMN, Table.FIRST_HALF), (Table.PER_PAIR,))
    for arguments, heads_first, tables in itertools.product(Arguments, (True, False), table_groups):
        yield [
            Form(arguments, heads_first, pairs, table, is_backwards)
            for pairs, table, is_backwards in itertools.product(Pairs, tables, (False, True))
        ]


def _identify(function: Callable[..., Any]) -> Form:
    reasons = []
    for forms in _forms_by_inputs():
        inputs = _inputs(forms[0], _SMALL)
        if _runs(function, inputs):
            candidates = {form: _expected(form) for form in forms}
            try:
                matches, _ = probe.narrow_down(function, candidates, inputs)
                return next(iter(matches))
            except probe.Unsuitable as reason:
                reasons.append(reason)
    if reasons:
        raise reasons[0]
    raise probe.Unsuitable("its rotary function takes arguments that dsops does not know")


def _check(function: Callable[..., Any], form: Form, is_partial: bool) -> None:
    for size in (_SMALL, _WIDE):
        probe.check_matches(function, _expected(form), _inputs(form, size, is_partial))
    for dtype in probe.HALF_DTYPES:
        inputs = _inputs(form, _SMALL, is_partial, dtype, table_dtype=dtype)
        probe.check_half_precision(function, _expected(form), inputs)


def _allows_partial(function: Callable[..., Any], form: Form) -> bool:
    """A function that takes narrower tables gets them, so the kernel has to follow it there."""
    if not _runs(function, _inputs(form, _SMALL, is_partial=True)):
        return False
    if form.pairs is Pairs.INTERLEAVED and form.table is Table.PER_COLUMN:
        raise probe.Unsuitable("dsops has no partial rotation of this form")
    _check(function, form, is_partial=True)
    return True


def _allows_fp32_tables(function: Callable[..., Any], form: Form) -> bool:
    try:
        for dtype in probe.HALF_DTYPES:
            inputs = _inputs(form, _SMALL, form.allows_partial, dtype)
            probe.check_half_precision(function, _expected(form), inputs)
    except probe.Unsuitable:
        return False
    return True


def _find_form(function: Callable[..., Any]) -> Form:
    form = _identify(function)
    _check(function, form, is_partial=False)
    form = form._replace(allows_partial=_allows_partial(function, form))
    return form._replace(allows_fp32_tables=_allows_fp32_tables(function, form))


def find_forms(function: Callable[..., Any]) -> Forms:
    forms: Forms = {None: _find_form(function)}
    for dim in (1, 2):
        with contextlib.suppress(probe.Unsuitable):
            forms[dim] = _find_form(functools.partial(function, unsqueeze_dim=dim))
    return forms
