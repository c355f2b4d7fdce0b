"""Chooses the GPU code for one file, from the project's own arch flags and the requested archs.

A "specific" arch has a suffix, as 90a and 100f do. Its code may use features that the plain arch
lacks, and runs on fewer GPUs.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from ..archs import Arch, ArchList


class Code(NamedTuple):
    """One entry of a fatbin, as one -gencode flag asks for it."""

    arch: Arch
    is_ptx: bool
    virtual_arch: Arch  # what __CUDA_ARCH__ is while it is compiled

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.arch.code}"


def _machine_code(arch: Arch) -> Code:
    return Code(arch, is_ptx=False, virtual_arch=arch)


def _ptx(arch: Arch) -> Code:
    return Code(arch, is_ptx=True, virtual_arch=arch)


def floor(project: Collection[Code]) -> Arch | None:
    """The oldest plain arch that the project compiles for."""
    return min((code.virtual_arch for code in project if not code.arch.suffix), default=None)


def _useful_specific_code(project: Collection[Code], requested: ArchList) -> set[Code]:
    """The project's code for specific archs, where a requested GPU runs it."""
    specific = [code for code in project if code.arch.suffix]
    return {code for code in specific if any(map(code.arch.runs_on, requested.native))}


def _is_redundant(arch: Arch, specific_archs: Collection[Arch]) -> bool:
    """Whether specific code that runs on `arch` leaves no use for code of that arch."""
    has_family_code = any(specific.suffix == "f" for specific in specific_archs)
    return arch in specific_archs or (has_family_code and not arch.suffix)


def _more_portable_code(
    project: Collection[Code], requested: ArchList, chosen: Collection[Code]
) -> set[Code]:
    """The project's code that must stay because a requested arch like 90a reaches fewer GPUs."""
    only_specific = {arch.plain for arch in requested.native if arch.suffix == "a"}
    for code in chosen:
        if code.arch.suffix != "a" and not code.is_ptx:
            only_specific.discard(code.arch.plain)
    kept = {code for code in project if code.arch in only_specific and not code.is_ptx}
    plain_ptx = [code for code in project if code.is_ptx and not code.arch.suffix]
    if plain_ptx and all(arch.suffix for arch in requested.ptx):
        kept.add(max(plain_ptx))
    return kept


def for_requested_archs(
    project: Collection[Code], requested: ArchList, lowest: Arch | None = None
) -> set[Code]:
    """Every requested arch from `lowest` on, beside the project's specific code."""
    specific, project_floor = _useful_specific_code(project, requested), floor(project)
    # With only PTX of a specific arch, the driver would prefer our plain machine code.
    chosen = specific | {code._replace(is_ptx=False) for code in specific}
    ruled_out = set()  # where plain code might not compile
    for arch in requested.native:
        specific_archs = {code.arch for code in specific if code.arch.runs_on(arch)}
        is_too_old = lowest is not None and arch < lowest
        is_below_floor = project_floor is not None and arch < project_floor
        if is_too_old or (specific_archs and is_below_floor):
            ruled_out.add(arch)
        elif not _is_redundant(arch, specific_archs):
            chosen.add(_machine_code(arch))
    if not chosen:
        return set(project)
    for arch in requested.ptx:
        if arch not in ruled_out:
            chosen.add(_ptx(arch))
        elif project_floor:
            chosen.add(_ptx(project_floor))
    return chosen | _more_portable_code(project, requested, chosen)


def within_project_limits(project: Collection[Code], requested: ArchList) -> set[Code]:
    """The requested archs, as far as the project's flags say that the file compiles for them."""
    if lowest := floor(project):
        return for_requested_archs(project, requested, lowest)
    # It has only specific archs, as a file with Hopper's wgmma does.
    return _useful_specific_code(project, requested) or set(project)


def with_portable_ptx(codes: set[Code]) -> set[Code]:
    """Adds PTX that later GPUs can run, if all the code is for specific archs."""
    if all(code.arch.suffix for code in codes):
        return codes | {_ptx(max(code.arch for code in codes).plain)}
    return codes


def from_project_virtual_archs(codes: Collection[Code], project: Collection[Code]) -> set[Code]:
    """The same GPUs from the project's own virtual archs, as the driver would do with its PTX."""
    known_to_compile = {code.virtual_arch for code in project if not code.arch.suffix}
    lowered = set()
    for code in codes:
        usable = [arch for arch in known_to_compile if arch <= code.virtual_arch]
        virtual_arch = max(usable, default=code.virtual_arch)
        if code.arch.suffix:
            lowered.add(code)
        elif code.is_ptx:
            lowered.add(_ptx(virtual_arch))
        else:
            lowered.add(code._replace(virtual_arch=virtual_arch))
    return lowered
