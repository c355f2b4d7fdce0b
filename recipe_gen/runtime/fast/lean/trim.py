"""Leaves out of a preprocessed file the declarations of torch and Python that it cannot reach.

The preprocessor has seen the real headers, so every macro, pasted name and #if is as it was.
origins.py says which headers are torch's and Python's.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..origins import TORCH
from . import bindings, kinds, reachability, writer
from .declarations import Declaration, read
from .header_cache import HeaderCache


class LeanText(NamedTuple):
    text: str
    lacks_bindings: bool  # whether the project's Python bindings were left out
    gpu_variables: list[str]  # of a device pass, which the host pass must declare too


def _is_required(declaration: Declaration) -> bool:
    return not declaration.is_optional and declaration.kind not in kinds.STRUCTURE


def _roots(
    declarations: Sequence[Declaration], is_device: bool, keep: Collection[str]
) -> list[int]:
    """The positions of what stays whether or not anything names it."""
    with_effects = (kinds.ALWAYS,) if is_device else (kinds.ALWAYS, kinds.VARIABLE)
    roots = [
        position
        for position, declaration in enumerate(declarations)
        if declaration.kind in with_effects or _is_required(declaration)
    ]
    if keep:
        for position, declaration in enumerate(declarations):
            if declaration.kind in kinds.STRUCTURE or not declaration.names:
                continue
            if declaration.names[0] in keep or declaration.full_name in keep:
                roots.append(position)
    return roots


def _needs_python(declarations: Sequence[Declaration], keep: Collection[str]) -> bool:
    is_retry = any(not name.startswith("::") for name in keep)
    return (
        is_retry
        or any(map(bindings.mentions_python, filter(_is_required, declarations)))
        or any(map(bindings.opens_python_namespace, declarations))
    )


def _gpu_variables(declarations: Sequence[Declaration]) -> list[str]:
    """In a device pass they are ALWAYS. The host's text may not show what they are."""
    always = [d for d in declarations if d.kind == kinds.ALWAYS and d.origin == TORCH]
    return sorted({declaration.full_name for declaration in always})


def trim(
    text: str,
    file_origins: Mapping[str, int],
    cache: HeaderCache,
    is_device: bool,
    keep: Collection[str] = (),
) -> LeanText:
    """`file_origins` has each file by its name in the text's line markers.

    `keep` has the full names of the device passes' GPU variables, such as "::at::table", and the
    plain names that a compiler missed in an earlier attempt.
    """
    declarations = read(text, file_origins, cache)
    skipped = bindings.find_skippable(declarations, text) if is_device else set()
    if skipped:
        declarations = [d for position, d in enumerate(declarations) if position not in skipped]
    kept = reachability.find_reachable(
        declarations,
        roots=_roots(declarations, is_device, keep),
        used_names=keep,
        keeps_python=_needs_python(declarations, keep),
        is_device=is_device,
    )
    return LeanText(
        text=writer.write(text, declarations, kept, file_origins),
        lacks_bindings=bool(skipped),
        gpu_variables=_gpu_variables(declarations) if is_device else [],
    )
