"""The lines of a fast build's progress and summary."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from ..archs import ArchList
from .costs import FileCost

_SLOWEST_SHOWN = 5


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _passes(sources: Sequence[str], archs: ArchList) -> int:
    """Each file has a host pass, and a .cu file has one more for each arch."""
    cuda_files = [source for source in sources if source.endswith(".cu")]
    return len(sources) + len(cuda_files) * len(archs.native)


def progress(done: Sequence[str], planned: Sequence[str], elapsed: float, archs: ArchList) -> str:
    if len(planned) < len(done):
        return f"Fast build: {len(done)} files done"
    passes_left = max(_passes(planned, archs) - _passes(done, archs), 0)
    time_left = _duration(passes_left * elapsed / _passes(done, archs))
    return f"Fast build: {len(done)} of {len(planned)} files done, about {time_left} left"


def times(files: Sequence[FileCost], jobs: int) -> list[str]:
    seconds: dict[str, float] = collections.defaultdict(float)
    for cost in files:
        seconds[cost.source] += cost.seconds
    done, total = sum(cost.is_done for cost in files), _duration(sum(seconds.values()))
    lines = [f"Fast build: {done} files, {total} of compilers, up to {jobs} at a time."]
    for source in sorted(seconds, key=lambda source: -seconds[source])[:_SLOWEST_SHOWN]:
        lines.append(f"  {_duration(seconds[source]):>7}  {source}")
    return lines


def peak_memory(in_one: int, in_all: int) -> str:
    return (
        f"  Peak memory: {in_one / 2**30:.1f} GB in one compiler, "
        f"{in_all / 2**30:.1f} GB in all at once."
    )


def savings(done: Sequence[FileCost], cache_summary: str) -> str:
    phrases = []
    size, whole_size = sum(cost.size for cost in done), sum(cost.whole_size for cost in done)
    if size < whole_size:
        phrases.append(
            f"lean headers left {size / 1e6:.0f} of {whole_size / 1e6:.0f} MB to compile"
        )
    if copies := sum(cost.is_copy for cost in done):
        phrases.append(f"{copies} files were copies of others")
    return f"  Saved: {'; '.join([*phrases, cache_summary])}."


def smallest_arch_list(archs: ArchList) -> ArchList:
    """Without the archs whose GPUs run the machine code of an older one."""
    kept = []
    for arch in archs.native:
        is_covered = any(older < arch and older.runs_on(arch) for older in archs.native)
        if arch.suffix or not is_covered:
            kept.append(arch)
    ptx = set()
    for ptx_arch in archs.ptx:
        ptx.add(max(arch for arch in kept if arch <= ptx_arch))
    return ArchList(tuple(kept), tuple(sorted(ptx)))


def arch_advice(files: Sequence[FileCost], archs: ArchList) -> list[str]:
    fewer = smallest_arch_list(archs)
    if fewer == archs or not any(cost.source.endswith(".cu") for cost in files):
        return []
    return [
        f'  The archs "{str(fewer).replace(";", " ")}" cover the same GPUs with '
        f"{len(fewer.native)} device passes, not {len(archs.native)}. "
        "Kernels that need a dropped arch's features, or are tuned for it, would lose them."
    ]
