"""Raises build numbers, so that a solver prefers the best variant that a machine can install.

Any CUDA build beats the CPU build. A solver sees the driver but never the GPU, so among CUDA builds
the one that runs on the most GPUs wins.
"""

from collections.abc import Sequence

from recipe_gen.model import toolkits, variant_conditions
from recipe_gen.model.conditions import CUDA
from recipe_gen.model.plan import BuildOffset
from recipe_gen.model.variant import Variant
from recipe_gen.runtime.archs import Arch, ArchList

_CUDA_OFFSET = 200
_OFFSET_PER_RANK = 100


def _runs_on(archs: ArchList, gpu: Arch) -> bool:
    has_machine_code = any(arch.runs_on(gpu) for arch in archs.native)
    return has_machine_code or any(arch.compiles_for(gpu) for arch in archs.ptx)


def _ranks(variants: Sequence[Variant]) -> dict[str, int]:
    """By CUDA release. The releases whose builds run on the fewest GPUs have rank 0."""
    gpus = [gpu.arch for gpu in toolkits.gpus() if not gpu.arch.is_embedded]
    gpu_counts: dict[str, int] = {}
    for variant in variants:
        if variant.archs and not variant.jetson and variant.key not in gpu_counts:
            gpu_counts[variant.key] = sum(_runs_on(variant.archs, gpu) for gpu in gpus)
    ascending = sorted(set(gpu_counts.values()))
    return {cuda: ascending.index(count) for cuda, count in gpu_counts.items()}


def offsets(variants: Sequence[Variant]) -> list[BuildOffset]:
    """The first whose condition holds applies. The last covers every CUDA build."""
    ranks = _ranks(variants)
    rank_conditions = variant_conditions.by_value(variants, lambda variant: ranks.get(variant.key))
    preferred = [
        BuildOffset(_CUDA_OFFSET + _OFFSET_PER_RANK * rank, when)
        for rank, when in rank_conditions.items()
        if rank > 0
    ]
    return [*preferred, BuildOffset(_CUDA_OFFSET, CUDA)]
