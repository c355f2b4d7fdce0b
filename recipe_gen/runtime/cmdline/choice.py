"""Chooses the code for one file, from the project's own and the asked archs."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from ..archs import Arch, ArchList


class Code(NamedTuple):
    arch: Arch
    is_ptx: bool
    source: Arch  # what __CUDA_ARCH__ is while it is compiled

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.arch.code}"


def _specific(theirs: Collection[Code], asked: ArchList) -> set[Code]:
    """Their targets like 90a and 100f, where an asked GPU runs them."""
    serving = (code for code in theirs if any(code.arch.runs_on(gpu) for gpu in asked.native))
    return {code for code in serving if code.arch.suffix}


def floor(theirs: Collection[Code]) -> Arch | None:
    return min((code.source for code in theirs if not code.arch.suffix), default=None)


def widest(theirs: Collection[Code], asked: ArchList, lowest: Arch | None) -> set[Code]:
    """Every asked arch from `lowest` on, beside their targets like 90a and never in their place."""
    specific, their_floor = _specific(theirs, asked), floor(theirs)
    # With only PTX of such a target, the driver would prefer our plain machine code.
    codes = specific | {code._replace(is_ptx=False) for code in specific}
    closed = set()  # where plain code might not compile
    for arch in asked.native:
        served_by = {code.arch for code in specific if code.arch.runs_on(arch)}
        if (lowest and arch < lowest) or (served_by and their_floor and arch < their_floor):
            closed.add(arch)
        elif arch not in served_by and (arch.suffix or "f" not in {a.suffix for a in served_by}):
            codes.add(Code(arch, False, arch))
    if not codes:
        return set(theirs)
    for arch in asked.ptx:
        if portable := (their_floor if arch in closed else arch):
            codes.add(Code(portable, True, portable))

    # Nor does an asked target like 90a take the place of what reaches further.
    narrow = {arch.plain for arch in asked.native if arch.suffix == "a"}
    narrow -= {code.arch.plain for code in codes if code.arch.suffix != "a" and not code.is_ptx}
    codes |= {code for code in theirs if code.arch in narrow and not code.is_ptx}
    if all(arch.suffix for arch in asked.ptx):
        codes.update(sorted(code for code in theirs if code.is_ptx and not code.arch.suffix)[-1:])
    return codes


def portable(codes: set[Code]) -> set[Code]:
    """With PTX that later GPUs can run, where all the asked targets are like 90a."""
    newest = max(code.arch for code in codes).plain
    return codes | {Code(newest, True, newest)} if all(c.arch.suffix for c in codes) else codes


def own(theirs: Collection[Code], asked: ArchList) -> set[Code]:
    """Within what their flags say the file can be compiled for."""
    if lowest := floor(theirs):
        return widest(theirs, asked, lowest)
    return _specific(theirs, asked) or set(theirs)  # such as a file with Hopper's wgmma


def cautious(codes: Collection[Code], theirs: Collection[Code]) -> set[Code]:
    """The same GPUs from the project's own virtual archs, as the driver would do with their PTX."""
    proven = {code.source for code in theirs if not code.arch.suffix}

    def lowered(code: Code) -> Code:
        source = max((arch for arch in proven if arch <= code.source), default=code.source)
        is_kept = code.arch.suffix
        return code if is_kept else Code(source if code.is_ptx else code.arch, code.is_ptx, source)

    return set(map(lowered, codes))
